"""What every operation has, and what a trial asks of it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

from proberlib.hunting.operations import statuses
from proberlib.hunting.options import HuntOptions
from proberlib.hunting.plan.step import Step
from proberlib.hunting.schedule import Schedule
from proberlib.server.boot import OwnServer
from proberlib.server.target import Target
from proberlib.verdict.coverage import Landing
from proberlib.verdict.doubts import Doubt
from proberlib.verdict.findings import Finding, Key, Label, Occurrence
from proberlib.verdict.known import known_leaks
from proberlib.verdict.observations import NotRun, Settled

if TYPE_CHECKING:
    from proberlib.trace.tracee import Watcher


class DoesNotApply(Exception):
    """Why the operation has nothing to do on this server. The report lists it as not run."""

    def __init__(self, reason: str, shapes: tuple[str, ...] | None = None) -> None:
        super().__init__(reason)
        self.shapes = shapes
        """Of `variety`: those that it was to send."""


class Misbehaved(Exception):
    """A client saw the server do wrong."""

    def __init__(self, occurrence: Occurrence) -> None:
        self.occurrence = occurrence


class Operation(ABC):
    """Belongs to one server. `__init__` and `perform` may raise DoesNotApply, and `perform` also Misbehaved."""

    unit: ClassVar[str] = "request"
    """What reports call one operation."""
    ways: ClassVar[tuple[str, ...]] = ("",)
    """An operation with several gets a trial for each, and finds its own in `step.way`."""
    server_ways: ClassVar[tuple[str, ...]] = ()
    """Further ways, each of which is run once for the whole server."""
    expected: ClassVar[frozenset[int]] = frozenset()
    """Error statuses that the operation brings about on purpose."""
    provokes_errors = False
    """Its clients or upstreams misbehave, so a script may rightly fail on them."""
    provokes_incidents: ClassVar[bool] = False
    """It makes nginx log that it has run out of things, so the log is no evidence."""
    mixes_itself: ClassVar[bool] = False
    """It takes a step with many workloads whole, where another would be run on each in turn."""
    is_users_own: ClassVar[bool] = False
    """It is the user's function, which knows one server only, and whose errors are the user's to see."""

    def __init__(self, target: Target, step: Step, options: HuntOptions) -> None:
        self.target = target
        self.step = step
        self.options = options
        self.statuses: Counter[int] = Counter()
        self.latency = 0.0
        """How long one takes. A sample gives work in flight twice as long to finish."""

    @classmethod
    def for_step(cls, target: Target, step: Step, options: HuntOptions) -> Operation:
        """A class may hand some steps to another."""
        return cls(target, step, options)

    @abstractmethod
    def perform(self, count: int) -> int:
        """Do at least one and, where it can, at most `count` operations. Return how many were done."""

    @property
    def label(self) -> Label:
        return self.step.label(self.unit)

    @property
    def meant_statuses(self) -> set[int]:
        """The error statuses that count as served."""
        return {*self.options.expect_status, *self.step.workload.expected, *self.expected}

    def resume_sessions(self) -> None:  # noqa: B027
        """From now on, its TLS handshakes are as short as the server allows."""

    @property
    def repeats_full_handshakes(self) -> bool:
        """Whether each operation makes a full TLS handshake at present."""
        return False

    def watchers(self) -> Sequence[Watcher]:
        """What must be under the tracer for `perform` to do its work."""
        return ()

    def schedule(self, workers: int) -> Schedule:
        """Asked after the first operation."""
        return Schedule.for_requests(self.options.ops, self.options.settle, workers)

    def may_be_excused(self, schedule: Schedule) -> bool:
        """Whether a leak that it shows could pass as accepted or known. Such a leak must not hide another."""
        if self.options.no_trace or not isinstance(self.target, OwnServer):
            return False
        has_known_leaks = schedule.replaces_workers and known_leaks(self.target.spec.nginx.is_at_least)
        return bool(self.options.accept or has_known_leaks)

    def watches(self, key: Key) -> bool:
        """Whether growth of this gauge means anything under this operation."""
        return True

    def review(self, lately: Counter[int], settled: Sequence[Settled]) -> list[Doubt]:
        """Why a trial that ran to its end proves less than it seems to, the gravest reason first.

        `lately` are the statuses of the stretch that decided it, and `settled` is what grew before that.
        """
        refusal = statuses.refusal(self.statuses, self.meant_statuses) or statuses.refusal(lately, self.meant_statuses)
        if not refusal:
            return []
        return [statuses.doubt_of(refusal, self.statuses, is_guessed=self.step.workload.is_guessed)]

    def share_that_counts(self) -> float:
        """Of the operations, the share that did any one thing which the trial is meant to test."""
        return 1

    def landings(self, *, reached_the_code: bool) -> list[Landing]:
        """How the requests fared at each place of the conf. A finding shows that they `reached_the_code`."""
        if self.step.is_of_server:
            return []
        is_served = bool(self.statuses) and not statuses.refusal(self.statuses, self.meant_statuses)
        places = self.step.workload.places
        return [Landing(place, self.statuses.copy(), reached_the_code or is_served) for place in places]

    def left_out(self) -> Sequence[NotRun]:
        """The parts of its work that did not apply."""
        return ()

    @property
    def only_seeks_suspects(self) -> bool:
        """If so, its findings are never reported. They lead to trials of the suspects."""
        return False

    def suspects(self, findings: Sequence[Finding]) -> Sequence[Sequence[int]] | None:
        """See `Observation.suspects`. None if the findings are to be traced as they are. Their server still runs."""
        return None

    def close(self) -> None:  # noqa: B027
        """Let go of what is held between operations."""
