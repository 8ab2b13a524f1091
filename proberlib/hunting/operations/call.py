"""A Python caller's own function as the operation."""

from __future__ import annotations

from collections.abc import Callable

from proberlib.hunting.operations import Step
from proberlib.hunting.operations.base import Operation
from proberlib.hunting.options import HuntOptions
from proberlib.hunting.schedule import Schedule
from proberlib.server.target import Target


class Call(Operation):
    """A result with a `status` or `status_code` is counted."""

    unit = "operation"

    def __init__(self, target: Target, step: Step, options: HuntOptions, function: Callable[[], object]) -> None:
        super().__init__(target, step, options)
        self._function = function
        self._first_generation = self._generation()

    def perform(self, count: int) -> int:
        result = self._function()
        status = getattr(result, "status", getattr(result, "status_code", None))
        if isinstance(status, int):
            self.statuses[status] += 1
        return 1

    def schedule(self, workers: int) -> Schedule:
        if self._generation() != self._first_generation:
            return Schedule.for_reloads(self.options.ops, self.options.settle)
        return super().schedule(workers)

    def _generation(self) -> int | None:
        generation = self.target.snapshot(["config_generation"])["config_generation"]
        return generation if isinstance(generation, int) else None
