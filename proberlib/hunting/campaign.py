"""A whole hunt: every operation on every workload, with a fresh server after each finding."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace

from proberlib.conf.flags import Flag
from proberlib.conf.tree import Conf
from proberlib.errors import ProberError
from proberlib.hunting.detectors.detector_pass import DetectorPass
from proberlib.hunting.examine import Notify, take_step
from proberlib.hunting.operations import catalogue
from proberlib.hunting.operations.catalogue import OPERATIONS, RunsOn
from proberlib.hunting.options import SCRIPT_ERRORS, HuntOptions, TriedCallSites
from proberlib.hunting.passes import Pass
from proberlib.hunting.plan import mixes
from proberlib.hunting.plan.exploration import Explored
from proberlib.hunting.plan.step import ServerKind, Step
from proberlib.hunting.servers import ServerSupply, spec_for
from proberlib.hunting.variety import plan as variety
from proberlib.hunting.variety import suspects
from proberlib.server import hunted, instruments
from proberlib.server.backends import keep_upstreams_in_use
from proberlib.server.boot import OwnServer
from proberlib.server.spec import ServerSpec
from proberlib.text import one_line
from proberlib.verdict import causes
from proberlib.verdict.causes import Excuses, Sighting
from proberlib.verdict.doubts import DoubtKind
from proberlib.verdict.findings import Incident, Key, Occurrence
from proberlib.verdict.known import known_leaks
from proberlib.verdict.observations import NotRun, Observation, Run

_BRIEF_OPS = 50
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
        explored: Explored,
        named: Collection[str],
        options: HuntOptions,
        earlier: Sequence[Sighting] = (),
    ) -> None:
        chosen = catalogue.choose(named)
        self.steps = mixes.plan(named, explored.workloads, explored.width)
        self._spec = with_edits_for(named, spec)
        self._supply = ServerSupply(self._spec)
        self._server: tuple[ServerKind, Sequence[Flag]] = (ServerKind.PLAIN, ())
        """Which one the supply has."""
        self._workloads = explored.workloads
        self._chosen = chosen
        self._options = replace(options, tried_call_sites=options.tried_call_sites or TriedCallSites())
        self._excuses = excuses_for(spec, options.accept)
        self._sightings = list(earlier)
        is_sought = any(OPERATIONS[name].runs_on is not RunsOn.SERVER for name in chosen if name != "request")
        self._locations = replace(explored.locations, is_sought=is_sought)
        self._changes: Mapping[str, int] = {}
        self._observations: list[Observation] = []
        self._unfinished: Observation | None = None
        """What the trial in hand has found by now."""
        self._is_done = False
        planned = {*chosen, *(step.operation for step in self.steps)}
        self._not_run = [NotRun(name) for name in OPERATIONS if not named and name not in planned]
        if "variety" in chosen:
            can_seal = not hunted.why_unfit_for_changes(hunted.for_changing_shapes(self._spec))
            steps, left_out = variety.steps_for(explored.workloads, options.shape, can_seal=can_seal)
            self.steps += steps
            self._not_run += left_out
        self._passes = [OPERATIONS[name].load_pass() for name in chosen if OPERATIONS[name].runs_on is RunsOn.STEPS]
        self._toured = list(self.steps)
        """What the passes go over."""
        if self._passes and not set(chosen) - {"request", "memcheck"} and "request" not in named:
            # With no other operation, a pass goes over all that a default hunt would.
            self._toured = Campaign(spec, explored, (), options).steps

    def run(self, started: Callable[[str], object] = str, finished: Callable[[str], object] = str) -> None:
        with ExitStack() as opened:
            kinds: list[type[Pass]] = [*self._passes, DetectorPass]
            passes = [opened.enter_context(closing(kind(self._spec, self._options))) for kind in kinds]
            for one in passes:
                one.begin(self._toured)
            self._run_trials(started, finished)
            for one in passes:
                for taken in one.run(self._toured, list(self._observations)):
                    self._record(taken)
        self._is_done = True

    def _run_trials(self, started: Callable[[str], object], finished: Callable[[str], object]) -> None:
        splitter = mixes.Splitter(self._options, self._take_alone, self._attempt)
        try:
            for step in self.steps:
                _log.debug("next: %s", step.label())
                started(str(step.label()))
                take = splitter.take
                if step.operation == "variety":
                    take = self._take_shapes
                for taken in take(step):
                    self._record(taken)
                finished(str(step.label()))
            if "explore" in self._chosen:
                for taken in self._explore():
                    self._record(taken)
            self._retire_last_server()
        finally:
            self._supply.close()

    def _take_shapes(self, step: Step) -> Iterator[Observation | NotRun]:
        spoiled = suspects.spoiled_places(self._observations)
        parts = variety.parts_of(step)
        for place in dict.fromkeys(part.name for part in parts):
            if place in spoiled:
                yield suspects.not_sent_to(place)
        step = step.on(*(part for part in parts if part.name not in spoiled))
        if not step.workloads:
            return
        if reason := self._move_to(step):
            yield variety.not_sent([part.shape.name for part in variety.parts_of(step)], reason)
            return
        yield from suspects.take(step, self._take_alone, may_hide_a_leak=bool(self._options.accept))

    def _explore(self) -> Iterator[Observation | NotRun]:
        counter, is_named = self._spec.line_counter, "explore" in self._options.named
        if not is_named and not (counter and any(count.is_users_own for count in counter.counts.values())):
            return
        # It loads a disassembler, which a hunt with no module does not need.
        from proberlib.hunting.explore.explorer import Explorer
        from proberlib.hunting.explore.needs import needed_flags

        spoiled = suspects.spoiled_places(self._observations)
        explorer = Explorer(self._spec, [one for one in self._workloads if one.name not in spoiled], self._options)
        self._retire_last_server()
        for step in explorer.steps():
            if isinstance(step, NotRun):
                yield step
            elif not self._move_to(step):
                self._toured.append(step)

                def take(part: Step) -> Observation | NotRun:
                    return self._take_moving(needed_flags(part, self._goes_wrong))

                yield from suspects.take(step, take, may_hide_a_leak=bool(self._options.accept))
                self._retire_last_server()
        if "faults" in self._chosen:
            # A failure at such a request can be repeated only after the search has found the request again.
            self._options = replace(self._options, command=f"{self._options.command} --op explore")
            yield from map(self._take_moving, explorer.for_faults)

    def _take_moving(self, step: Step) -> Observation | NotRun:
        if reason := self._move_to(step):
            return NotRun(step.operation, step.label().path, reason)
        return self._take_alone(step)

    def _goes_wrong(self, step: Step) -> frozenset[str]:
        """The gauges and incidents that a brief trial of it finds."""
        if self._move_to(step):
            return frozenset()
        options = replace(self._options, no_trace=True, ops=_BRIEF_OPS, settle=_BRIEF_OPS)
        taken = self._attempt(step, options)
        return frozenset(finding.gauge for finding in taken.findings) if isinstance(taken, Observation) else frozenset()

    def _move_to(self, step: Step) -> str | None:
        """Boot the kind of server that it needs, or return why not."""
        kind = step.server
        if (kind, step.flags) == self._server:
            return None
        spec = spec_for(kind, self._spec, step.flags)
        if kind is ServerKind.SEALED:
            if reason := hunted.why_unfit_for_changes(spec):
                return reason
            # Its code may fail for lack of a service that it can no longer reach.
            self._options = replace(self._options, ignore=[*self._options.ignore, SCRIPT_ERRORS])
        self._retire_last_server()
        self._supply, self._server = ServerSupply(spec), (ServerKind.PLAIN, ())
        try:
            self._supply.replace()
        except ProberError as error:
            # A conf that does not boot as it is, is the user's to hear about.
            self._supply = ServerSupply(self._spec)
            self._supply.replace()
            if kind is ServerKind.SEALED:
                return f"the conf does not boot once it is sealed off: {one_line(str(error))}"
        self._server = (kind, step.flags)
        return None

    def _retire_last_server(self) -> None:
        if self._observations:
            self._observations[-1] = self._retire_server(self._observations[-1])
        self._supply.close()

    def observed(self) -> Run:
        """Also after `run` was interrupted."""
        observations = [*self._observations, *filter(None, [self._unfinished])]
        return Run(
            observations, self._not_run, locations=self._locations, changes=self._changes, is_partial=not self._is_done
        )

    def _record(self, taken: Observation | NotRun) -> None:
        self._unfinished = None
        if isinstance(taken, Observation):
            self._observations.append(taken)
        elif taken not in self._not_run:
            self._not_run.append(taken)

    def _note_unfinished(self, observation: Observation) -> None:
        self._unfinished = observation

    def _take_alone(self, step: Step) -> Observation | NotRun:
        """A bug that another trial has shown is not given thousands of operations to show itself again."""
        # An excused one gets the full trial, or it could hide another.
        familiar = [cause for cause in causes.group(self._sightings, self._excuses) if not cause.is_excused]
        keys = {finding.key for cause in familiar for finding in cause.findings}
        taken = self._attempt(step, self._options, keys, self._note_unfinished)
        if isinstance(taken, Observation) and taken.is_provisional and not taken.suspects:
            signatures = {cause.signature for cause in familiar}
            is_all_familiar = all(sighting.signature in signatures for sighting in taken.sightings)
            if causes.unexplained(taken.findings, taken.sightings) or not is_all_familiar:
                taken = self._attempt(step, self._options, (), self._note_unfinished)
        if isinstance(taken, Observation):
            self._sightings += taken.sightings
        return taken

    def _attempt(
        self, step: Step, options: HuntOptions, familiar: Collection[Key] = (), so_far: Notify = id
    ) -> Observation | NotRun:
        server = self._supply.server
        if not self._changes and isinstance(server, OwnServer) and server.spec.is_real_conf:
            self._changes = server.conf.changes()
        taken = take_step(self._supply, step, options, familiar, so_far)
        if isinstance(taken, Observation) and _has_marked_the_server(taken):
            return self._retire_server(taken)
        return taken

    def _retire_server(self, last: Observation) -> Observation:
        self._supply.retire()
        return _with_last_words(last, self._supply.take_last_words())


def _has_marked_the_server(seen: Observation) -> bool:
    has_doubts = any(doubt.kind is not DoubtKind.UNEXERCISED for doubt in seen.doubts)
    return bool(seen.findings or has_doubts or (seen.sites and seen.sites.tried))


def _with_last_words(seen: Observation, last_words: Sequence[Occurrence]) -> Observation:
    """What a server logs as it quits is put down to the last trial that ran on it."""
    findings, sightings = list(seen.findings), list(seen.sightings)
    for occurrence in last_words:
        if any(finding.incident is occurrence.incident for finding in findings):
            continue
        late = seen.label.occurrence(occurrence, seen.ops)
        findings.append(late)
        # Sockets that were left open are those of the leaked connections, if there are any.
        for index, sighting in enumerate(sightings):
            leaks_connections = any(finding.gauge == "connections_used" for finding in sighting.findings)
            if leaks_connections and late.incident is Incident.OPEN_SOCKETS:
                sightings[index] = sighting._replace(findings=[*sighting.findings, late])
    return replace(seen, findings=findings, sightings=sightings)
