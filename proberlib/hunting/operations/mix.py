"""Any operation, on many locations in one trial."""

from __future__ import annotations

from collections import Counter
from contextlib import ExitStack, closing
from dataclasses import replace

from proberlib.hunting.operations import OPERATIONS, Step
from proberlib.hunting.operations.base import DoesNotApply, Operation
from proberlib.hunting.operations.request import RequestOperation
from proberlib.hunting.options import HuntOptions
from proberlib.hunting.results import Trial
from proberlib.hunting.schedule import Schedule
from proberlib.server.target import Target

# A mix makes this many times the operations of one location. So few locations can each have a full trial instead.
EFFORT = 3
FIRST_ROUNDS = (3, 8, 16)


class Mix(Operation):
    """One operation on each part in turn. The options count rounds."""

    unit = "round"

    def __init__(self, target: Target, step: Step, options: HuntOptions) -> None:
        super().__init__(target, step, options)
        self._running: list[Operation] = []
        self._reason = DoesNotApply()
        with ExitStack() as opened:
            for workload in step.workload.parts:
                self._open(step._replace(workload=workload), opened)
            self._opened = opened.pop_all()

    def _open(self, step: Step, opened: ExitStack) -> None:
        try:
            part = opened.enter_context(closing(OPERATIONS[step.operation].load()(self.target, step, self.options)))
        except DoesNotApply as reason:
            self._reason = reason
            self.statuses_of_parts.append(Counter())
            return
        if isinstance(part, RequestOperation):
            # The slots are shared with all the other parts.
            part.most_at_once = 1
        self._running.append(part)
        self.statuses_of_parts.append(part.statuses)

    def perform(self, count: int) -> int:
        for part in list(self._running):
            try:
                part.perform(1)
            except DoesNotApply as reason:
                self._reason = reason
                self._running.remove(part)
        if not self._running:
            raise self._reason
        self.latency = max(part.latency for part in self._running)
        self.statuses.clear()
        for statuses in self.statuses_of_parts:
            self.statuses.update(statuses)
        return 1

    def schedule(self, workers: int) -> Schedule:
        # The parts to which the operation does not apply leave their share to the others.
        share = max(1, len(self.step.workload.parts) // max(EFFORT, len(self._running)))
        usual = Schedule.for_requests(self.options.ops * share, self.options.settle * share, workers)
        return replace(usual, first_checkpoints=tuple(sorted({*FIRST_ROUNDS, usual.quiet})))

    def review(self, trial: Trial) -> None:
        # Coverage judges the statuses, one location at a time.
        trial.doubt = trial.unexercised = None
        for part in self._running:
            part.review(trial)
        if not trial.findings:
            trial.path = f"{len(self._running)} location{'s' * (len(self._running) != 1)}"

    def close(self) -> None:
        self._opened.close()
