"""The one rule that tells a process that hangs from one that is only slow.

The clock on the wall cannot tell them apart. On a busy machine a process spends most of its time in line for a
processor, and under the tracer it spends most of it stopped, waiting for us. Neither is its own doing. So each process
is judged by its own time, which runs only while it computes or is blocked in a call. It hangs if it uses up its
patience that way without once coming back to wait for events.

A client's timeout follows from the same rule. A server that is still at work has not failed to answer, so the client
waits on. Only silence from a server at rest is silence.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import TypeVar

from proberlib.errors import ProberError
from proberlib.probe import procfs
from proberlib.waiting import wait_until

T = TypeVar("T")

_POLL_SECONDS = 0.002
# We may be starved too, and one look at a process says little about a long gap before it.
_LONGEST_GAP_SECONDS = 0.05
# A process that gets less than one part in this many of the time is not waited for.
_MOST_SLOWDOWN = 100
_MOST_WAITS = 6
_LAST_LOOK_SECONDS = 0.05


class Hung(TimeoutError):
    def __init__(self, pids: list[int]) -> None:
        super().__init__(f"process {pids[0]} does not return to its event loop")
        self.pids = pids


class NoProcessorTime(ProberError):
    def __init__(self) -> None:
        super().__init__("nginx got too little of a processor to tell whether it hangs; try on a quieter machine")


class OwnTime:
    """The seconds that one process has computed or been blocked for, since the first call of `read`."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._seconds = 0.0
        self._last: tuple[float, float] | None = None

    def read(self) -> float:
        """Call it often: the kernel counts computing, but being blocked can only be sampled."""
        with suppress(procfs.Gone):
            state, *fields = procfs.read(self._pid, "stat").rpartition(b")")[2].split()
            computed = (int(fields[10]) + int(fields[11])) / os.sysconf("SC_CLK_TCK")
            now = time.monotonic()
            if self._last:
                computed_before, before = self._last
                self._seconds += computed - computed_before
                # "R" is running or in line for a processor, and "t" is stopped by the tracer.
                if state not in (b"R", b"t") or self._pid in procfs.stopped_under_tracer:
                    self._seconds += min(now - before, _LONGEST_GAP_SECONDS)
            self._last = computed, now
        return self._seconds


def at_work(workers: Collection[int]) -> list[int]:
    """Those that are alive, and do not wait for events."""
    found = []
    for pid in workers:
        with suppress(procfs.Gone):
            if not procfs.are_at_rest([pid]):
                found.append(pid)
    return found


def hung(find_busy: Callable[[], list[int]], patience: float) -> list[int]:
    """Wait for all processes to rest, and return those that hang instead. Raises NoProcessorTime."""
    clocks: dict[int, OwnTime] = {}
    stuck: list[int] = []

    def is_decided() -> bool:
        nonlocal clocks, stuck
        # A process that has rested, however briefly, starts with a new clock.
        clocks = {pid: clocks.get(pid) or OwnTime(pid) for pid in find_busy()}
        stuck = [pid for pid, clock in clocks.items() if clock.read() >= patience]
        return bool(stuck) or not clocks

    if not wait_until(is_decided, _MOST_SLOWDOWN * patience, _POLL_SECONDS):
        raise NoProcessorTime
    return stuck


def patiently(
    wait: Callable[[float], T],
    seconds: float,
    workers: Collection[int],
    patience: float,
    *,
    last_look: float = _LAST_LOOK_SECONDS,
) -> T:
    """Call `wait(seconds)`, which raises TimeoutError on silence, and call it again while the workers are at work.

    Raises TimeoutError if they are silent at rest, Hung and NoProcessorTime.
    """
    for _ in range(_MOST_WAITS):
        try:
            return wait(seconds)
        except TimeoutError as error:
            silence = error
        if not at_work(workers):
            # They may have answered and come to rest since the wait ended.
            with suppress(TimeoutError):
                return wait(last_look)
            raise silence
        if stuck := hung(lambda: at_work(workers), patience):
            raise Hung(stuck)
        seconds *= 2
    raise NoProcessorTime
