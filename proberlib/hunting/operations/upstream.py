"""Requests while the fake upstream misbehaves. Each way is a trial of its own, so a report names the one that leaks."""

from __future__ import annotations

import itertools
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from proberlib.errors import CheckFailed
from proberlib.hunting.measure.worker_timers import WorkerTimers
from proberlib.hunting.operations.base import DoesNotApply
from proberlib.hunting.operations.request import RequestOperation, Sending
from proberlib.hunting.operations.statuses import refusal
from proberlib.hunting.options import HuntOptions
from proberlib.hunting.plan.step import Step
from proberlib.probe import procfs
from proberlib.server.boot import OwnServer
from proberlib.server.target import Target
from proberlib.traffic.client import Client
from proberlib.upstream.fake import Backend
from proberlib.upstream.misbehaviours import CLIENT_LEAVES, CLOSED, IDLE_CLOSED, MISBEHAVIOURS, REFUSED, STALLS, Variant
from proberlib.upstream.service import Activity
from proberlib.verdict.coverage import Landing
from proberlib.verdict.doubts import Doubt, DoubtKind
from proberlib.verdict.observations import Settled
from proberlib.waiting import wait_until

_NO_UPSTREAM = (
    "the conf has no proxy_pass or the like; to reach the fake upstream from --location or a template,"
    " pass to 127.0.0.1:@BACKEND_PORT@"
)
_MOST_AIMS = 12
_POLL_SECONDS = 0.001
# A reply that is this much later than a correct upstream's may be waiting for a timer, as a retry after a pause does.
_LATE_SECONDS = 0.05
_CACHE_CURE = "if a cache answers, put @N@ in the path"


class _Aim(NamedTuple):
    """One of the things that a request does to an upstream."""

    backend: Backend
    trigger: str
    """A command's name, `connect` or `idle`."""
    earlier: int = 0
    """How many of the same come before it in the request, and go well."""


class _Attempt(NamedTuple):
    variant: Variant
    aim: _Aim
    on_kept_connection: bool = False
    """One that nginx has used before fails along another path."""
    spares_retry: bool = False


