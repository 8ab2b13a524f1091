"""Any operation, on many locations in one trial."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace

from proberlib.hunting.operations.base import DoesNotApply, Operation
from proberlib.hunting.operations.catalogue import OPERATIONS
from proberlib.hunting.operations.request import TIMED_IN_A_MIX
from proberlib.hunting.options import HuntOptions
from proberlib.hunting.plan.step import Step
from proberlib.hunting.schedule import Schedule
from proberlib.probe.evidence import counted
from proberlib.server.target import Target
from proberlib.verdict.coverage import Landing
from proberlib.verdict.doubts import Doubt, DoubtKind
from proberlib.verdict.findings import Label
from proberlib.verdict.observations import Settled

# A mix makes this many times the operations of one location. So few locations can each have a full trial instead.
EFFORT = 3
FIRST_ROUNDS = (3, 8, 16)


class Mix(Operation):
    """One operation on each part in turn. The options count rounds."""

    unit = "round"

    def __init__(self, target: Target, step: Step, options: HuntOptions) -> None:
        super().__init__(target, step, options)
        self._running: list[Operation] = []
        self._reason = DoesNotApply("the mix has no part")
        with ExitStack() as opened:
            for part in step.parts():
                self._open(part, opened)
            self._opened = opened.pop_all()
        self._parts = list(self._running)
        self.provokes_errors = any(part.provokes_errors for part in self._parts)

    def _open(self, step: Step, opened: ExitStack) -> None:
        try:
            part = opened.enter_context(closing(OPERATIONS[step.operation].load()(self.target, step, self.options)))
        except DoesNotApply as reason:
            self._reason = reason
            return
        self._running.append(part)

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
        for part in self._parts:
            self.statuses.update(part.statuses)
        return 1

    def resume_sessions(self) -> None:
        for part in self._parts:
            part.resume_sessions()

    @property
    def repeats_full_handshakes(self) -> bool:
        return any(part.repeats_full_handshakes for part in self._running)

    def schedule(self, workers: int) -> Schedule:
        # The parts to which the operation does not apply leave their share to the others.
        share = max(1, len(self.step.workloads) // max(EFFORT, len(self._running)))
        usual = Schedule.for_requests(self.options.ops * share, self.options.settle * share, workers)
        # The warm-up ends with the first operation after the plain requests that time it.
        return replace(usual, warmup=TIMED_IN_A_MIX + 1, first_checkpoints=tuple(sorted({*FIRST_ROUNDS, usual.quiet})))

    @property
    def label(self) -> Label:
        return super().label._replace(path=counted(len(self._running), "location"))

    def review(self, lately: Counter[int], settled: Sequence[Settled]) -> list[Doubt]:
        """A location that refuses its requests shows in the landings, and casts no doubt on the others."""
        doubts = [doubt for part in self._running for doubt in part.review(part.statuses, settled)]
        return [doubt for doubt in doubts if doubt.kind not in (DoubtKind.REFUSED, DoubtKind.UNEXERCISED)]

    def landings(self, *, reached_the_code: bool) -> list[Landing]:
        """A finding does not say which of the parts reached the code."""
        return [landing for part in self._parts for landing in part.landings(reached_the_code=False)]

    def close(self) -> None:
        self._opened.close()
