"""Scenario folders as pytest tests."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

import pytest

from proberlib.cli.rerun import rerun_command
from proberlib.errors import ProberError
from proberlib.process.limits import Limits
from proberlib.pytest_support import settings
from proberlib.pytest_support.outcomes import RESULT, Outcomes
from proberlib.scenario.directory import Scenario, discover
from proberlib.scenario.driver_tap import NO_REASON
from proberlib.scenario.run import ScenarioRun, output_folder
from proberlib.settings import Settings


def collect_scenarios(config: pytest.Config) -> None:
    # As with testpaths, the ini option gives way to tests that are named on the command line.
    if not config.getoption("prober_scenarios") and config.getoption("file_or_dir"):
        return
    chosen = settings.of_run(config)
    try:
        scenarios, _ = discover(chosen["scenarios"])
        resolved = Settings.resolve(settings.as_flags(chosen))
        # Check the limits now, so that a wrong one is a single usage error and not a failure of each scenario.
        Limits.of(resolved)
        # Absolute, since a test may change the current folder.
        outcomes = Outcomes(config, scenarios, output_folder(resolved).absolute())
    except ProberError as error:
        raise pytest.UsageError(f"proberlib: {error}") from None
    config.pluginmanager.register(_Collection(scenarios, outcomes.folder), "proberlib-scenarios")
    config.pluginmanager.register(outcomes, "proberlib-outcomes")


class _Collection:
    """Adds them beside the paths that pytest walks, which need not lead to them: bundled ones lie in the venv."""

    def __init__(self, scenarios: Sequence[Scenario], output: Path) -> None:
        self._given = {"scenarios": scenarios, "output": output}

    @pytest.hookimpl(hookwrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, None]:
        report = (yield).get_result()
        if isinstance(collector, pytest.Session) and report.passed:
            report.result.append(Scenarios.from_parent(collector, name="scenarios", nodeid="scenarios", **self._given))


class Scenarios(pytest.Collector):
    def __init__(self, *, scenarios: Sequence[Scenario], output: Path, **keywords: Any) -> None:
        super().__init__(**keywords)
        self._scenarios, self._output = scenarios, output

    def collect(self) -> Iterator[ScenarioTest]:
        for scenario in self._scenarios:
            yield ScenarioTest.from_parent(self, name=scenario.name, scenario=scenario, output=self._output)


class ScenarioTest(pytest.Item):
    def __init__(self, *, scenario: Scenario, output: Path, **keywords: Any) -> None:
        super().__init__(**keywords)
        self._scenario, self._output = scenario, output
        if scenario.is_weekly:
            self.extra_keyword_matches.add("weekly")

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.config.rootpath / "scenarios", 0, f"scenario {self.name}"

    def runtest(self) -> None:
        try:
            chosen = Settings.resolve(settings.as_flags(settings.of_test(self)))
            result = ScenarioRun(self._scenario, chosen, echo=False).execute(self._output)
        except ProberError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
        self.stash[RESULT] = result
        with result.log:
            output = result.tail()
        if result.failed:
            pytest.fail(f"{result.outcome.line()}\n\n{output}\n# rerun: {rerun_command(chosen, result)}", pytrace=False)
        self.add_report_section("call", "TAP", output)
        if result.outcome.status == "skipped":
            raise pytest.skip.Exception(f"{self.name}: {result.outcome.reason or NO_REASON}", _use_item_location=True)
