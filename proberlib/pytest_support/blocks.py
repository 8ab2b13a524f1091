"""The blocks of Test::Nginx files as pytest tests."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from proberlib.cli.rerun import hunt_command
from proberlib.errors import ProberError
from proberlib.hunting.options import HuntOptions
from proberlib.hunting.schedule import BLOCK_OPS
from proberlib.parsing import parse_list
from proberlib.process.confinement import Confinement
from proberlib.pytest_support import settings
from proberlib.report import blocks, hunt_text
from proberlib.settings import Settings
from proberlib.suites.outline import Heading, read_headings
from proberlib.suites.pool import Pool, brief_for
from proberlib.suites.results import SuiteReport


class BlockPlugin:
    """The plugin that collects them. Each pytest process starts its own worker, for its first block."""

    def __init__(self, config: pytest.Config) -> None:
        chosen = settings.of_run(config)
        self._operations = [name for text in chosen["op"] for name in parse_list(text)]
        self._flags = settings.as_flags(chosen) | {
            "op": self._operations,
            "allow_unisolated": chosen["allow_unisolated"],
        }
        try:
            resolved = Settings.resolve(self._flags)
            options = HuntOptions(
                BLOCK_OPS,
                accept=resolved.accept,
                command=hunt_command(self._flags | {"op": ()}),
            )
            confinement = Confinement(allow_unisolated=bool(chosen["allow_unisolated"]))
            self._brief = brief_for(resolved, self._operations, options, confinement)
        except ProberError as error:
            raise pytest.UsageError(f"proberlib: {error}") from None
        self._started_in = config.invocation_params.dir
        self._pool: Pool | None = None
        self._outcomes: Counter[str] = Counter()

    def hunt(self, heading: Heading) -> SuiteReport:
        self._pool = self._pool or Pool(self._brief, jobs=1)
        hunted = self._pool.hunt([heading])
        return SuiteReport.of(hunted, self._brief.options, hunt_command(self._flags), self._operations)

    def pytest_collect_file(self, file_path: Path, parent: pytest.Collector) -> BlockFile | None:
        if file_path.suffix != ".t":
            return None
        headings = read_headings(str(file_path))
        place = os.path.relpath(file_path, self._started_in)
        return BlockFile.from_parent(
            parent, path=file_path, headings=[heading._replace(file=place) for heading in headings], plugin=self
        )

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" and report.nodeid.partition("::")[0].endswith(".t"):
            self._outcomes[report.outcome] += 1

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        # Under xdist, only the controller sees all outcomes.
        if self._proved_nothing() and session.exitstatus == 0 and not hasattr(session.config, "workerinput"):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._proved_nothing():
            terminalreporter.write_line("proberlib: no block reached a verdict; -rs shows why", red=True)

    def _proved_nothing(self) -> bool:
        return set(self._outcomes) == {"skipped"}

    def pytest_unconfigure(self) -> None:
        if self._pool:
            self._pool.close()


class BlockFile(pytest.File):
    def __init__(self, *, headings: list[Heading], plugin: BlockPlugin, **keywords: Any) -> None:
        super().__init__(**keywords)
        self._headings, self._plugin = headings, plugin

    def collect(self) -> Iterator[BlockTest]:
        names = Counter(heading.name for heading in self._headings)
        for heading in self._headings:
            is_unique = heading.name and names[heading.name] == 1
            name = heading.name if is_unique else f"{heading.name} (line {heading.line})".lstrip()
            # pytest would take these for the parts of a test's id.
            name = name.replace("::", ":").replace("[", "(").replace("]", ")")
            yield BlockTest.from_parent(self, name=name, heading=heading, plugin=self._plugin)


class BlockTest(pytest.Item):
    def __init__(self, *, heading: Heading, plugin: BlockPlugin, **keywords: Any) -> None:
        super().__init__(**keywords)
        self._heading, self._plugin = heading, plugin

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, self._heading.line - 1, self.name

    def runtest(self) -> None:
        try:
            report = self._plugin.hunt(self._heading)
        except ProberError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
        [row] = report.rows
        if row.verdict == "leak":
            pytest.fail("\n".join([*blocks.in_words(row), f"rerun: {blocks.rerun(report, row)}"]), pytrace=False)
        if row.reason:
            raise pytest.skip.Exception(f"{row.verdict}: {row.reason}", _use_item_location=True)
        self.add_report_section("call", "hunt", hunt_text.render(report))
