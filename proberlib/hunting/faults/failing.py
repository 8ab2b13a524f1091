"""The operation under `faults`: a request or a reload in which one call fails, and the checks that follow it."""

from __future__ import annotations

import os
import signal
import time
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from typing import ClassVar

from proberlib.hunting.faults.damage import Damaged, Inspector
from proberlib.hunting.measure.progress import Hung
from proberlib.hunting.measure.worker_timers import WorkerTimers
from proberlib.hunting.operations.base import DoesNotApply, Operation
from proberlib.hunting.operations.replay import NoService, traffic_for
from proberlib.hunting.operations.request import RequestOperation
from proberlib.hunting.options import HuntOptions
from proberlib.hunting.plan.step import Step
from proberlib.hunting.plan.workload import BlockWorkload
from proberlib.hunting.schedule import SETTLE_OPS, Schedule
from proberlib.probe import procfs
from proberlib.probe.gauges import WATCHED
from proberlib.probe.memory import Unreadable
from proberlib.server.reload import RELOAD_SECONDS
from proberlib.server.target import Target
from proberlib.trace.faults import CallSite, Saboteur
from proberlib.trace.tracee import Watcher
from proberlib.traffic.request import NO_STATUS
from proberlib.verdict.doubts import Doubt
from proberlib.verdict.findings import Key
from proberlib.verdict.observations import Settled
from proberlib.waiting import wait_until

_POLL_SECONDS = 0.001
_RETIRE_SECONDS = 0.5
# A client that has heard nothing for this much longer than usual may be waiting for a timer.
_SILENCE_SECONDS = 0.05
# One timer's handler may set the next, as when each upstream server is tried in turn.
_TIMER_ROUNDS = 4
# The failures that a cache gets to fill, at the default --settle.
_HORIZON, _SHORT_HORIZON = 32, 8


