"""Brings the timers of a server's workers forward, so that nobody has to wait for them."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack, closing

from proberlib.hunting.operations.base import DoesNotApply
from proberlib.probe.memory import Unreadable
from proberlib.trace.timers import TimerTree, run_timers


class WorkerTimers:
    """Raises DoesNotApply if they cannot be moved."""

    def __init__(self, workers: Sequence[int], timeout: float) -> None:
        self._timeout = timeout
        with ExitStack() as opened:
            try:
                self._trees = [opened.enter_context(closing(TimerTree(pid))) for pid in workers]
            except (PermissionError, Unreadable) as error:
                raise DoesNotApply(f"the workers' timers cannot be moved: {error}") from None
            self._opened = opened.pop_all()

    def run_all(self) -> int:
        """Return how many were pending."""
        return run_timers(self._trees, max, self._timeout)

    def run_next(self) -> int:
        """Only the one that is due first in each worker. Return how many were pending."""
        return run_timers(self._trees, min, self._timeout)

    def close(self) -> None:
        self._opened.close()
