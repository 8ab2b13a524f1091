"""Performs one operation after another on a server, and tells when that server is no longer of use."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress

from proberlib.errors import CheckFailed, ProberError
from proberlib.hunting import once
from proberlib.hunting.measure import progress
from proberlib.hunting.measure.worker_timers import WorkerTimers
from proberlib.hunting.operations.base import DoesNotApply, Misbehaved, Operation
from proberlib.hunting.options import HuntOptions
from proberlib.hunting.plan.step import ServerKind, Step
from proberlib.hunting.servers import spec_for
from proberlib.probe import procfs
from proberlib.probe.memory import Memory, Unreadable
from proberlib.probe.readers.timers import timer_nodes
from proberlib.server import hunted
from proberlib.server.boot import OwnServer, boot
from proberlib.server.spec import ServerSpec
from proberlib.text import one_line
from proberlib.verdict.findings import Incident


class Courier:
    """It shares the interpreter with the trials, so it looks the workers up once, and not after each request."""

    def __init__(self, server: OwnServer) -> None:
        self._server = server
        self._opened = ExitStack()
        self._workers: dict[int, Memory] = {}

    def perform(self, operation: Operation, *, runs_timers: bool = True) -> str | None:
        """Return what went wrong, if that leaves the server useless. Whether it is a bug is for the trials to say."""
        trouble = None
        try:
            self._find_workers()
            trouble = self._perform(operation)
            if stuck := progress.hung(lambda: progress.at_work(self._workers), self._server.timeout):
                raise progress.Hung(stuck)
            if runs_timers:
                self._run_timers()
        except progress.Hung:
            trouble = Incident.HANG.words
        except (OSError, CheckFailed, ProberError, Unreadable, procfs.Gone) as error:
            trouble = f"{operation.label.operation} failed: {one_line(str(error))}"
        if not all(map(procfs.is_alive, [self._server.master(), *self._workers])):
            return Incident.CRASH.words
        return trouble

    def _find_workers(self) -> None:
        if not self._workers:
            for worker in self._server.snapshot(["pid"]).workers:
                self._workers[worker.pid] = self._opened.enter_context(closing(Memory(worker.pid)))

    def _perform(self, operation: Operation) -> str | None:
        replaces_workers = "reload" in operation.step.operation
        if replaces_workers:
            self.close()
        try:
            operation.perform(1)
        except (DoesNotApply, ConnectionError):
            pass
        except Misbehaved as error:
            if error.occurrence.incident is Incident.STUCK_REQUEST:
                return error.occurrence.incident.words
        if replaces_workers:
            self._find_workers()
        return None

    def _run_timers(self) -> None:
        """What a request has left behind in a timer may not be due for a minute."""
        with suppress(Unreadable):
            if not any(map(timer_nodes, self._workers.values())):
                return
        with suppress(DoesNotApply), closing(WorkerTimers(list(self._workers), self._server.timeout)) as timers:
            timers.run_all()

    def close(self) -> None:
        self._workers = {}
        self._opened.close()


def send_unchecked(spec: ServerSpec, steps: Sequence[Step], options: HuntOptions) -> None:
    """To the user's own nginx, until something goes wrong. Raises ProberError if that cannot boot."""
    for kind in dict.fromkeys(step.server for step in steps):
        if kind is ServerKind.SEALED and hunted.why_unfit_for_changes(spec_for(kind, spec)):
            continue
        own = [step for step in steps if step.server is kind]
        try:
            with (
                boot(spec_for(kind, spec)) as server,
                closing(Courier(server)) as courier,
                closing(once.operations(server, own, options)) as operations,
            ):
                if any(map(courier.perform, operations)):
                    return
        except ProberError:
            if kind is ServerKind.PLAIN:
                raise
