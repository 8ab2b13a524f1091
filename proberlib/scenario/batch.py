"""Runs scenarios side by side and hands back their results in the order given."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from proberlib.errors import ProberError
from proberlib.process.outcome import ProcessOutcome, write_outcomes
from proberlib.scenario.output import OUTCOMES
from proberlib.scenario.result import ScenarioResult
from proberlib.scenario.run import ScenarioRun


class Onlooker(Protocol):
    def started(self, name: str) -> None: ...
    def finished(self, name: str) -> None: ...


def run_batch(
    runs: Sequence[ScenarioRun],
    output: Path,
    report: Callable[[ScenarioResult], None],
    *,
    jobs: int,
    onlooker: Onlooker,
) -> None:
    """outcomes.json is rewritten as each one ends, so an interrupted run keeps the outcomes so far."""
    outcomes: dict[int, ProcessOutcome] = {}
    recording = threading.Lock()

    def record() -> None:
        write_outcomes(output / OUTCOMES, [outcomes[index] for index in sorted(outcomes)])

    def execute(index: int) -> ScenarioResult:
        onlooker.started(runs[index].scenario.name)
        result = runs[index].execute(output)
        # On a full disk the other scenarios still run. The caller writes the file again, and reports the error then.
        with recording, suppress(ProberError):
            outcomes[index] = result.outcome
            record()
        onlooker.finished(runs[index].scenario.name)
        return result

    # Replace an earlier run's file now, so that nobody mistakes it for this run's.
    record()
    with ThreadPoolExecutor(jobs) as pool:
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
