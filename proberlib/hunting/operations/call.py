"""A Python caller's own function as the operation."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from proberlib.hunting.operations.base import Operation
from proberlib.hunting.options import HuntOptions
from proberlib.hunting.plan.step import Step
from proberlib.hunting.schedule import Schedule
from proberlib.server.target import Target


class Call(Operation):
    """A result with a `status` or `status_code` is counted."""

    unit = "operation"
    is_users_own = True

    def __init__(
        self, target: Target, step: Step, options: HuntOptions, function: Callable[[], object], concurrency: int = 1
    ) -> None:
        super().__init__(target, step, options)
        self._function = function
        self._concurrency = concurrency
        self._first_generation = self._generation()

    def perform(self, count: int) -> int:
        results = self._call_together(min(count, self._concurrency)) if self._concurrency > 1 else [self._function()]
        statuses = (getattr(result, "status", getattr(result, "status_code", None)) for result in results)
        self.statuses.update(status for status in statuses if isinstance(status, int))
        return len(results)

    def _call_together(self, count: int) -> list[object]:
        """The calls start at the same moment, and all have ended before the gauges are read."""
        ready = threading.Barrier(count)

        def call(_: int) -> object:
            ready.wait()
            return self._function()

        with ThreadPoolExecutor(count) as threads:
            try:
                return list(threads.map(call, range(count)))
            finally:
                # If a thread could not be started, the others would wait for it for ever.
                ready.abort()

    def schedule(self, workers: int) -> Schedule:
        if self._generation() != self._first_generation:
            return Schedule.for_reloads(self.options.ops, self.options.settle)
        return super().schedule(workers)

    def _generation(self) -> int | None:
        generation = self.target.snapshot(["config_generation"])["config_generation"]
        return generation if isinstance(generation, int) else None
