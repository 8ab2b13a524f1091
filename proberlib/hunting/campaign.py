"""A whole hunt: every operation on every workload, with a fresh server after each finding."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace

from proberlib.conf.tree import Conf
from proberlib.hunting import causes, mix, operations
from proberlib.hunting.coverage import Coverage
from proberlib.hunting.findings import Key, label
from proberlib.hunting.incidents import LogWatch
from proberlib.hunting.operations import OPERATIONS, Step
from proberlib.hunting.operations.base import DoesNotApply, Operation
from proberlib.hunting.options import HuntOptions, SiteClaims
from proberlib.hunting.results import NotRun, Report, Trial
from proberlib.hunting.statuses import excuse_harmless_refusals
from proberlib.hunting.trial import as_findings, run_trial
from proberlib.hunting.workload import Workload
from proberlib.probe import procfs
from proberlib.server.backends import keep_upstreams_in_use
from proberlib.server.boot import OwnServer, boot
from proberlib.server.spec import ServerSpec
from proberlib.server.target import Target
from proberlib.trace.stack import Untraceable
from proberlib.waiting import wait_until

_QUIT_SECONDS = 1.0


def keep_connections_open(conf: Conf) -> None:
    """nginx would close a connection after so many requests, and with it free what they had piled up."""
    conf.force("keepalive_requests", "1000000000", why="connections stay open for any number of requests")


class Campaign:
    """`named` are the operations that the user asked for, if any. `earlier` trials tell which causes are known."""

    def __init__(
        self,
        spec: ServerSpec,
        workloads: Sequence[Workload],
        named: Collection[str],
        options: HuntOptions,
        earlier: Sequence[Trial] = (),
        *,
        coverage: Coverage | None = None,
        width: int = mix.WIDEST,
    ) -> None:
        chosen = operations.choose(named)
        edits = [*spec.edits, keep_connections_open, *([keep_upstreams_in_use] if "upstream" in chosen else [])]
        self.spec = replace(spec, edits=edits)
        self._options = replace(options, claim_site=options.claim_site or SiteClaims())
        self._named = named
        self.steps = mix.plan(named, workloads, width)
        self._splitter = mix.Splitter(self._options, self._take_alone, self._attempt)
        self._coverage = coverage or Coverage()
        self._coverage.is_sought = any(OPERATIONS[name].scope != "server" for name in chosen if name != "request")
        self._changes: Mapping[str, int] = {}
        self._earlier = earlier
        self._trials: list[Trial] = []
        self._traced: list[Trial] = []
        planned = {*chosen, *(step.operation for step in self.steps)}
        self._not_run = [NotRun(name) for name in OPERATIONS if not named and name not in planned]
        self._server: OwnServer | None = None
        self._last_on_server: Trial | None = None

    def run(self, started: Callable[[str], object], finished: Callable[[str], object]) -> Report:
        try:
            for step in self.steps:
                started(label(step.operation, step.path, step.way))
                for each, taken in self._splitter.take(step):
                    self._record(each, taken)
                finished(label(step.operation, step.path, step.way))
            self._retire_server()
        finally:
            if self._server:
                self._server.close()
        excuse_harmless_refusals(self._trials)
        self._coverage.excuse_refusals(self._trials)
        return Report(
            self._trials,
            self._not_run,
            self._options.accept,
            coverage=self._coverage,
            changes=self._changes,
            named=self._named,
        )

    def _record(self, step: Step, taken: Trial | NotRun) -> None:
        if isinstance(taken, NotRun):
            self._not_run += [taken] * (taken not in self._not_run)
            return
        self._trials.append(taken)
        if step.path:
            self._coverage.count(step.workload, taken, self._options.expect_status)

    def _take_alone(self, step: Step) -> Trial | NotRun:
        """A fault that is known already is not given thousands of operations to show itself again."""
        sightings = (traced for trial in (*self._earlier, *self._traced) for traced in trial.traced)
        known = causes.group(sightings, self._options.accept)
        # An accepted one gets the full trial, or it could hide another.
        known = [cause for cause in known if not cause.accepted]
        taken = self._attempt(step, self._options, {Key(f.process, f.gauge) for c in known for f in c.findings})
        if (
            isinstance(taken, Trial)
            and taken.is_provisional
            and not causes.account_for(known, taken.findings, taken.traced)
        ):
            taken = self._attempt(step, self._options)
        if isinstance(taken, Trial) and taken.traced:
            self._traced.append(taken)
        return taken

    def _attempt(self, step: Step, options: HuntOptions, familiar: Collection[Key] = ()) -> Trial | NotRun:
        if not self._server:
            self._server = boot(self.spec)
            self._changes = self._server.conf.changes() if self.spec.is_real_conf else {}
        taken = take_step(self._server, step, options, familiar)
        if isinstance(taken, Trial):
            self._last_on_server = taken
            if taken.findings or (taken.doubt and not taken.unexercised) or (taken.sites and taken.sites.tried):
                self._retire_server()
        return taken

    def _retire_server(self) -> None:
        if self._server:
            if self._last_on_server:
                _quit_gracefully(self._server, self._last_on_server)
            self._server.close()
        self._server = self._last_on_server = None


def take_step(target: Target, step: Step, options: HuntOptions, familiar: Collection[Key] = ()) -> Trial | NotRun:
    try:
        return examine(step.load()(target, step, options), familiar)
    except DoesNotApply as reason:
        return NotRun(step.operation, step.path, str(reason))


def examine(operation: Operation, familiar: Collection[Key] = ()) -> Trial:
    """The gauges convict, and only then does the tracer explain."""
    with closing(operation):
        if trial := operation.own_trial():
            return trial
        trial = run_trial(operation, familiar)
        if trial.findings and not operation.options.no_trace:
            from proberlib.hunting.tracing import explain

            # The report's statuses are those of the undisturbed run.
            trial.statuses = trial.statuses.copy()
            trial.statuses_of_parts = [statuses.copy() for statuses in trial.statuses_of_parts]
            try:
                trial.traced = explain(operation, trial.findings)
            except Untraceable as reason:
                trial.untraced = str(reason)
    return trial


def _quit_gracefully(target: Target, trial: Trial) -> None:
    """Only on this way out does nginx report the sockets that were never closed."""
    if trial.sites or any(finding.gauge in ("hangs", "retiring_workers") for finding in trial.findings):
        return
    master = target.master()
    log = LogWatch(target.log_path(master))
    with suppress(ProcessLookupError):
        os.kill(master, signal.SIGQUIT)
    wait_until(lambda: not procfs.is_alive(master), _QUIT_SECONDS * target.scale)
    known = {finding.gauge for finding in trial.findings}
    late = as_findings(trial, [incident for incident in log.poll() if incident.gauge not in known])
    trial.findings += late
    # Sockets that were left open are those of the leaked connections, if there are any.
    left_open = tuple(finding for finding in late if finding.gauge == "open_sockets")
    for index, traced in enumerate(trial.traced):
        if any(finding.gauge == "connections_used" for finding in traced.findings):
            trial.traced[index] = traced._replace(findings=traced.findings + left_open)
