"""Sends everything once under the detectors, which report the calls that a module must not make."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress

from proberlib.building.built import origin_of
from proberlib.conf.flags import Flag
from proberlib.errors import ProberError
from proberlib.hunting.detectors import imports
from proberlib.hunting.operations.catalogue import PLAIN_OPERATIONS
from proberlib.hunting.options import TRACING_IS_OFF
from proberlib.hunting.passes import Pass
from proberlib.hunting.plan.step import ServerKind, Step
from proberlib.hunting.servers import spec_for
from proberlib.server import hunted
from proberlib.server.boot import OwnServer, boot
from proberlib.text import one_line
from proberlib.verdict.doubts import DoubtKind
from proberlib.verdict.findings import Incident, Kind
from proberlib.verdict.observations import NotRun, Observation

_RELOADS = ("reload", "busy-reload")
_MAKE_CLIENTS_WAIT = (Kind.HANG, Kind.STUCK)


class DetectorPass(Pass):
    """It adds a trial to the report only for a detector that has found something."""

    def run(self, steps: Sequence[Step], earlier: Sequence[Observation]) -> Iterator[Observation | NotRun]:
        # Only a server can tell which modules a conf loads.
        is_known = self.spec.conf_file is None and "load_module" not in (self.spec.conf_text or "")
        incidents = self._sought([str(module) for module in self.spec.modules] if is_known else None)
        by_server = _by_server(_worth_sending(steps, earlier))
        if not (incidents and by_server):
            return
        if self.options.no_trace:
            yield from (NotRun(one.kind.value, None, TRACING_IS_OFF) for one in incidents)
            return

        # A hunt with no call to watch for never loads the tracer.
        from proberlib.hunting.detectors.patrol import Patrol

        patrol = Patrol(self.options, _cut_short(earlier), has_built_in_modules=self._has_built_in_modules)
        try:
            for (kind, flags), own in by_server.items():
                if server := self._boot(kind, flags):
                    with closing(server):
                        if not (incidents := self._sought(_modules_in(server))):
                            break
                        patrol.send(server, own, incidents)
        except ProberError as error:
            yield from (NotRun(one.kind.value, None, one_line(str(error))) for one in incidents)
        yield from patrol.results()

    def _boot(self, kind: ServerKind, flags: tuple[Flag, ...]) -> OwnServer | None:
        """None if there is no sealed server, of which the trials have told. Raises ProberError."""
        spec = spec_for(kind, self.spec, flags)
        if kind is not ServerKind.SEALED:
            return boot(spec)
        with suppress(ProberError):
            if not hunted.why_unfit_for_changes(spec):
                return boot(spec)
        return None

    @property
    def _has_built_in_modules(self) -> bool:
        nginx = self.spec.nginx
        return "add-module" in nginx.configured or self.spec.probe_module == nginx.path or bool(origin_of(nginx.path))

    def _sought(self, modules: Sequence[str] | None) -> list[Incident]:
        """What these files could do wrong. None stands for any."""
        could = {Incident.MISSING_LOCK: imports.may_skip_a_lock, Incident.BLOCKING_CALL: imports.may_block}
        wanted = [incident for incident in could if incident not in self.options.ignore]
        if modules is None or self._has_built_in_modules:
            return wanted
        return [incident for incident in wanted if any(map(could[incident], modules))]


def _modules_in(server: OwnServer) -> list[str]:
    return [str(server.folder / directive.first) for directive in server.conf.children("load_module")]


def _worth_sending(steps: Sequence[Step], earlier: Sequence[Observation]) -> Iterator[Step]:
    """A reload runs nothing in the event loop. Where the plain request never ends, any other would be as slow."""
    plain = [seen for seen in earlier if seen.label.operation in PLAIN_OPERATIONS]
    stalled = {one.path for seen in plain for one in seen.findings if one.kind in _MAKE_CLIENTS_WAIT}
    for step in steps:
        workloads = [workload for workload in step.workloads if workload.name not in stalled]
        if workloads and step.operation not in _RELOADS and not step.is_of_server:
            yield step.on(*workloads)


def _cut_short(earlier: Sequence[Observation]) -> set[str]:
    """The labels of the trials whose clients waited in vain."""
    labels = set()
    for seen in earlier:
        has_failed = not seen.findings and any(doubt.kind is DoubtKind.CUT_SHORT for doubt in seen.doubts)
        if has_failed or any(finding.kind in _MAKE_CLIENTS_WAIT for finding in seen.findings):
            labels.add(str(seen.label))
    return labels


def _by_server(steps: Iterator[Step]) -> dict[tuple[ServerKind, tuple[Flag, ...]], list[Step]]:
    """A varied server does all that a plain one does, which saves a boot."""
    found = defaultdict(list)
    for step in steps:
        found[step.server, step.flags].append(step)
    if (ServerKind.VARIED, ()) in found:
        found[ServerKind.VARIED, ()][:0] = found.pop((ServerKind.PLAIN, ()), [])
    return found
