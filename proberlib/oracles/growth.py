"""How much a gauge grew between two snapshots. Every oracle measures with this."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from proberlib.errors import CheckFailed, GaugeUnavailable
from proberlib.probe.gauges import WATCHED, Unavailable, UnavailableKind
from proberlib.probe.snapshot import Snapshot

LEFT_TO_THE_ALLOCATOR = "that allocator maps and keeps memory as it sees fit"


class Growth(NamedTuple):
    gauge: str
    before: int
    after: int

    @property
    def amount(self) -> int:
        return self.after - self.before

    def __str__(self) -> str:
        return f"{self.gauge}: {self.before} -> {self.after} is {self.amount:+}"


def growth(before: Snapshot, after: Snapshot, gauge: str) -> Growth:
    """Raises GaugeUnavailable, naming the gauge, unless both snapshots hold a number for it."""
    return Growth(gauge, before.number(gauge), after.number(gauge))


def left_to_the_allocator(snapshot: Snapshot) -> tuple[str, ...]:
    """The gauges that mean nothing under another malloc than glibc's, which maps and unmaps memory at will."""
    heap = snapshot["heap_chunks"]
    if isinstance(heap, Unavailable) and heap.kind is UnavailableKind.FOREIGN_ALLOCATOR:
        return tuple(name for name, gauge in WATCHED.items() if gauge.follows_allocator)
    return ()


def unreadable(snapshot: Snapshot) -> dict[str, str]:
    """The watched gauges that a check of "*" must leave out, each with the reason."""
    reasons = {name: value.reason for name in WATCHED if isinstance(value := snapshot[name], Unavailable)}
    return reasons | dict.fromkeys(left_to_the_allocator(snapshot), LEFT_TO_THE_ALLOCATOR)


def every_growth(before: Snapshot, after: Snapshot) -> list[Growth]:
    """For "*", from inventories. What no leak accounts for is taken off: malloc's padding, and TLS sessions."""
    from proberlib.probe.evidence import Change
    from proberlib.probe.readers import heap, zones

    def sessions(snapshot: Snapshot) -> int:
        return sum(size for size, _ in zones.set_apart(snapshot.workers[0]).values())

    left_out = unreadable(before)
    grown = {name: growth(before, after, name) for name in WATCHED if name not in left_out}
    if not grown:
        raise GaugeUnavailable(f"no gauge can be read: {next(iter(left_out.values()))}")
    if (size := grown.get("heap_bytes")) and abs(size.amount) <= heap.padding(Change(before.workers, after.workers)):
        grown["heap_bytes"] = size._replace(after=size.before)
    if shared := grown.get("shm_bytes"):
        grown["shm_bytes"] = Growth(shared.gauge, shared.before - sessions(before), shared.after - sessions(after))
    return list(grown.values())


def require_same_workers(before: Snapshot, after: Snapshot) -> None:
    """A new worker starts from zero, so comparing across a crash would hide what the old one leaked."""
    require_same_pids({worker.pid for worker in before.workers}, {worker.pid for worker in after.workers})


def require_same_pids(old: set[int], new: set[int]) -> None:
    if old != new:
        raise CheckFailed(f"worker replaced (pid {_listed(old - new)} by {_listed(new - old)})")


def _listed(pids: set[int]) -> str:
    return ", ".join(map(str, sorted(pids))) or "none"


def evidence(before: Snapshot, after: Snapshot, gauges: Sequence[str]) -> list[str]:
    """Name what was left behind, as far as both snapshots were taken with an inventory."""
    # Only a failure pays for loading the symbol reader.
    from proberlib.probe.evidence import in_words, left_behind

    return in_words(left_behind(before.workers, after.workers, gauges))
