"""Gathers the scenarios' outcomes from their test reports, which is how xdist's workers reach its controller."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pytest

from proberlib.errors import ProberError
from proberlib.process.outcome import MemoryReport, ProcessOutcome, Reaped, write_outcomes
from proberlib.report.files import refuse_foreign
from proberlib.scenario.directory import Scenario
from proberlib.scenario.output import OUTCOMES, claim_output
from proberlib.scenario.result import ScenarioResult
from proberlib.text import one_line

RESULT = pytest.StashKey[ScenarioResult]()


class Outcomes:
    def __init__(self, config: pytest.Config, scenarios: Sequence[Scenario], output: Path) -> None:
        self._gathers = not hasattr(config, "workerinput") and not config.getoption("collectonly")
        self._names = [scenario.name for scenario in scenarios]
        self._outcomes: dict[str, ProcessOutcome] = {}
        self._notes: list[str] = []
        self._write_error: str | None = None
        self.folder = Path(getattr(config, "workerinput", {}).get("prober_output", output))
        if self._gathers:
            claim = ExitStack()
            config.add_cleanup(claim.close)
            self.folder = claim.enter_context(claim_output(output, self._notes.append))
            refuse_foreign(self.folder / OUTCOMES, "outcomes")

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["prober_output"] = str(self.folder)

    def pytest_sessionstart(self) -> None:
        # Replace an earlier run's file now, so that nobody mistakes it for this run's.
        if self._gathers and (self.folder / OUTCOMES).exists():
            self._write()

    def _write(self) -> None:
        ended = [self._outcomes[name] for name in self._names if name in self._outcomes]
        try:
            write_outcomes(self.folder / OUTCOMES, ended)
            self._write_error = None
        except ProberError as error:
            self._write_error = str(error)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, None]:
        report = (yield).get_result()
        if report.when == "call" and (result := item.stash.get(RESULT, None)):
            report.prober = {"outcome": asdict(result.outcome), "skipped_checks": result.skipped_checks}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._gathers and (sent := getattr(report, "prober", None)):
            fields = sent["outcome"]
            memory, reaped = fields["memory"], [Reaped(**process) for process in fields["reaped"]]
            outcome = ProcessOutcome(**{**fields, "memory": memory and MemoryReport(**memory), "reaped": reaped})
            self._outcomes[outcome.name] = outcome
            self._notes += (f"{outcome.name} skipped a check: {reason}" for reason in sent["skipped_checks"])
            self._write()

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        failures = [self._write_error] if self._write_error else []
        if {outcome.status for outcome in self._outcomes.values()} == {"skipped"}:
            failures.append("nothing ran: every scenario was skipped, which fails the run")
        if failures:
            self._notes += failures
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._notes:
            terminalreporter.section("proberlib")
            terminalreporter.line("\n".join(map(one_line, sorted(self._notes))))
