"""`faults`: a workload or a reload in which one call fails, and the checks that the server got over it."""

from __future__ import annotations

import os
import signal
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager, suppress
from copy import copy
from dataclasses import replace
from typing import NamedTuple

from proberlib.errors import CheckFailed
from proberlib.hunting.findings import Key
from proberlib.hunting.operations import Step
from proberlib.hunting.operations.base import DoesNotApply, Operation
from proberlib.hunting.operations.replay import NoService
from proberlib.hunting.operations.request import RequestOperation
from proberlib.hunting.operations.timers import WorkerTimers
from proberlib.hunting.options import HuntOptions
from proberlib.hunting.results import Trial
from proberlib.hunting.schedule import SETTLE_OPS, Schedule
from proberlib.probe import procfs
from proberlib.probe.gauges import WATCHED
from proberlib.probe.memory import Unreadable
from proberlib.server.reload import RELOAD_SECONDS
from proberlib.server.target import Target
from proberlib.trace.faults import FaultSite, Locks, Saboteur
from proberlib.trace.frames import describe
from proberlib.trace.halts import Halts
from proberlib.trace.stack import Halt, Leak, Stack
from proberlib.trace.tracee import Watcher
from proberlib.traffic.request import NO_STATUS
from proberlib.waiting import wait_until

_POLL_SECONDS = 0.001
_RETIRE_SECONDS = 0.5
# A client that has heard nothing for this much longer than usual may be waiting for a timer.
_SILENCE_SECONDS = 0.05
# One timer's handler may set the next, as when each upstream server is tried in turn.
_TIMER_ROUNDS = 4
# The tracer stops a master at each allocation, and OpenSSL makes many thousands for one certificate. A master that is
# switched out this often in a second is still loading its conf, and gets more time. A spinning one is not.
_TRACED_PACE, _SLOW_LOAD_ROUNDS = 500, 10
# The failures that a cache gets to fill, at the default --settle.
_HORIZON, _SHORT_HORIZON = 32, 8


class Damage(NamedTuple):
    """What a failure did, other than make a gauge grow."""

    incident: str
    evidence: str
    what: Halt | Leak
    process: str = "worker"


class Damaged(CheckFailed):
    def __init__(self, damage: Damage) -> None:
        super().__init__(damage.evidence)
        self.damage = damage