class Upstream(RequestOperation):
    """Each round makes every attempt equally often, so that samples are alike and none of them can be missed."""

    ways = tuple(MISBEHAVIOURS)
    # What a module answers when its upstream fails is its own affair. The journal shows that the fault took place.
    expected = frozenset(range(400, 1000))
    provokes_errors = True

    def __init__(self, target: Target, step: Step, options: HuntOptions) -> None:
        super().__init__(target, step, options)
        self._backends = list(target.backends.running.values()) if isinstance(target, OwnServer) else []
        if not self._backends:
            raise DoesNotApply(_NO_UPSTREAM)
        self._timers = self._open_timers()
        self._attempts: list[_Attempt] = []
        self._exits = itertools.cycle((Client.close, Client.reset, Client.close))
        self._keeps_connections = self._is_misbehaving = False
        self._healthy_statuses: Counter[int] = Counter()
        self._ops = self._spoiled_ops = 0

    def _open_timers(self) -> WorkerTimers | None:
        try:
            return WorkerTimers(self.workers, self.target.timeout)
        except DoesNotApply:
            if self.step.way in STALLS:
                raise
            return None

    @property
    def width(self) -> int:
        return self.most_at_once

    def perform(self, count: int) -> int:
        if not all(map(procfs.is_alive, self.workers)):
            self._follow_new_workers()
        self._attempts = self._attempts or self._plan()
        # nginx may keep as few as one connection for the upstream to close.
        each = 1 if self.step.way == IDLE_CLOSED else max(1, min(count // len(self._attempts), self.width))
        for attempt in self._attempts:
            # The upstream counts commands over all connections. To aim at a request's second one, it must go alone.
            at_once = 1 if attempt.aim.earlier else each
            for _ in range(each // at_once):
                self._spoiled_ops += min(at_once, self._make(attempt, at_once).faults_applied)
        done = each * len(self._attempts)
        self._ops += done
        return done

    def _follow_new_workers(self) -> None:
        self.workers = [worker.pid for worker in self.target.snapshot(["pid"]).workers]
        if self._timers:
            self._timers.close()
            self._timers = self._open_timers()

    def _plan(self) -> list[_Attempt]:
        """Try each variant on each aim once, and keep those that can happen."""
        aims, planned = self._learn_aims(), []
        if self.step.way == IDLE_CLOSED and not self._keeps_connections:
            raise DoesNotApply(f"{IDLE_CLOSED}: nginx keeps no connection to the upstream")
        for attempt in self._candidates(aims):
            met = self._make(attempt, 1)
            # A fault that did not come due at all is left for `review` to doubt.
            if met.faults_applied or not met.faults:
                planned.append(attempt)
            if met.faults_applied > 1 and attempt.aim.trigger != "idle":
                planned.append(attempt._replace(spares_retry=True))
        if not planned:
            raise DoesNotApply(f"{self.step.way}: the upstream's replies have no such part")
        return planned

    def _learn_aims(self) -> list[_Aim]:
        """What a request asks of a correct upstream, on new connections."""
        self._hang_up()
        seen = {backend: backend.journal.counts.total() for backend in self._backends}
        before = self.statuses.copy()
        self._ask_correct_upstream(1)
        self._healthy_statuses = self.statuses - before
        self._keeps_connections = self._settle().connected > 0
        counts = Counter(
            (backend, event.get("cmd", "connect"))
            for backend, skipped in seen.items()
            for event in backend.events(skipped)
            if event["ev"] in ("accept", "cmd")
        )
        if not counts:
            raise DoesNotApply(f"the request does not reach the fake upstream; {_CACHE_CURE}")
        if all(trigger == "connect" for _, trigger in counts):
            raise DoesNotApply("the fake upstream understood no command; name its protocol with --backend")
        aims = [_Aim(backend, name, earlier) for (backend, name), times in counts.items() for earlier in range(times)]
        aims += [_Aim(backend, "idle") for backend in self._backends if backend.activity().connected]
        return sorted(aims, key=lambda aim: aim.earlier)

    def _candidates(self, aims: list[_Aim]) -> Iterator[_Attempt]:
        for variant in MISBEHAVIOURS[self.step.way]:
            on = variant.fault.on
            fitting = [aim for aim in aims if on == (aim.trigger if aim.trigger in ("connect", "idle") else "*")]
            for aim in fitting[:_MOST_AIMS]:
                if on != "idle":
                    yield _Attempt(variant, aim)
                if on != "connect" and self._keeps_connections:
                    yield _Attempt(variant, aim, on_kept_connection=True)

    def _make(self, attempt: _Attempt, count: int) -> Activity:
        """Return the faults that these requests met."""
        variant, (backend, trigger, earlier), on_kept_connection, spares_retry = attempt
        if on_kept_connection:
            self._ask_correct_upstream(count)
        elif self._keeps_connections and trigger == "connect":
            self._use_up_kept_connections(backend)
        if self.step.way == REFUSED:
            self._behave()
            backend.play(replace(backend.script, faults=[]), accepts=earlier)
            self._ask(count)
            # A refusal leaves nothing in the journal, so `review` checks that requests still reach the upstream.
            return Activity(faults=1, faults_applied=count)
        self._behave()
        before = backend.activity()
        among = range(earlier + 1, earlier + 1 + count if spares_retry else sys.maxsize)
        backend.play(variant.played_on(backend.script, trigger, among))
        if trigger == "idle":
            self._wait_until(lambda _: not backend.activity().connected, self.target.timeout)
        else:
            self._ask(count)
        after = backend.activity()
        return Activity(
            faults=after.faults - before.faults, faults_applied=after.faults_applied - before.faults_applied
        )

    def _use_up_kept_connections(self, backend: Backend) -> None:
        """With this way's own fault where it has one. Hanging up is another way, whose leak would show here too."""
        for variant in [one for one in MISBEHAVIOURS[self.step.way] if one.fault.on == "*"][:1]:
            backend.play(variant.played_on(backend.script, "*", range(sys.maxsize)))
            for _ in range(self._settle().connected):
                self._ask(1)
        self._hang_up()

    def _ask_correct_upstream(self, count: int) -> None:
        self._behave()
        super().perform(count)
        self._settle()

    def _ask(self, count: int) -> None:
        self._is_misbehaving = True
        try:
            super().perform(count)
        finally:
            self._is_misbehaving = False

    def exchange(self, sending: Sending, *, keep_alive: bool = False) -> None:
        if not self._is_misbehaving:
            super().exchange(sending)
            return
        for client, request in sending:
            client.send(request)
        if self.step.way == CLIENT_LEAVES:
            self._leave([client for client, _ in sending])
            return
        for client, _ in sending:
            self._await_reply(client)

    def _await_reply(self, client: Client) -> None:
        """A retry stalls again, so the timers may have to run more than once."""
        began = time.monotonic()
        while (waited := time.monotonic() - began) < self.target.timeout:
            with suppress(TimeoutError):
                client.receive(_POLL_SECONDS)
                self.statuses[client.status] += 1
                return
            is_late = waited > 2 * self.latency + _LATE_SECONDS * self.target.scale
            if self._timers and (self._settle().stalled or is_late):
                self._timers.run_all()
        raise CheckFailed("nginx left the client waiting, although all its timers had run")

    def _leave(self, clients: list[Client]) -> None:
        """The upstream answers once they are gone, in case nginx still listens."""
        self._wait_until(lambda now: now.stalled >= len(clients), 2 * self.latency + _POLL_SECONDS)
        for client in clients:
            next(self._exits)(client)
        self._settle()
        self._behave()
        for backend in self._backends:
            backend.resume()
        self._settle()

    def _reaches_upstream(self) -> bool:
        before = self._activity().commands
        self._ask_correct_upstream(1)
        return self._activity().commands > before

    def _behave(self) -> None:
        for backend in self._backends:
            backend.play(replace(backend.script, faults=[]))

    def _hang_up(self) -> None:
        for backend in self._backends:
            backend.hang_up()
        self.await_workers()

    def _activity(self) -> Activity:
        return Activity(*map(sum, zip(*(backend.activity() for backend in self._backends), strict=True)))

    def _settle(self) -> Activity:
        """Return once nginx and the upstream have nothing more to say to each other."""
        deadline, before = time.monotonic() + self.target.timeout, self._activity()
        while True:
            self.await_workers()
            if (now := self._activity()) == before or time.monotonic() > deadline:
                return now
            before = now

    def _wait_until(self, holds: Callable[[Activity], bool], seconds: float) -> None:
        wait_until(lambda: holds(self._settle()), seconds, _POLL_SECONDS / 10)

    def review(self, lately: Counter[int], settled: Sequence[Settled]) -> list[Doubt]:
        if self.step.way == REFUSED and not self._reaches_upstream():
            self._spoiled_ops = 0
        if refused := refusal(self._healthy_statuses, {*self.options.expect_status, *self.step.workload.expected}):
            return [Doubt(DoubtKind.REFUSED, f"with a correct upstream, {refused}")]
        if 2 * self._spoiled_ops < self._ops:
            text = f"only {self._spoiled_ops} of {self._ops} requests met the misbehaviour; {_CACHE_CURE}"
            return [Doubt(DoubtKind.MISSED, text)]
        return super().review(lately, settled)

    def landings(self, *, reached_the_code: bool) -> list[Landing]:
        landings = super().landings(reached_the_code=reached_the_code)
        if self.step.way == CLOSED and self._spoiled_ops:
            failed = self.statuses - self._healthy_statuses
            landings += [Landing(place, failed, is_exercised=True) for place in self.step.workload.places_on_failure]
        return landings

    def share_that_counts(self) -> float:
        return self._spoiled_ops / self._ops / len(self._attempts)

    def close(self) -> None:
        if self._timers:
            self._timers.close()
        for backend in self._backends:
            backend.play(backend.script)
            backend.hang_up()
