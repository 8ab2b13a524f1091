"""A whole hunt: every operation on every path, with a fresh server after each finding."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from proberlib.errors import UsageError
from proberlib.hunting.findings import Report, Trial
from proberlib.hunting.incidents import LogWatch
from proberlib.hunting.operations import DEFAULT_OPERATIONS, Operation, Request, built_in
from proberlib.hunting.pace import Effort
from proberlib.hunting.sampler import check_gauges
from proberlib.hunting.statuses import judge_statuses
from proberlib.hunting.trial import as_findings, run_trial
from proberlib.probe import procfs
from proberlib.probe.snapshot import Detail
from proberlib.server.launch import Launched, Recipe
from proberlib.server.target import Target
from proberlib.traffic.request import build_request
from proberlib.traffic.request_file import RawRequest
from proberlib.waiting import wait_until

# nginx would close the connection after 1000 requests, and with it free what they had piled up.
_HTTP_DEFAULTS = {"keepalive_requests": "1000000000"}
_QUIT_SECONDS = 1.0

Step = tuple[str, Callable[[Target], Operation]]


@dataclass(frozen=True)
class Campaign:
    recipe: Recipe
    operations: Sequence[str]
    paths: Sequence[str]
    requests: Sequence[RawRequest]
    effort: Effort
    ignore: Collection[str]
    expect_status: Collection[int]
    show_contents: bool

    def __post_init__(self) -> None:
        check_gauges(self.ignore)
        if unknown := [name for name in self.operations if name not in DEFAULT_OPERATIONS]:
            raise UsageError(f"no operation {unknown[0]!r}; there are {', '.join(DEFAULT_OPERATIONS)}")
        for path in self.paths:
            if not path.startswith("/"):
                raise UsageError(f"a path starts with a slash, unlike {path!r}")
            build_request(path)

    def steps(self) -> list[Step]:
        """Reloads come last: they end the workers, and with them whatever the requests had left."""
        paths = dict.fromkeys(self.paths or [request.target for request in self.requests] or ["/"])
        names = [name for name in dict.fromkeys(self.operations) if name != "reload"]
        steps: list[Step] = [(f"{n} {p}", partial(built_in, name=n, path=p)) for p in paths for n in names]
        steps += [
            (f"request {r.name}", partial(Request, name="request", path=r.name, request=r.data)) for r in self.requests
        ]
        return steps + [("reload", partial(built_in, name="reload", path="/"))] * ("reload" in self.operations)

    def run(self, started: Callable[[str], object], finished: Callable[[str], object]) -> Report:
        trials: list[Trial] = []
        server: Launched | None = None
        steps = self.steps()
        try:
            for number, (label, make_operation) in enumerate(steps, 1):
                started(label)
                server = server or replace(self.recipe, http_defaults=_HTTP_DEFAULTS).launch()
                detail: Detail = "contents" if self.show_contents else "inventory"
                trials.append(run_trial(make_operation(server.target), self.effort, self.ignore, detail))
                if trials[-1].verdict != "clean" or number == len(steps):
                    _quit_gracefully(server.target, trials[-1])
                    server.close()
                    server = None
                finished(label)
        finally:
            if server:
                server.close()

        # A path that was only taken from a request file need not answer a plain GET.
        meant = [trial for trial in trials if trial.operation == "request" or self.paths or not self.requests]
        for path in {trial.path for trial in meant}:
            judge_statuses([trial for trial in meant if trial.path == path], self.expect_status)
        return Report(trials)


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