class Failing(Operation):
    """Each operation fails the call that it is aimed at, and then sends the workload unharmed.

    It works only under the tracer, and raises Damaged. The subclasses say how the call is brought about.
    """

    unit = "failure"
    server_ways = ("reload",)
    provokes_errors = True
    provokes_incidents = True

    in_master: ClassVar[bool]
    """Whether the calls are the master's. New workers then do not undo what a failure did."""
    rounds: ClassVar[int]
    """So many operations come to every call site that more of them would."""
    traced_ops: ClassVar[int]
    """The operations in which a leak must show under the tracer, where the gauges cannot tell it from another."""

    def __init__(self, target: Target, step: Step, options: HuntOptions) -> None:
        super().__init__(target, step, options)
        self.move_to(target)
        self.patience = target.timeout
        """A process that is busy for longer than this of its own time hangs."""
        self.usually_unanswered: int | None = 0
        """How many of the workload's requests get no answer even when nothing fails. None if it is not to be sent."""
        self.failures = 0
        self.aim_at(None)

    def move_to(self, target: Target) -> None:
        self.target, self.traffic = target, traffic_for(target, self.step, self.options)
        self.traffic.statuses = self.statuses
        self.traffic.provokes_errors = True

    def find_workers(self) -> None:
        self.traffic.workers = [worker.pid for worker in self.target.snapshot(["pid"]).workers]

    def aim_at(self, site: CallSite | None) -> None:
        self._saboteur = Saboteur(site, in_master=self.in_master) if site else None
        self._hasty: RequestOperation | None = None
        """For a call after which the client was left waiting: the same traffic, from a client who soon gives up."""

    @property
    def left_client_waiting(self) -> bool:
        return self._hasty is not None

    @contextmanager
    def unaimed(self) -> Iterator[None]:
        """Meanwhile no call fails."""
        saboteur, self._saboteur = self._saboteur, None
        try:
            yield
        finally:
            self._saboteur = saboteur

    def watchers(self) -> Sequence[Watcher]:
        self._inspector = Inspector(self.target)
        return [*filter(None, [self._saboteur]), *self._inspector.watchers]

    def may_be_excused(self, schedule: Schedule) -> bool:
        """The sweep has its own way to tell a new leak from one that it has seen."""
        return False

    def review(self, lately: Counter[int], settled: Sequence[Settled]) -> list[Doubt]:
        """A request may well be refused after a failure. The sweep reviews those from before it."""
        return []

    def perform(self, count: int) -> int:
        if self._saboteur:
            self._provoke(self._saboteur)
        else:
            self._rehearse()
        self.send_unharmed()
        return 1

    @contextmanager
    def _armed(self, saboteur: Saboteur) -> Iterator[None]:
        """Meanwhile the call fails once, if nginx comes to it."""
        saboteur.is_armed = True
        try:
            yield
        finally:
            if not saboteur.is_armed:
                self.failures += 1
            saboteur.is_armed = False

    @abstractmethod
    def _provoke(self, saboteur: Saboteur) -> None:
        """Make nginx come to the call, and check that it got over the failure."""

    def _rehearse(self) -> None:
        """What an operation does besides sending the workload, when no call is to fail."""

    def check(self) -> None:
        self._inspector.check(self.traffic.workers, self.patience)

    def send_unharmed(self) -> None:
        if self.usually_unanswered is None:
            return
        before, began = self.statuses[NO_STATUS], time.monotonic()
        try:
            is_answered = _send(self.traffic)
        except Hung as error:
            raise self._inspector.hang(error.pids, self.traffic.workers) from None
        self.check()
        if not is_answered or self.statuses[NO_STATUS] - before > self.usually_unanswered:
            raise Damaged.by_silence("the next request got no answer")
        self.latency = min(self.latency or self.patience, time.monotonic() - began)

    def _schedule(self, horizon: int, heap_bytes_noise: int) -> Schedule:
        horizon = max(4, horizon * self.options.settle // SETTLE_OPS)
        # With no call failing, nothing is expected to grow, so a quiet stretch must be longer to mean as much.
        quiet = 2 if self._saboteur else horizon // 2
        return Schedule(1, (1, 2, 4, 8), quiet, horizon, heap_bytes_noise, replaces_workers=self.in_master)


def _send(traffic: RequestOperation) -> bool:
    """Once in each protocol of the listener. False if the server fell silent. Raises Hung."""
    try:
        for _ in traffic.endpoint.protocols:
            traffic.perform(1)
    except Hung:
        raise
    except (TimeoutError, NoService):
        return False
    return True


class FailingRequest(Failing):
    in_master = False
    rounds = 3
    traced_ops = 8

    def schedule(self, workers: int) -> Schedule:
        return self._schedule(_SHORT_HORIZON if self.left_client_waiting else _HORIZON * workers, 256)

    def check(self) -> None:
        super().check()
        if not all(map(procfs.is_alive, self.traffic.workers)):
            raise Damaged.by_unseen_exit()

    def _provoke(self, saboteur: Saboteur) -> None:
        timers = self._pending_timers()
        with self._armed(saboteur):
            self._send_for_a_failure(saboteur)
        self.check()
        for _ in range(_TIMER_ROUNDS):
            if self._pending_timers() <= timers:
                break
            self._run_timers()

    def _send_for_a_failure(self, saboteur: Saboteur) -> None:
        """A timeout is a proper way to end a request, so it is brought forward."""
        silence, rounds = 2 * self.latency + _SILENCE_SECONDS * self.target.scale, 0
        with ThreadPoolExecutor(1) as client:
            sent = client.submit(_send, self._hasty or self.traffic)
            while not wait([sent], silence).done:
                if not saboteur.is_armed and rounds < _TIMER_ROUNDS and self._inspector.is_calm(self.traffic.workers):
                    rounds += 1
                    self._run_timers()
        try:
            is_answered = sent.result()
        except Hung as error:
            raise self._inspector.hang(error.pids, self.traffic.workers) from None
        if not is_answered and not self._hasty:
            self.check()
            self._hasty = self._traffic_that_gives_up_after(silence)

    def _traffic_that_gives_up_after(self, seconds: float) -> RequestOperation:
        workload = self.step.workload
        if isinstance(workload, BlockWorkload):
            workload = replace(workload, exchanges=tuple(one._replace(timeout=0) for one in workload.exchanges))
        traffic = traffic_for(self.target, self.step.on(workload), self.options)
        traffic.timeout = seconds
        traffic.provokes_errors = True
        return traffic

    def _pending_timers(self) -> int:
        count = self.target.snapshot(["timers"])["timers"]
        return count if isinstance(count, int) else 0

    def _run_timers(self) -> None:
        # What a handler did to the worker is for `check` to say.
        with (
            suppress(DoesNotApply, procfs.Gone, OSError, Unreadable),
            closing(WorkerTimers(self.traffic.workers, self.target.timeout)) as timers,
        ):
            timers.run_all()
        self.check()


class FailingReload(Failing):
    in_master = True
    rounds = 1
    traced_ops = 4

    def __init__(self, target: Target, step: Step, options: HuntOptions) -> None:
        super().__init__(target, step, options)
        self.patience += RELOAD_SECONDS * target.scale

    def schedule(self, workers: int) -> Schedule:
        return self._schedule(_SHORT_HORIZON, 4096)

    def watches(self, key: Key) -> bool:
        """A reload that succeeds in spite of the failure brings new workers."""
        return key.process == "master" or WATCHED[key.gauge].scope == "server"

    def _provoke(self, saboteur: Saboteur) -> None:
        with self._armed(saboteur):
            self._rehearse()

    def _rehearse(self) -> None:
        """A reload, which may be rejected or not. It ends once the master rests, and any old workers have left."""
        old = self.traffic.workers
        self.target.before_reload()
        os.kill(self.target.master(), signal.SIGHUP)
        self.check()
        self.find_workers()
        if self.traffic.workers != old:
            # An old worker that never exits is reported by the `reload` operation, so ignore it here.
            wait_until(lambda: not any(map(procfs.is_alive, old)), _RETIRE_SECONDS * self.target.scale, _POLL_SECONDS)
            self.find_workers()
            self.check()
