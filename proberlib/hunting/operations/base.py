"""What every operation has, and what a trial asks of it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

from proberlib.hunting.findings import Key
from proberlib.hunting.operations import Step
from proberlib.hunting.options import HuntOptions
from proberlib.hunting.results import Trial
from proberlib.hunting.schedule import Schedule
from proberlib.server.target import Target

if TYPE_CHECKING:
    from proberlib.trace.tracee import Watcher


class DoesNotApply(Exception):
    """Why the operation has nothing to do on this server. The report lists it as not run."""


class Operation(ABC):
    """Belongs to one server. `__init__` and `perform` may raise DoesNotApply."""

    unit: ClassVar[str] = "request"
    """What reports call one operation."""
    ways: ClassVar[tuple[str, ...]] = ("",)
    """An operation with several gets a trial for each, and finds its own in `step.way`."""
    server_ways: ClassVar[tuple[str, ...]] = ()
    """Further ways, each of which is run once for the whole server."""
    expected: ClassVar[frozenset[int]] = frozenset()
    """Error statuses that the operation brings about on purpose."""

    def __init__(self, target: Target, step: Step, options: HuntOptions) -> None:
        self.target = target
        self.step = step
        self.options = options
        self.statuses: Counter[int] = Counter()
        self.statuses_of_parts: list[Counter[int]] = []
        """In a mix, those of each part of its workload."""
        self.latency = 0.0
        """How long one takes. A sample gives work in flight twice as long to finish."""

    @abstractmethod
    def perform(self, count: int) -> int:
        """Do at least one and, where it can, at most `count` operations. Return how many were done."""

    def own_trial(self) -> Trial | None:
        """For an operation that is not judged by plain repetition."""
        return None

    def watchers(self) -> Sequence[Watcher]:
        """What must be under the tracer for `perform` to do its work."""
        return ()

    def schedule(self, workers: int) -> Schedule:
        """Asked after the first operation."""
        return Schedule.for_requests(self.options.ops, self.options.settle, workers)

    def watches(self, key: Key) -> bool:
        """Whether growth of this gauge means anything under this operation."""
        return True

    def review(self, trial: Trial) -> None:  # noqa: B027
        """Set the `doubt` or `unexercised` of a trial that ran to its end, if it proves less than it seems to."""

    def close(self) -> None:  # noqa: B027
        """Let go of what is held between operations."""
