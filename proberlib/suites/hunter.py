"""Hunts one block after another, in a worker process. Whatever goes wrong with a block becomes its result."""

from __future__ import annotations

import logging
import os
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from proberlib.errors import ProberError
from proberlib.hunting.campaign import Campaign
from proberlib.hunting.operations import OPERATIONS
from proberlib.hunting.operations.replay import NoService
from proberlib.hunting.options import HuntOptions
from proberlib.hunting.results import NotRun, Trial
from proberlib.process.confinement import Confinement
from proberlib.process.limits import Limits
from proberlib.server.boot_errors import BootFailed, UnknownHost, UnknownName
from proberlib.server.spec import ServerSpec
from proberlib.suites import workloads
from proberlib.suites.block import Skip
from proberlib.suites.outline import Heading
from proberlib.suites.program import Program
from proberlib.suites.results import Hunted
from proberlib.suites.stage import Stage, project_of

_PROGRAM_SECONDS = 20
_WHERE = re.compile(r" in \S*nginx\.conf:\d+")
ANY_PROGRAM = "a suite is a program, which may change any file and reach any host"
_MAX_REASON = 400
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Brief:
    """What holds for every block of a run."""

    spec: ServerSpec
    operations: Sequence[str]
    """Those that the user asked for, beside the block's own requests."""
    options: HuntOptions
    limits: Limits
    """Of one block, with its Perl program."""
    confinement: Confinement
    """Each worker seals it, and adds its own folder."""


class Hunter:
    def __init__(self, brief: Brief, folder: Path, port: int, confinement: Confinement) -> None:
        self._brief, self._folder, self._port, self._confinement = brief, folder, port, confinement
        self._stages: dict[Path, Stage] = {}
        self._programs: dict[Path, Program] = {}
        """Only the latest, since blocks come in the order of their files."""
        self._traced: list[Trial] = []

    def hunt(self, heading: Heading) -> Hunted:
        began = time.monotonic()
        try:
            hunted = self._hunt(heading)
        except Skip as reason:
            hunted = Hunted(heading, skipped=str(reason))
        except UnknownName as error:
            hunted = Hunted(heading, skipped=f"it needs a module that is not loaded (--load): {error.gist}")
        except UnknownHost as error:
            hunted = Hunted(heading, skipped=f"it needs a host that is not there: {error.gist}")
        except BootFailed as error:
            hunted = self._failure(heading, error.gist)
        except ProberError as error:
            hunted = self._failure(heading, str(error))
        except Exception as error:
            _log.debug("the hunt of %s failed", heading.place, exc_info=True)
            hunted = Hunted(heading, doubt=f"its hunt failed with {error!r}; -v shows where")
        return hunted._replace(seconds=time.monotonic() - began)

    def _hunt(self, heading: Heading) -> Hunted:
        if heading.fault:
            raise Skip(heading.fault)
        self._confinement.require_enforced(ANY_PROGRAM)
        file = Path(os.path.abspath(heading.file))
        stage = self._stage_for(file)
        block = self._program(file, stage).block_at(heading.line)
        block.require_huntable(self._brief.spec.nginx)
        campaign = Campaign(
            workloads.server_spec(block, self._brief.spec, stage, self._confinement),
            workloads.workloads(block, heading),
            self._brief.operations or ["request"],
            replace(self._brief.options, command=f"{self._brief.options.command} {heading.argument}"),
            earlier=self._traced,
        )
        # Its own requests show whether it can run at all.
        campaign.steps.sort(key=lambda step: step.operation != "request")
        try:
            report = campaign.run(_log.debug, lambda _: None)
        except NoService as failure:
            raise Skip(f"it needs a service that is not there{_services(heading)}: {failure}") from None
        self._traced += [trial for trial in report.trials if trial.traced]
        for trial in report.trials:
            trial.path = heading.place
            # A flat line for each gauge of thousands of blocks would bury the rest.
            trial.series = trial.series if trial.verdict != "clean" else {}
        unasked = [] if self._brief.operations else [NotRun(name) for name in OPERATIONS if name != "request"]
        return Hunted(heading, report.trials, [*report.not_run, *unasked])

    def _stage_for(self, file: Path) -> Stage:
        if (project := project_of(file)) not in self._stages:
            (folder := self._folder / str(len(self._stages))).mkdir()
            self._stages[project] = Stage(project, folder)
        return self._stages[project]

    def _program(self, file: Path, stage: Stage) -> Program:
        if file not in self._programs:
            spec, limits = self._brief.spec, self._brief.limits
            # Within the block's own limits, or each block of the file would run into them again.
            seconds = min(_PROGRAM_SECONDS * spec.patience.scale, (limits.timeout or float("inf")) / 2)
            limits = Limits(seconds, limits.max_memory and limits.max_memory // 2)
            environment = {**spec.context.env, "TEST_NGINX_BINARY": str(spec.nginx.path), "TMPDIR": str(self._folder)}
            self._programs = {file: Program(file, stage, self._port, environment, limits, self._confinement.plan())}
        return self._programs[file]

    def _failure(self, heading: Heading, said: str) -> Hunted:
        # Without our own paths and lines, blocks that fail alike are listed together.
        for project, stage in self._stages.items():
            said = said.replace(str(stage.root), os.path.relpath(project))
        said = re.sub(rf"{re.escape(str(self._folder))}/prober[^/]*", "t/servroot", _WHERE.sub("", said))
        headline, *details = dict.fromkeys(filter(None, map(str.strip, said.splitlines())))
        return Hunted(heading, doubt=": ".join(filter(None, [headline, " ".join(details)]))[:_MAX_REASON])


def _services(heading: Heading) -> str:
    """A suite names them in its variables, such as TEST_NGINX_MEMCACHED_PORT."""
    names = re.findall(r"\$TEST_NGINX_(?!SERVER_|RAND_|CLIENT_)(\w+)_PORT\b", heading.text)
    return f" ({', '.join(dict.fromkeys(names)).lower()})" if names else ""