class Faults(Operation):
    """Each operation fails the call at `site`, then sends the workload unharmed. It needs its `watchers`."""

    unit = "failure"
    server_ways = ("reload",)

    def __init__(self, target: Target, step: Step, options: HuntOptions) -> None:
        super().__init__(target, step, options)
        self.is_of_reload = step.way == "reload"
        self.traffic = self._traffic(target, step)
        self.statuses = self.traffic.statuses
        self.patience = target.timeout + RELOAD_SECONDS * target.scale * self.is_of_reload
        """A process that is busy for longer hangs."""
        self.usually_unanswered: int | None = 0
        """How many of the workload's requests get no answer even when nothing fails. None if it is not to be sent."""
        self.failures = 0
        self._halts, self._locks = Halts(), Locks()
        self.aim_at(None)

    def move_to(self, target: Target) -> None:
        self.target, self.traffic = target, self._traffic(target, self.step)
        self.traffic.statuses = self.statuses

    def _traffic(self, target: Target, step: Step) -> RequestOperation:
        kind = Step("request", step.workload).load()
        assert issubclass(kind, RequestOperation)
        return kind(target, step, self.options)

    def own_trial(self) -> Trial:
        from proberlib.hunting.fault_sweep import FaultSweep

        return FaultSweep(self).run()

    def aim_at(self, site: FaultSite | None) -> None:
        self._saboteur = Saboteur(site, in_master=self.is_of_reload) if site else None
        self._hasty: RequestOperation | None = None
        """For a site at which the client was left waiting: the same traffic from one who soon gives up."""

    @contextmanager
    def unaimed(self) -> Iterator[None]:
        """Meanwhile no call fails."""
        saboteur, self._saboteur = self._saboteur, None
        try:
            yield
        finally:
            self._saboteur = saboteur

    def watchers(self) -> Sequence[Watcher]:
        self._halts, self._locks = Halts(), Locks()
        return [*filter(None, [self._saboteur]), self._locks, self._halts]

    @property
    def left_client_waiting(self) -> bool:
        return self._hasty is not None

    def schedule(self, workers: int) -> Schedule:
        is_slow = self.is_of_reload or self.left_client_waiting
        horizon = (_SHORT_HORIZON if is_slow else _HORIZON * workers) * self.options.settle // SETTLE_OPS
        return Schedule(
            1, (1, 2, 4, 8), 2, max(4, horizon), 4096 if self.is_of_reload else 256, replaces_workers=self.is_of_reload
        )

    def watches(self, key: Key) -> bool:
        """A reload that succeeds in spite of the failure brings new workers."""
        return not self.is_of_reload or key.process == "master" or WATCHED[key.gauge].scope == "server"

    def perform(self, count: int) -> int:
        """Raises Damaged."""
        if saboteur := self._saboteur:
            timers, saboteur.is_armed = self._timers(), True
            try:
                self.reload() if self.is_of_reload else self._send_for_a_failure(saboteur)
            finally:
                self.failures += not saboteur.is_armed
                saboteur.is_armed = False
            self.check()
            for _ in range(_TIMER_ROUNDS):
                if self._timers() <= timers:
                    break
                self._run_timers()
        elif self.is_of_reload:
            self.reload()
        self.send_unharmed()
        return 1

    def reload(self) -> None:
        """It may be rejected or not. Returns once the master rests, and any old workers have left."""
        master, old = self.target.master(), self.traffic.workers
        self.target.before_reload()
        os.kill(master, signal.SIGHUP)
        self.check()
        self.find_workers()
        if self.traffic.workers != old:
            # One that stays is a matter for the operation `reload`.
            wait_until(lambda: not any(map(procfs.is_alive, old)), _RETIRE_SECONDS * self.target.scale, _POLL_SECONDS)
            self.find_workers()

    def find_workers(self) -> None:
        self.traffic.workers = [worker.pid for worker in self.target.snapshot(["pid"]).workers]

    def send_unharmed(self) -> None:
        if self.usually_unanswered is None:
            return
        before, began = self.statuses[NO_STATUS], time.monotonic()
        is_in_time = self._send(self.traffic)
        self.check()
        if not is_in_time or self.statuses[NO_STATUS] - before > self.usually_unanswered:
            raise Damaged(self.silence("the next request got no answer"))
        self.latency = min(self.latency or self.patience, time.monotonic() - began)

    def silence(self, evidence: str, stack: Stack = ()) -> Damage:
        return Damage("unanswered", evidence, Halt("hang", stack, detail=evidence))

    def _send(self, traffic: RequestOperation) -> bool:
        """Once in each protocol of the listener. False if the server fell silent."""
        with suppress(TimeoutError, NoService):
            for _ in traffic.endpoint.protocols:
                traffic.perform(1)
            return True
        return False

    def _send_for_a_failure(self, saboteur: Saboteur) -> None:
        """A timeout is a proper way to end a request, so it is brought forward."""
        silence, rounds = 2 * self.latency + _SILENCE_SECONDS * self.target.scale, 0
        with ThreadPoolExecutor(1) as client:
            sent = client.submit(self._send, self._hasty or self.traffic)
            while not wait([sent], silence).done:
                if not (saboteur.is_armed or self._halts.deaths or self._busy()) and rounds < _TIMER_ROUNDS:
                    rounds += 1
                    self._run_timers()
        if not sent.result() and not self._hasty:
            # The client has just waited for as long as a process may be busy.
            self.check(seconds=self.patience - self.target.timeout + silence)
            target, workload = copy(self.target), self.step.workload
            target.timeout = silence
            exchanges = tuple(exchange._replace(timeout=0) for exchange in workload.exchanges)
            self._hasty = self._traffic(target, self.step._replace(workload=replace(workload, exchanges=exchanges)))
            self._hasty.statuses = Counter()

    def _timers(self) -> int:
        count = 0 if self.is_of_reload else self.target.snapshot(["timers"])["timers"]
        return count if isinstance(count, int) else 0

    def _run_timers(self) -> None:
        # What a handler did to the worker is for `check` to say.
        with (
            suppress(DoesNotApply, procfs.Gone, OSError, Unreadable),
            closing(WorkerTimers(self.traffic.workers, self.target.timeout)) as timers,
        ):
            timers.run_all()
        self.check()

    def _busy(self) -> list[int]:
        """A process that is just ending counts too, so that its death is known before anything else is asked."""

        def is_busy(pid: int) -> bool:
            with suppress(procfs.Gone):
                if pid in self.traffic.workers or pid != master:
                    return procfs.rest_mark(pid) is None
                return not procfs.status(master).awaits_signals
            return pid != master

        master = self.target.master()
        with suppress(procfs.Gone):
            return [pid for pid in (master, *procfs.children(master)) if is_busy(pid) and self._is_nginx(pid)]
        return []

    def _is_nginx(self, pid: int) -> bool:
        """A piped logger is the master's child too, and so is what a lone process starts."""
        with suppress(procfs.Gone):
            return procfs.read(pid, "comm") == procfs.read(self.target.master(), "comm")
        return False

    def _master_switches(self) -> int:
        with suppress(procfs.Gone):
            return procfs.status(self.target.master()).switches
        return 0

    def check(self, seconds: float | None = None) -> None:
        """Raises Damaged unless every process comes to rest, alive and with no lock."""
        seconds = self.patience if seconds is None else seconds
        busy: list[int] = []

        def is_over() -> bool:
            busy[:] = self._busy()
            return bool(self._halts.deaths) or not busy

        for _ in range(_SLOW_LOAD_ROUNDS if self.is_of_reload else 1):
            switches = self._master_switches()
            if (
                wait_until(is_over, seconds, _POLL_SECONDS)
                or self._master_switches() - switches < _TRACED_PACE * seconds
            ):
                break
        for death in self._halts.deaths:
            process = "master" if death.in_master else "worker"
            ending = f"died of {death.signal}" if death.signal else "exited"
            raise Damaged(Damage("crashes", f"the {process} {ending}", death.described(), process))
        if not self.is_of_reload and not all(map(procfs.is_alive, self.traffic.workers)):
            raise Damaged(Damage("crashes", "the worker exited", Halt("crash", ())))
        for pid in busy[-1:]:
            process = "worker" if pid != self.target.master() or pid in self.traffic.workers else "master"
            stack = describe(self._halts.where_stuck(pid, self.target.timeout))
            raise Damaged(Damage("hangs", f"the {process} does not come to rest", Halt("hang", stack), process))
        for taking in self._locks.left_held():
            leak = Leak("lock", describe(taking.trail.places[1:]), 1, detail="in shared memory")
            process = "master" if taking.process.is_master else "worker"
            raise Damaged(Damage("locks", "whoever wants it next waits for ever", leak, process))
