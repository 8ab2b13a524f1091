"""Where a campaign's trials take place: its present server, and all that has been observed by now."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace

from proberlib.conf.flags import Flag
from proberlib.errors import ProberError
from proberlib.hunting import built_in, marks
from proberlib.hunting.examine import Notify, take_step
from proberlib.hunting.measure.sampler import LAG_SECONDS
from proberlib.hunting.operations.catalogue import PLAIN_OPERATIONS
from proberlib.hunting.options import SCRIPT_ERRORS, HuntOptions
from proberlib.hunting.plan.step import ServerKind, Step
from proberlib.hunting.servers import ServerSupply, spec_for
from proberlib.oracles.pending import have_no_work_ahead
from proberlib.probe import procfs
from proberlib.probe.allocators import luajit
from proberlib.probe.memory import Memory, Unreadable
from proberlib.probe.snapshot import NoSnapshot
from proberlib.server import hunted
from proberlib.server.boot import OwnServer
from proberlib.server.spec import ServerSpec
from proberlib.text import one_line
from proberlib.verdict import causes
from proberlib.verdict.causes import Cause, Excuses, Sighting
from proberlib.verdict.findings import Incident, Key, Occurrence
from proberlib.verdict.observations import NotRun, Observation
from proberlib.waiting import wait_until

# A server that has lost so much is replaced, however harmless the loss is to the trials.
_MOST_LOST_BYTES = 8 << 20


class Ground:
    """A server that a finding has marked is replaced. `earlier` are the sightings of other campaigns."""

    def __init__(self, spec: ServerSpec, options: HuntOptions, excuses: Excuses, earlier: Sequence[Sighting]) -> None:
        self.spec = spec
        self.options = options
        self.observations: list[Observation] = []
        self.not_run: list[NotRun] = []
        self.changes: Mapping[str, int] = {}
        self.on_finding: Callable[[], None] | None = None
        """Called as soon as `observed_by_now` has a new finding, and again once that is traced."""
        self._unfinished: Observation | None = None
        """What the trial in hand has found by now."""
        self._supply = ServerSupply(spec)
        self._server: tuple[ServerKind, Sequence[Flag]] = (ServerKind.PLAIN, ())
        """Which one the supply has."""
        self._built_in_module = built_in.name_of_module_in(spec.nginx.path)
        self._excuses = excuses
        self._sightings = list(earlier)
        self._lost_bytes = 0
        """By the trials on the present server."""

    def failing_causes(self) -> list[Cause]:
        return [cause for cause in causes.group(self._sightings, self._excuses) if not cause.is_excused]

    def observed_by_now(self) -> list[Observation]:
        if self._unfinished:
            return [*self.observations, self._unfinished]
        return list(self.observations)

    def move_to(self, step: Step) -> str | None:
        """Boot the kind of server that it needs, or return why not."""
        kind = step.server
        if (kind, step.flags) == self._server:
            return None
        spec = spec_for(kind, self.spec, step.flags)
        if kind is ServerKind.SEALED:
            if reason := hunted.why_unfit_for_changes(spec):
                return reason
            # Its code may fail for lack of a service that it can no longer reach.
            self.options = replace(self.options, ignore=[*self.options.ignore, SCRIPT_ERRORS])
        self.retire_last_server()
        self._supply, self._server = ServerSupply(spec), (ServerKind.PLAIN, ())
        try:
            self._supply.replace()
        except ProberError as error:
            # A conf that does not boot as it is, is the user's to hear about.
            self._supply = ServerSupply(self.spec)
            self._supply.replace()
            if kind is ServerKind.SEALED:
                return f"the conf does not boot once it is sealed off: {one_line(str(error))}"
        self._server = (kind, step.flags)
        return None

    def retire_last_server(self) -> None:
        if self.observations:
            self.observations[-1] = self._retire_server(self.observations[-1])
        self._supply.close()

    def record(self, taken: Observation | NotRun) -> None:
        self._unfinished = None
        if isinstance(taken, Observation):
            if self._built_in_module:
                taken = built_in.with_its_owner(taken, self._built_in_module)
            self.observations.append(taken)
            if taken.findings and self.on_finding:
                self.on_finding()
        elif taken not in self.not_run:
            self.not_run.append(taken)

    def adopt(self, observations: Sequence[Observation], not_run: Sequence[NotRun], changes: Mapping[str, int]) -> None:
        """What the ground of another process has recorded."""
        self.observations += observations
        self._sightings += [sighting for seen in observations for sighting in seen.sightings]
        for left_out in not_run:
            self.record(left_out)
        self.changes = self.changes or changes

    def _note_unfinished(self, observation: Observation) -> None:
        self._unfinished = observation
        if self.on_finding:
            self.on_finding()

    def take_where_it_belongs(self, step: Step) -> Observation | NotRun:
        if reason := self.move_to(step):
            return NotRun(step.operation, step.label().path, reason)
        return self.take_alone(step)

    def take_alone(self, step: Step) -> Observation | NotRun:
        """A bug that another trial has shown is not given thousands of operations to show itself again."""
        # An excused one gets the full trial, or it could hide another.
        familiar = self.failing_causes()
        keys = {finding.key for cause in familiar for finding in cause.findings}
        taken = self.attempt(step, self.options, keys, self._note_unfinished)
        if isinstance(taken, Observation) and taken.is_provisional and not taken.suspects:
            signatures = {cause.signature for cause in familiar}
            is_all_familiar = all(sighting.signature in signatures for sighting in taken.sightings)
            if causes.unexplained(taken.findings, taken.sightings) or not is_all_familiar:
                taken = self.attempt(step, self.options, (), self._note_unfinished)
        if isinstance(taken, Observation):
            self._sightings += taken.sightings
        return taken

    def attempt(
        self, step: Step, options: HuntOptions, familiar: Collection[Key] = (), so_far: Notify = id
    ) -> Observation | NotRun:
        server = self._supply.server
        if not self.changes and isinstance(server, OwnServer) and server.spec.is_real_conf:
            self.changes = server.conf.changes()
        options = replace(options, are_plain_requests_clean=self._are_plain_requests_clean())
        taken = take_step(self._supply, step, options, familiar, so_far)
        if isinstance(taken, Observation) and self._needs_a_fresh_server(taken):
            return self._retire_server(taken)
        return taken

    def _needs_a_fresh_server(self, seen: Observation) -> bool:
        """A server may take long to boot, and a leak in each request would cost a boot for each trial."""
        if not marks.has_marked_the_server(seen):
            return False
        lost = marks.bytes_lost_as_usual(seen, self._sightings)
        if lost is None:
            return True
        self._lost_bytes += lost
        if self._lost_bytes > _MOST_LOST_BYTES:
            return True
        server = self._supply.server

        def is_at_rest() -> bool:
            return have_no_work_ahead(server.snapshot(["timers", "threads"]).workers)

        with suppress(NoSnapshot, procfs.Gone, PermissionError, Unreadable):
            with closing(Memory(server.master())) as memory:
                # The search for the line has turned off Lua's compiler, and some bugs show only in compiled code.
                if luajit.is_loaded(memory):
                    return True
            # A timer or a thread could go on leaking, and the next trial would get the blame.
            return not wait_until(is_at_rest, LAG_SECONDS * server.scale)
        return True

    def close(self) -> None:
        self._supply.close()

    def _are_plain_requests_clean(self) -> bool:
        plain = [seen for seen in self.observations if seen.label.operation in PLAIN_OPERATIONS]
        return any(seen.quiet.claims for seen in plain) and not any(seen.findings for seen in plain)

    def _retire_server(self, last: Observation) -> Observation:
        self._supply.retire()
        self._lost_bytes = 0
        return _with_last_words(last, self._supply.take_last_words())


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
