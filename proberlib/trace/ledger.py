"""What the traced processes have taken and not yet given back."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar

from proberlib.trace.tracee import OnReturn, Thread, Tracee, Trail, Watcher

_MAX_WAITING = 2000


@dataclass(slots=True)
class Taking:
    resource: str
    process: Tracee
    handle: int
    """Its address or its number. For an allocation from a pool, the pool's address."""
    op: int
    trail: Trail
    moves: Mapping[str, int]
    """What it adds to each gauge."""
    size: int | None = None
    detail: str = ""
    handler: Trail | None = None
    """For a request: the call of the handler that had it."""


class Ledger(Watcher):
    """Keeps the takings of one kind of resource. A subclass says where that is taken and given back."""

    gauges: ClassVar[tuple[str, ...]]
    """The gauges that this kind of resource can move."""

    def __init__(self) -> None:
        self.op = 1
        """The number of the operation that is under way."""
        self.held: defaultdict[int, dict[Hashable, Taking]] = defaultdict(dict)
        """By pid, and then by handle."""

    def taking(
        self, thread: Thread, resource: str, handle: int, moves: Mapping[str, int], size: int | None = None
    ) -> Taking:
        return Taking(resource, thread.process, handle, self.op, thread.trail(), moves, size)

    def enter(self, taking: Taking, key: Hashable = None) -> None:
        held = self.held[taking.process.pid]
        held[taking.handle if key is None else key] = taking
        if len(held) > _MAX_WAITING:
            # Unwinding it now frees its copy of the stack.
            _ = taking.trail.places

    def enter_at_result(self, taking: Taking) -> OnReturn:
        """For a call that returns the handle, or NULL."""

        def returned(handle: int) -> None:
            if handle:
                taking.handle = handle
                self.enter(taking)

        return returned

    def give_back(self, thread: Thread, key: Hashable) -> None:
        self.held[thread.process.pid].pop(key, None)

    def ended(self, process: Tracee) -> None:
        self.held.pop(process.pid, None)

    def is_still_held(self, taking: Taking) -> bool:
        """A ledger that does not watch for the giving back looks it up here instead."""
        return True

    def survivors(self) -> Iterator[Taking]:
        for held in self.held.values():
            for key in [key for key, taking in held.items() if not self.is_still_held(taking)]:
                del held[key]
            yield from held.values()
