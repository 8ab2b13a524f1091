"""Finds the origins whose holdings grow with the number of operations. It reads nothing from a process."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from proberlib.trace.frames import from_caller
from proberlib.trace.ledger import Taking
from proberlib.trace.unwind import Place

# Stacks that agree this far are one origin, so that recursion does not split a leak into many small ones.
_DEPTH = 16


class Origin(NamedTuple):
    """The stack at which a resource was taken."""

    resource: str
    in_master: bool
    places: tuple[Place, ...]


class Accumulation(NamedTuple):
    origin: Origin
    takings: list[Taking]
    """All that is still held from that origin, oldest first."""
    ops: int
    taken: int
    size: int
    moves: Counter[str]
    """The count, the size and these are what was gained in `ops` operations."""
    occasions: int
    """The number of operations from which something is still held."""
    period: int | None
    """The operations after which its gains repeat. Only with a period is its rate known exactly."""


class _Total(NamedTuple):
    size: int
    moves: Counter[str]
    largest: int


def _total(takings: Sequence[Taking]) -> _Total:
    sizes = [taking.size or 0 for taking in takings]
    moves: Counter[str] = Counter()
    for taking in takings:
        moves.update(taking.moves)
    return _Total(sum(sizes), moves, max(sizes, default=0))


def _period(gains: list[int]) -> int | None:
    """`gains` has one count for each operation, and begins with one that gained."""
    if not any(gains[1:]):
        return len(gains)
    return next((n for n in range(1, len(gains) // 2 + 1) if gains[n] and gains[n:] == gains[:-n]), None)


class Holdings:
    """Follows what is held from each origin. What the first `ignored_ops` operations took does not count."""

    def __init__(self, ignored_ops: int = 0) -> None:
        self.ignored_ops = ignored_ops
        self._totals: dict[int, dict[Origin, _Total]] = {}

    def growths(self, survivors: Iterable[Taking], ops: int) -> list[Accumulation]:
        by_origin: defaultdict[Origin, list[Taking]] = defaultdict(list)
        for taking in sorted((one for one in survivors if one.op > self.ignored_ops), key=lambda one: one.op):
            places = from_caller(taking.trail.places)[:_DEPTH]
            by_origin[Origin(taking.resource, taking.process.is_master, places)].append(taking)
        self._totals[ops] = {origin: _total(takings) for origin, takings in by_origin.items()}
        found = (self._piling(at, held, ops) or self._swelling(at, held, ops) for at, held in by_origin.items())
        return [growth for growth in found if growth]

    def _piling(self, origin: Origin, takings: list[Taking], ops: int) -> Accumulation | None:
        """The origin still holds something from each half of the run.

        A warm-up or a cache that has filled holds nothing from the second half. What is balanced, or a cache that
        evicts, holds nothing from the first.
        """
        first, last = takings[0].op, takings[-1].op
        if not first <= (self.ignored_ops + ops) / 2 < last:
            return None
        # The newest may include what the next operation gives back, such as a reload's current cycle.
        by_op = Counter(taking.op for taking in takings)
        period = _period([by_op[op] for op in range(first, last)])
        end = last - (last - first) % (period or 1)
        counted = [taking for taking in takings if taking.op < end]
        size, moves, _ = _total(counted)
        return Accumulation(origin, takings, end - first, len(counted), size, moves, len(by_op), period)

    def _swelling(self, origin: Origin, takings: list[Taking], ops: int) -> Accumulation | None:
        """The origin gives back what it took, but takes more each time, as for a buffer that is reallocated."""
        span = ops - self.ignored_ops
        times = [max((n for n in self._totals if n <= self.ignored_ops + span * i // 3), default=0) for i in (1, 2, 3)]
        early, middle, late = (self._totals.get(n, {}).get(origin) for n in times)
        if not (early and middle and late and early.size < middle.size < late.size):
            return None
        # A full cache also seems to grow, while entries that were seen replace those from before the tracing.
        if late.largest <= early.largest and len({taking.op for taking in takings}) > 2:
            return None
        first_rate = (middle.size - early.size) / (times[1] - times[0])
        second_rate = (late.size - middle.size) / (times[2] - times[1])
        period = 1 if first_rate == second_rate else None
        gained = late.size - early.size
        return Accumulation(origin, takings, ops - times[0], 0, gained, late.moves - early.moves, 3, period)
