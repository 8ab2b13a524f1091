"""A pass goes once over all that the trials have repeated, on a server of its own, and looks closely at each request.

A trial needs thousands of operations to see a gauge grow. A mistake that shows in a single request needs no repeating,
but it needs a tool that would disturb the gauges.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from proberlib.hunting.options import HuntOptions
from proberlib.hunting.plan.step import Step
from proberlib.server.spec import ServerSpec
from proberlib.verdict.observations import NotRun, Observation


class Pass(ABC):
    """It is made before the first trial, so that slow preparations can go on meanwhile, and runs after the last."""

    def __init__(self, spec: ServerSpec, options: HuntOptions) -> None:
        self.spec = spec
        self.options = options

    def begin(self, steps: Sequence[Step]) -> None:  # noqa: B027
        """Start whatever can go on beside the trials. `run` will get the same list, to which `explore` adds."""

    @abstractmethod
    def run(self, steps: Sequence[Step], earlier: Sequence[Observation]) -> Iterator[Observation | NotRun]:
        """`steps` are those of the trials, and `earlier` is all that has been observed by now."""

    def close(self) -> None:  # noqa: B027
        """End whatever was prepared."""
