"""A whole hunt: the trials of every operation on every workload, then the search for more, and then the passes."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import TYPE_CHECKING

from proberlib.conf.tree import Conf
from proberlib.hunting.built_in import name_of_module_in
from proberlib.hunting.detectors.detector_pass import DetectorPass
from proberlib.hunting.ground import Ground
from proberlib.hunting.itinerary import Itinerary
from proberlib.hunting.operations import catalogue
from proberlib.hunting.operations.catalogue import OPERATIONS, RunsOn
from proberlib.hunting.options import HuntOptions, TriedCallSites
from proberlib.hunting.passes import Pass
from proberlib.hunting.plan import mixes
from proberlib.hunting.plan.discovery import Discovered
from proberlib.hunting.plan.step import Step
from proberlib.hunting.variety import caches, suspects
from proberlib.hunting.variety import plan as variety
from proberlib.probe.evidence import counted
from proberlib.server import instruments
from proberlib.server.backends import keep_upstreams_in_use
from proberlib.server.spec import ServerSpec
from proberlib.verdict.causes import Excuses, Sighting
from proberlib.verdict.known import known_leaks
from proberlib.verdict.observations import NotRun, Observation, Run

if TYPE_CHECKING:
    from proberlib.hunting.shares import RunningShare

_log = logging.getLogger(__name__)


def with_edits_for(named: Collection[str], spec: ServerSpec) -> ServerSpec:
    """The server that these operations need."""
    edits = [*spec.edits, _keep_connections_open, _log_errors]
    if "upstream" in catalogue.choose(named):
        edits.append(keep_upstreams_in_use)
    # ASan takes half a second to name the frames of each report, and a hunt names them itself.
    context = replace(spec.context, env=instruments.with_asan_options(spec.context.env, "symbolize=0"))
    return replace(spec, edits=edits, context=context)


def _keep_connections_open(conf: Conf) -> None:
    """nginx would close a connection after so many requests, and with it free what they had piled up."""
    conf.force("keepalive_requests", "1000000000", why="connections stay open for any number of requests")


def _log_errors(conf: Conf) -> None:
    for log in conf.walk("error_log"):
        if log.arguments[1:] in (("crit",), ("alert",), ("emerg",)):
            log.replace(log.first, "error", why="errors are logged, to see a script fail")


def excuses_for(spec: ServerSpec | None, accept: Collection[str]) -> Excuses:
    return Excuses(accept, known_leaks(spec.nginx.is_at_least) if spec else ())


class Campaign:
    """`named` are the operations that the user asked for, if any. `earlier` are the sightings of other campaigns."""

    def __init__(
        self,
        spec: ServerSpec,
        discovered: Discovered,
        named: Collection[str],
        options: HuntOptions,
        earlier: Sequence[Sighting] = (),
    ) -> None:
        self._chosen = chosen = catalogue.choose(named)
        self._workloads = discovered.workloads
        options = replace(options, tried_call_sites=options.tried_call_sites or TriedCallSites())
        spec = with_edits_for(named, discovered.fit(spec))
        self._excuses = excuses_for(spec, options.accept)
        self._ground = ground = Ground(spec, options, self._excuses, earlier)
        is_sought = any(OPERATIONS[name].runs_on is not RunsOn.SERVER for name in chosen if name != "request")
        self._locations = replace(discovered.locations, is_sought=is_sought)
        self._is_done = False

        self._itinerary = itinerary = Itinerary(spec, discovered, named, options)
        self.steps = itinerary.steps
        self.step_count = len(self.steps) + sum(map(len, itinerary.shares))
        planned = {*chosen, *itinerary.operations}
        ground.not_run += [NotRun(name) for name in OPERATIONS if not named and name not in planned]
        ground.not_run += itinerary.left_out
        passes = [name for name in chosen if OPERATIONS[name].runs_on is RunsOn.STEPS]
        if not named and spec.is_minimal and not (spec.modules or name_of_module_in(spec.nginx.path)):
            # There is no module to look at, so what reads a module's code is not even loaded.
            ground.not_run += map(NotRun, passes)
            passes = []
        self._passes = [OPERATIONS[name].load_pass() for name in passes]
        self._toured = list(itinerary.for_passes.kept)
        """What the passes go over."""

    def run(self, started: Callable[[str], object] = str, finished: Callable[[str], object] = str) -> None:
        ground = self._ground
        with ExitStack() as opened:
            # The shares start first. Each gets a copy of the spec, whose line counter a pass could be changing.
            under_way = [opened.enter_context(closing(self._start_share(steps))) for steps in self._itinerary.shares]
            kinds: list[type[Pass]] = [DetectorPass, *self._passes]
            passes = [opened.enter_context(closing(kind(ground.spec, ground.options))) for kind in kinds]
            for one in passes:
                one.begin(self._toured)
            with closing(ground):
                if under_way:
                    self._await_shares(under_way, started, finished)
                self._run_trials(started, finished)
                guilty = {finding.path for seen in ground.observations for finding in seen.findings}
                self._toured += self._itinerary.for_passes.spared_at(guilty)
                self._explore()
                ground.retire_last_server()
            for one in passes:
                for taken in one.run(self._toured, list(ground.observations)):
                    ground.record(taken)
        self._is_done = True

    def _start_share(self, steps: Sequence[Step]) -> RunningShare:
        # Only a very large conf has shares, and no other hunt loads their code.
        from proberlib.hunting.shares import RunningShare

        return RunningShare(steps, self._ground.spec, self._ground.options, self._excuses)

    def _await_shares(
        self, under_way: Sequence[RunningShare], started: Callable[[str], object], finished: Callable[[str], object]
    ) -> None:
        from proberlib.hunting.shares import await_all

        try:
            await_all(under_way, started, finished)
        finally:
            for share in under_way:
                self._ground.adopt(share.observations, share.not_run, share.changes)

    def _run_trials(self, started: Callable[[str], object], finished: Callable[[str], object]) -> None:
        ground = self._ground
        splitter = mixes.Splitter(ground.options, ground.take_alone, ground.attempt)
        for step in self.steps:
            _log.debug("next: %s", step.label())
            started(str(step.label()))
            take = splitter.take
            if step.operation == "variety":
                take = self._take_shapes
            else:
                ground.move_to(step)
            for taken in take(step):
                ground.record(taken)
            finished(str(step.label()))

    def _take_shapes(self, step: Step) -> Iterator[Observation | NotRun]:
        ground = self._ground
        ground.options = replace(ground.options, has_caches=caches.are_shown_by(ground.observations))
        spoiled = suspects.spoiled_places(ground.observations)
        parts = variety.parts_of(step)
        for place in dict.fromkeys(part.name for part in parts):
            if place in spoiled:
                yield suspects.not_sent_to(place)
        step = step.on(*(part for part in parts if part.name not in spoiled))
        if not step.workloads:
            return
        if reason := ground.move_to(step):
            yield variety.not_sent([part.shape.name for part in variety.parts_of(step)], reason)
            return
        yield from suspects.take(step, ground.take_alone, may_hide_a_leak=bool(ground.options.accept))

    def _explore(self) -> None:
        counter = self._ground.spec.line_counter
        has_own_module = counter is not None and any(count.is_users_own for count in counter.counts.values())
        if "explore" not in self._chosen or not (has_own_module or "explore" in self._ground.options.named):
            return
        # It loads a disassembler, which a hunt with no module does not need.
        from proberlib.hunting.explore.trials import explore

        explore(self._ground, self._workloads, self._toured, fails_calls="faults" in self._chosen)

    def observed(self) -> Run:
        """Also after `run` was interrupted."""
        ground = self._ground
        return Run(
            ground.observed_by_now(),
            ground.not_run,
            locations=self._locations,
            changes=ground.changes,
            remarks=self._remarks(),
            is_partial=not self._is_done,
        )

    def _remarks(self) -> list[str]:
        spared = {part for step in self._itinerary.for_passes.spared for part in step.workloads}
        counter = self._ground.spec.line_counter
        # With no module, the passes have nothing to look at.
        if not (spared and counter and counter.counts):
            return []
        return [
            f"At {counted(len(spared), 'location')}, memcheck and the detectors left out most operations, which went to"
            " others with the same directives. To send them everywhere, name them with --op."
        ]
