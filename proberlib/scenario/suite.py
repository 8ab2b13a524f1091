"""Runs scenarios side by side and hands back their results in the order given."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

from proberlib.process.outcome import Outcome, write_outcomes
from proberlib.scenario.directory import Scenario
from proberlib.scenario.plan import Plan
from proberlib.scenario.result import Result
from proberlib.scenario.run import ScenarioRun


class Watcher(Protocol):
    def started(self, name: str) -> None: ...
    def finished(self, name: str) -> None: ...


def run_suite(
    scenarios: Sequence[Scenario],
    plan: Plan,
    report: Callable[[Result], None],
    *,
    jobs: int,
    echo: bool,
    watcher: Watcher,
) -> None:
    """outcomes.json is rewritten as each one ends, so an interrupted run keeps the outcomes so far."""
    runs = [ScenarioRun(scenario, plan, echo=echo) for scenario in scenarios]
    outcomes: dict[int, Outcome] = {}
    recording = threading.Lock()

    def record() -> None:
        write_outcomes(plan.options.output / "outcomes.json", [outcomes[index] for index in sorted(outcomes)])

    def execute(index: int) -> Result:
        watcher.started(scenarios[index].name)
        result = runs[index].execute()
        with recording:
            outcomes[index] = result.outcome
            record()
        watcher.finished(scenarios[index].name)
        return result

    # An earlier run's file must not pass for this one's.
    record()
    # A port or a prefix that the user fixed can serve only one scenario at a time.
    shared = plan.variables.get("PROBER_PORT") or plan.variables.get("PROBER_PREFIX")
    with ThreadPoolExecutor(1 if shared else jobs) as pool:
        try:
            for future in [pool.submit(execute, index) for index in range(len(runs))]:
                result = future.result()
                with result.log:
                    report(result)
        except BaseException:
            pool.shutdown(wait=False, cancel_futures=True)
            for run in runs:
                run.abort()
            raise
