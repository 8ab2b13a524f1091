"""Spares a long series of readings the part of a large heap that holds still, such as what a module loads at its start.

malloc hands out only free chunks, so a window with none keeps its chunks unless the program frees one. Once such a
window was the same in two readings, it is left out of the rest. That is a guess, so all that were left out are read
again at the end. If a single byte differs, the series is worth nothing, and is done again with whole readings.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from contextvars import ContextVar
from typing import TypeVar

from proberlib.probe import procfs
from proberlib.probe.allocators import read_ahead
from proberlib.probe.allocators.chunks import Window
from proberlib.probe.memory import Memory
from proberlib.probe.spans import Span

T = TypeVar("T")


class StillWindows:
    """Those of one process."""

    def __init__(self) -> None:
        self.left_out: dict[Span, Window] = {}
        self._checksums: dict[Span, int] = {}

    def note(self, span: Span, checksum: int, window: Window) -> None:
        """Of a window that was just read, and has no free chunk."""
        if self._checksums.get(span) == checksum:
            self.left_out[span] = window
        self._checksums[span] = checksum

    def are_unchanged_in(self, pid: int) -> bool:
        try:
            with closing(Memory(pid)) as memory:
                now = read_ahead.checksums_of(memory, list(self.left_out))
        except (procfs.Gone, PermissionError):
            return False
        return all(checksum == self._checksums[span] for span, checksum in now.items())


_by_pid: ContextVar[dict[int, StillWindows] | None] = ContextVar("still windows", default=None)


def left_out_during(series: Callable[[], T]) -> T:
    """What `series` returns. It reads heaps in this thread, and may be called twice."""
    by_pid: dict[int, StillWindows] = {}
    earlier = _by_pid.set(by_pid)
    try:
        result = series()
    finally:
        _by_pid.reset(earlier)
    if all(still.are_unchanged_in(pid) for pid, still in by_pid.items() if still.left_out):
        return result
    return series()


def of(pid: int) -> StillWindows | None:
    """None outside a series."""
    by_pid = _by_pid.get()
    if by_pid is None:
        return None
    return by_pid.setdefault(pid, StillWindows())


def guesses_at(pid: int) -> StillWindows | None:
    """None as long as all of that process's heap is read."""
    still = of(pid)
    return still if still and still.left_out else None
