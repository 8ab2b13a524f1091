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
from proberlib.report import cases, hunt_text
from proberlib.settings import Settings
from proberlib.suites.outline import Heading, read_headings
from proberlib.suites.pool import Pool, brief_for
from proberlib.verdict.decide import NO_CALL_SITES, decide, lack_of_blocks
from proberlib.verdict.observations import Run
from proberlib.verdict.report import Report

_PROPERTY = "prober_block"


class BlockPlugin:
    """The plugin that collects them. Each pytest process starts its own worker, for its first block."""

    def __init__(self, config: pytest.Config) -> None:
        chosen = settings.of_run(config)
        self._operations = [name for text in chosen["op"] for name in parse_list(text)]
        self._flags = settings.as_flags(chosen) | {
            "op": self._operations,
            "allow_unisolated": chosen["allow_unisolated"],
            "min_blocks": chosen["min_blocks"],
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
            self._policy = self._brief.policy(resolved.min_blocks)
        except ProberError as error:
            raise pytest.UsageError(f"proberlib: {error}") from None
        self._started_in = config.invocation_params.dir
        self._pool: Pool | None = None
        self._tally: Counter[str] = Counter()
        """How many blocks were run, count towards --min-blocks, reached a verdict, and had a call that can fail."""

    def hunt(self, heading: Heading) -> Report:
        self._pool = self._pool or Pool(self._brief, jobs=1)
        return decide(Run(blocks=[block for _, block in self._pool.hunt([heading])]), self._policy)

    def pytest_collect_file(self, file_path: Path, parent: pytest.Collector) -> BlockFile | None:
        if file_path.suffix != ".t":
            return None
        headings = read_headings(str(file_path))
        place = os.path.relpath(file_path, self._started_in)
        return BlockFile.from_parent(
            parent, path=file_path, headings=[heading._replace(file=place) for heading in headings], plugin=self
        )

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call":
            self._tally.update(str(value) for name, value in report.user_properties if name == _PROPERTY)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Iterator[None]:
        """A shortfall is reported as an error of the whole session, so that the exit status and JUnit both show it."""
        yield
        # Under xdist, only the controller sees all outcomes.
        if (shortfall := self._shortfall()) and not session.testsfailed and not hasattr(session.config, "workerinput"):
            report = pytest.CollectReport("enough was tested", "failed", f"proberlib: {shortfall}; -rs shows why", [])
            session.config.hook.pytest_collectreport(report=report)

    def _shortfall(self) -> str | None:
        """Each block is a test of its own, so what `decide` asks of a whole suite is asked here of the session."""
        tally = self._tally
        if not tally["run"]:
            return None
        if lack := lack_of_blocks(tally["judged"], tally["counted"], self._policy.min_blocks):
            return lack
        return NO_CALL_SITES if self._policy.needs_call_sites and not tally["swept"] else None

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
        [block] = report.blocks
        facts = {
            "run": True,
            "counted": block.is_counted,
            "judged": block.reason is None,
            "swept": any(trial.sites and trial.sites.ids for trial in block.trials),
        }
        self.user_properties += [(_PROPERTY, fact) for fact, holds in facts.items() if holds]

        case = cases.case_of(block)
        if case.state == "skipped":
            raise pytest.skip.Exception(case.message, _use_item_location=True)
        if case.state == "error":
            pytest.fail(f"inconclusive: {case.message}", pytrace=False)
        if case.state == "failure":
            pytest.fail(case.output, pytrace=False)
        self.add_report_section("call", "hunt", hunt_text.render(report))
