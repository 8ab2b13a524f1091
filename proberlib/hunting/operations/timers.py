"""A request, and then every pending timer at once, so that an hour's worth of periodic work takes a moment."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress

from proberlib.hunting.operations.base import DoesNotApply
from proberlib.hunting.operations.request import RequestOperation
from proberlib.hunting.options import HuntOptions
from proberlib.hunting.plan.step import Step
from proberlib.probe import procfs
from proberlib.probe.memory import Unreadable
from proberlib.server.target import Target
from proberlib.trace.timers import TimerTree

# A module may set its timer only once it has seen traffic.
_REQUESTS_BEFORE_A_TIMER = 3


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
        pending = 0
        for tree in self._trees:
            # The trial learns of a dead worker from the log.
            with suppress(procfs.Gone):
                pending += tree.run_all(self._timeout)
        return pending

    def close(self) -> None:
        self._opened.close()


class Timers(RequestOperation):
    unit = "period"

    def __init__(self, target: Target, step: Step, options: HuntOptions) -> None:
        super().__init__(target, step, options)
        self._timers = WorkerTimers(self.workers, target.timeout)
        self._rounds = self._timers_run = 0

    def perform(self, count: int) -> int:
        super().perform(1)
        self._timers_run += self._timers.run_all()
        self._rounds += 1
        if self._rounds == _REQUESTS_BEFORE_A_TIMER and not self._timers_run:
            raise DoesNotApply("no worker has a timer pending")
        return 1

    def close(self) -> None:
        self._timers.close()
