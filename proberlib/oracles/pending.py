"""Timers that are about to run, and may yet give something back."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import suppress

from proberlib.errors import GaugeUnavailable
from proberlib.probe.snapshot import OutsideSource, ProcessSnapshot
from proberlib.waiting import wait_until

# Not scaled: a slow server's timers still follow the clock.
_SHORT_SECONDS = 1.0
# An old worker with no client left gets RETIRE_SECONDS to exit, after the timers due within LATE_TIMER_SECONDS.
RETIRE_SECONDS, LATE_TIMER_SECONDS = 5, 25


def _due(workers: Sequence[ProcessSnapshot]) -> set[tuple[int, float]]:
    return {(worker.pid, float(item.label)) for worker in workers for item in worker.inventory if item.kind == "due"}


def time_to_last_timer(workers: Sequence[ProcessSnapshot], within: float) -> float:
    now = time.monotonic()
    return max([0.0, *(due - now for _, due in _due(workers) if due - now <= within)])


def await_short_timers(outside: OutsideSource | None) -> None:
    """Call this before taking a baseline. What an earlier request's timer frees after that could hide a leak."""
    if outside is None:
        return

    def pending() -> set[tuple[int, float]]:
        return _due(outside.snapshot(["timers"], "inventory").workers)

    now = time.monotonic()
    if short := {(pid, due) for pid, due in pending() if abs(due - now) <= _SHORT_SECONDS}:
        wait_until(lambda: not short & pending(), 2 * _SHORT_SECONDS, interval=0.01)


def have_no_work_ahead(workers: Sequence[ProcessSnapshot]) -> bool:
    """Whether they have neither a timer nor a thread, so that only a client can make them do anything."""
    with suppress(GaugeUnavailable):
        return all(worker.number("timers") == 0 and worker.number("threads") == 1 for worker in workers)
    return False
