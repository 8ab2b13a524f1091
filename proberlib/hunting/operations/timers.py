"""A request, and then every pending timer at once, so that an hour's worth of periodic work takes a moment."""

from __future__ import annotations

from proberlib.hunting.measure.worker_timers import WorkerTimers
from proberlib.hunting.operations.base import DoesNotApply
from proberlib.hunting.operations.request import RequestOperation
from proberlib.hunting.options import HuntOptions
from proberlib.hunting.plan.step import Step
from proberlib.server.target import Target

# A module may set its timer only once it has seen traffic.
_REQUESTS_BEFORE_A_TIMER = 3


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
