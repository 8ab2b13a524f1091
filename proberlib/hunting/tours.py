"""The shapes of a step, as a pass sends them: one at a time."""

from __future__ import annotations

import copy

from proberlib.hunting.explore.operation import Explore
from proberlib.hunting.options import HuntOptions
from proberlib.hunting.plan.step import Step
from proberlib.hunting.variety.operation import Variety
from proberlib.server.target import Target
from proberlib.verdict.findings import Label


class _Tour(Variety):
    """A tour that is taken one shape at a time."""

    def __init__(self, target: Target, step: Step, options: HuntOptions) -> None:
        super().__init__(target, step, options)
        # Only a first tour reads the gauges within a long exchange, which is no work for a pass.
        self._tours = 1

    def sends(self, number: int) -> bool:
        return number in self._parts

    def label_of(self, number: int) -> Label:
        """The one that a trial of that part alone has."""
        alone, part = copy.copy(self), self._parts[number]
        alone.step, alone._parts = self.step.on(part), {0: part}
        return alone.label

    def send(self, number: int, times: int) -> None:
        self.workers = self._living_workers()
        for _ in range(times):
            if self.sends(number):
                self._send(number)


class _ExploredTour(_Tour, Explore):
    """The same, of the requests that `explore` has found."""


def tour_for(target: Target, step: Step, options: HuntOptions) -> _Tour:
    if step.operation == "explore":
        return _ExploredTour(target, step, options)
    return _Tour(target, step, options)
