"""Hunts one block after another, in a worker process. Whatever goes wrong with a block becomes its result."""

from __future__ import annotations

import logging
import os
import re
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from proberlib.errors import ProberError
from proberlib.hunting.campaign import Campaign, excuses_for
from proberlib.hunting.measure.doubts import full_disk
from proberlib.hunting.operations.catalogue import OPERATIONS
from proberlib.hunting.operations.replay import NoService
from proberlib.hunting.options import HuntOptions
from proberlib.hunting.plan.discovery import Discovered
from proberlib.process.confinement import Confinement
from proberlib.process.limits import Limits
from proberlib.server.boot import boot
from proberlib.server.boot_errors import BootFailed, UnknownHost, UnknownName
from proberlib.server.spec import ServerSpec
from proberlib.suites import history, workloads
from proberlib.suites.block import Block, Skip
from proberlib.suites.helpers import BlockHelpers
from proberlib.suites.outline import Heading
from proberlib.suites.program import Program
from proberlib.suites.stage import Stage, project_of
from proberlib.suites.stores import PORT_VARIABLE, STORES, store_named_by
from proberlib.suites.surroundings import Surroundings
from proberlib.verdict.causes import Sighting
from proberlib.verdict.decide import MIN_BLOCKS, Policy
from proberlib.verdict.doubts import Doubt, DoubtKind
from proberlib.verdict.observations import BlockRun, NotRun, Observation, Run

_DEFAULTS = ("request", "memcheck")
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
    samples: Collection[Heading] = ()
    """The blocks that get `explore`, and valgrind beside ASan, although neither was asked for."""

    def policy(self, min_blocks: float | None, min_coverage: float | None = None) -> Policy:
        min_blocks = MIN_BLOCKS if min_blocks is None else min_blocks
        excuses = excuses_for(self.spec, self.options.accept)
        return Policy(excuses, min_blocks, "faults" in self.operations, min_coverage=min_coverage)


