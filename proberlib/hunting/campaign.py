"""A whole hunt: every operation on every workload, with a fresh server after each finding."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Collection, Sequence
from contextlib import closing, suppress
from dataclasses import replace

from proberlib.conf.tree import Conf
from proberlib.hunting import operations
from proberlib.hunting.incidents import LogWatch
from proberlib.hunting.operations import OPERATIONS, Step
from proberlib.hunting.operations.base import DoesNotApply
from proberlib.hunting.options import HuntOptions
from proberlib.hunting.results import NotRun, Report, Trial, label
from proberlib.hunting.statuses import excuse_harmless_refusals
from proberlib.hunting.trial import as_findings, run_trial
from proberlib.hunting.workload import Workload
from proberlib.probe import procfs
from proberlib.server.boot import OwnServer, boot
from proberlib.server.spec import ServerSpec
from proberlib.server.target import Target
from proberlib.waiting import wait_until

_QUIT_SECONDS = 1.0


def keep_connections_open(conf: Conf) -> None:
    """nginx would close a connection after so many requests, and with it free what they had piled up."""
    conf.force("keepalive_requests", "1000000000", why="connections stay open for any number of requests")


class Campaign:
    """`named` are the operations that the user asked for, if any."""

    def __init__(
        self, spec: ServerSpec, workloads: Sequence[Workload], named: Collection[str], options: HuntOptions
    ) -> None:
        self._spec = replace(spec, edits=[*spec.edits, keep_connections_open])
        self._options = options
        chosen = operations.choose(named)
        self.steps = operations.plan(chosen, workloads)
        self._report = Report([], [NotRun(name) for name in OPERATIONS if not named and name not in chosen])
        self._server: OwnServer | None = None

    def run(self, started: Callable[[str], object], finished: Callable[[str], object]) -> Report:
        try:
            for step in self.steps:
                started(label(step.operation, step.path, step.way))
                self._take(step)
                finished(label(step.operation, step.path, step.way))
            self._retire_server()
        finally:
            if self._server:
                self._server.close()
        excuse_harmless_refusals(self._report.trials)
        return self._report

    def _take(self, step: Step) -> None:
        self._server = self._server or boot(self._spec)
        match take_step(self._server, step, self._options):
            case NotRun() as skipped:
                self._report.not_run.append(skipped)
            case Trial() as trial:
                self._report.trials.append(trial)
                if trial.findings or (trial.doubt and not trial.unexercised):
                    self._retire_server()

    def _retire_server(self) -> None:
        if self._server and self._report.trials:
            _quit_gracefully(self._server, self._report.trials[-1])
            self._server.close()
            self._server = None


def take_step(target: Target, step: Step, options: HuntOptions) -> Trial | NotRun:
    try:
        with closing(OPERATIONS[step.operation].load()(target, step, options)) as operation:
            return run_trial(operation)
    except DoesNotApply as reason:
        return NotRun(step.operation, step.path, str(reason))


def _quit_gracefully(target: Target, trial: Trial) -> None:
    """Only on this way out does nginx report the sockets that were never closed."""
    if any(finding.gauge in ("hangs", "retiring_workers") for finding in trial.findings):
        return
    master = target.master()
    log = LogWatch(target.log_path(master))
    with suppress(ProcessLookupError):
        os.kill(master, signal.SIGQUIT)
    wait_until(lambda: not procfs.is_alive(master), _QUIT_SECONDS * target.scale)
    known = {finding.gauge for finding in trial.findings}
    trial.findings += as_findings(trial, [incident for incident in log.poll() if incident.gauge not in known])