class Hunter:
    def __init__(self, brief: Brief, folder: Path, port: int, confinement: Confinement) -> None:
        self._brief, self._folder, self._port, self._confinement = brief, folder, port, confinement
        self._stages: dict[Path, Stage] = {}
        self._programs: dict[Path, Program] = {}
        """Only the latest, since blocks come in the order of their files."""
        self._sightings: list[Sighting] = []
        self._helpers = BlockHelpers(brief.spec)

    def hunt(self, heading: Heading) -> BlockRun:
        began = time.monotonic()
        try:
            return replace(self._hunt(heading), seconds=time.monotonic() - began)
        except Skip as reason:
            obstacle = reason.doubt
        except NoService as error:
            obstacle = Doubt(
                DoubtKind.UNSUPPORTED, f"it needs a service that is not there{_services(heading)}: {error}"
            )
        except UnknownName as error:
            obstacle = Doubt(DoubtKind.UNSUPPORTED, f"it needs a module that is not loaded (--load): {error.gist}")
        except UnknownHost as error:
            obstacle = Doubt(DoubtKind.UNSUPPORTED, f"it needs a host that is not there: {error.gist}")
        except BootFailed as error:
            obstacle = Doubt(DoubtKind.REJECTED, self._in_one_line(error.gist))
        except ProberError as error:
            obstacle = Doubt(DoubtKind.REJECTED, self._in_one_line(str(error)))
        except Exception as error:
            _log.debug("the hunt of %s failed", heading.place, exc_info=True)
            obstacle = Doubt(DoubtKind.BROKEN, f"its hunt failed with {error!r}; -v shows where")
        # A full disk can pass for any of these.
        obstacle = next(iter(full_disk(self._folder)), obstacle)
        return heading.without_a_hunt(obstacle, time.monotonic() - began)

    def _hunt(self, heading: Heading) -> BlockRun:
        if heading.obstacle:
            return heading.without_a_hunt(heading.obstacle)
        self._confinement.require_enforced(ANY_PROGRAM)
        brief, file = self._brief, Path(os.path.abspath(heading.file))
        program = self._program(file, self._stage_for(file))
        block = program.block_at(heading.line)
        block.require_huntable(brief.spec.nginx)
        command = f"{brief.options.command} {heading.argument}"
        spec, surroundings = self._set_up(block, heading, program)
        if surroundings.has_stores:
            for earlier in history.fillers_of_stores(block, program):
                self._fill_stores(surroundings, earlier, heading, program)
        if block.settings.get("has_own_helper") or block.has("init"):
            # Its Perl may still change the requests, and does so only once nginx runs.
            self._helpers.supplying(spec, boot).close()
        discovered = Discovered(workloads.workloads(surroundings.block, heading, surroundings.rewind))
        ignored = [*brief.options.ignore, *workloads.gauges_meant_to_grow(spec)]
        options = replace(brief.options, command=command, ignore=ignored, is_sample=heading in brief.samples)
        run = self._helpers.supplying(spec, lambda supplied: self._campaign(supplied, discovered, options))
        surroundings.require_sound()
        self._sightings += [sighting for seen in run.observations for sighting in seen.sightings]
        not_run = list(run.not_run)
        if not brief.operations:
            not_run += [NotRun(name) for name in OPERATIONS if name not in (*_DEFAULTS, "explore")]
        observations = [_of_block(seen, heading) for seen in run.observations]
        rerun = " ".join([command, *(f"--op {name}" for name in brief.operations)])
        stand_ins = sorted(surroundings.reached)
        return BlockRun(
            heading.file, heading.line, heading.name, observations, not_run, rerun=rerun, stand_ins=stand_ins
        )

    def _set_up(self, block: Block, heading: Heading, program: Program) -> tuple[ServerSpec, Surroundings]:
        spec = workloads.server_spec(block, heading, self._brief.spec, program.stage, self._confinement)
        surroundings = Surroundings(block, program, spec, self._brief.spec.backend)
        return replace(spec, attend=surroundings.attend), surroundings

    def _fill_stores(self, later: Surroundings, earlier: Block, heading: Heading, program: Program) -> None:
        """Run an earlier block once, on the stores of the later one. One that cannot run here leaves them alone."""
        with suppress(ProberError):
            earlier.require_huntable(self._brief.spec.nginx)
            spec, surroundings = self._set_up(earlier, heading, program)
            surroundings.stored = later.stored
            # Lines that run only here are not hunted, so they are not counted.
            with self._helpers.supplying(replace(spec, line_counter=None), boot):
                history.send_once(earlier)
                surroundings.keep_stored()

    def _campaign(self, spec: ServerSpec, discovered: Discovered, options: HuntOptions) -> Run:
        operations = [*(self._brief.operations or _DEFAULTS)]
        if options.is_sample:
            operations.append("explore")
        campaign = Campaign(spec, discovered, operations, options, self._sightings)
        # Its own requests show whether it can run at all.
        campaign.steps.sort(key=lambda step: step.operation != "request")
        campaign.run()
        return campaign.observed()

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
            program = Program(file, stage, self._port, self._environment(), limits, self._confinement.plan())
            self._programs = {file: program}
        return self._programs[file]

    def _environment(self) -> dict[str, str]:
        spec = self._brief.spec
        major, minor, patch = [*map(int, re.findall("[0-9]+", spec.nginx.version)), 0, 0, 0][:3]
        environment = {
            **spec.context.env,
            "TEST_NGINX_BINARY": str(spec.nginx.path),
            "TMPDIR": str(self._folder),
            "STAND_IN_NGINX_VERSION": f"{major}.{minor:03}{patch:03}",
        }
        if not self._confinement.has_private_network:
            environment |= {store.variable: str(self._port + store.offset) for store in STORES}
        return environment

    def _in_one_line(self, said: str) -> str:
        # Without our own paths and lines, blocks that fail alike are listed together.
        said = _WHERE.sub("", said)
        for project, stage in self._stages.items():
            said = re.sub(rf"{re.escape(str(stage.server_root.parent))}/prober\.\w+", "t/servroot", said)
            said = said.replace(str(stage.root), os.path.relpath(project))
        headline, *details = dict.fromkeys(filter(None, map(str.strip, said.splitlines())))
        return ": ".join(filter(None, [headline, " ".join(details)]))[:_MAX_REASON]


def _of_block(seen: Observation, heading: Heading) -> Observation:
    # A flat line for each gauge of thousands of blocks would bury the rest.
    series = seen.series if seen.findings or seen.doubts else {}
    return replace(seen, label=seen.label._replace(path=heading.place), series=series)


def _services(heading: Heading) -> str:
    """A suite names them in its variables, such as TEST_NGINX_MYSQL_PORT."""
    variables = [variable for variable in PORT_VARIABLE.findall(heading.text) if not store_named_by(variable)]
    names = [variable.removeprefix("TEST_NGINX_").rpartition("_PORT")[0] for variable in variables]
    return f" ({', '.join(dict.fromkeys(names)).lower()})" if names else ""
