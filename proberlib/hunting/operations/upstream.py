"""Requests while the fake upstream misbehaves. Each way is a trial of its own, so a report names the one that leaks."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from proberlib.errors import CheckFailed
from proberlib.hunting.operations import Step
from proberlib.hunting.operations.base import DoesNotApply
from proberlib.hunting.operations.request import RequestOperation, Sending
from proberlib.hunting.operations.timers import WorkerTimers
from proberlib.hunting.options import HuntOptions
from proberlib.hunting.results import Trial
from proberlib.server.boot import OwnServer
from proberlib.server.target import Target
from proberlib.traffic.client import Client
from proberlib.upstream.misbehaviours import CLIENT_LEAVES, IDLE_CLOSED, MISBEHAVIOURS, REFUSED, STALLS, Variant
from proberlib.upstream.service import Activity
from proberlib.waiting import wait_until

_MOST_COMMANDS = 8
_POLL_SECONDS = 0.002
_CACHE_CURE = "if a cache answers, put @N@ in the path"


class Upstream(RequestOperation):
    ways = tuple(MISBEHAVIOURS)
    # What a module answers when its upstream fails is its own affair. The journal shows that the fault took place.
    expected = frozenset(range(400, 1000))

    def __init__(self, target: Target, step: Step, options: HuntOptions) -> None:
        super().__init__(target, step, options)
        self._backends = list(target.backends.running.values()) if isinstance(target, OwnServer) else []
        if not self._backends:
            raise DoesNotApply("the conf passes nothing to @BACKEND_PORT@")
        self._timers = WorkerTimers(self.workers, target.timeout) if step.way in STALLS else None
        self._variants = itertools.cycle(itertools.product((False, True), MISBEHAVIOURS[step.way]))
        self._exits = itertools.cycle((Client.close, Client.reset, Client.close))
        self._commands: list[str] = []
        self._keeps_connections = self._clients_leave = self._reached_before = False
        self._ops = self._spoiled_ops = 0

    @property
    def width(self) -> int:
        # nginx may keep as few as one connection for the upstream to close.
        return 1 if self.step.way == IDLE_CLOSED else self.most_at_once

    def perform(self, count: int) -> int:
        if not self._commands:
            self._learn()
        count = min(count, self.width)
        spoiled = self._refuse(count) if self.step.way == REFUSED else self._spoil(count)
        self._ops += count
        self._spoiled_ops += min(count, spoiled)
        return count

    def _learn(self) -> None:
        """Find out what a request asks of a correct upstream, on a new connection."""
        self._behave()
        self._hang_up()
        seen = [backend.journal.counts.total() for backend in self._backends]
        super().perform(1)
        self._keeps_connections = self._settle().connected > 0
        events = [event for backend, old in zip(self._backends, seen, strict=True) for event in backend.events(old)]
        self._commands = list(dict.fromkeys(event["cmd"] for event in events if "cmd" in event))[:_MOST_COMMANDS]
        if not self._commands:
            if any(event["ev"] == "accept" for event in events):
                raise DoesNotApply("the fake upstream understood no command; name its protocol with --backend")
            raise DoesNotApply(f"the request does not reach the fake upstream; {_CACHE_CURE}")
        if self.step.way == IDLE_CLOSED and not self._keeps_connections:
            raise DoesNotApply(f"{IDLE_CLOSED}: nginx keeps no connection to the upstream")

    def _refuse(self, count: int) -> int:
        """A refusal leaves nothing in the journal. Requests that reach the upstream before and after stand for it."""
        if not self._ops:
            self._reached_before = self._reaches_upstream()
        self._behave(refusing=True)
        self._hang_up()
        super().perform(count)
        return count * self._reached_before

    def _spoil(self, count: int) -> int:
        """Return how many faults were applied."""
        on_kept_connections, variant = next(self._variants)
        before, trigger = self._activity(), variant.fault.on
        for command in self._commands if trigger == "*" else [trigger]:
            # A connection that nginx has used before fails along another path, with a retry.
            if trigger == "idle" or (trigger == "*" and on_kept_connections and self._keeps_connections):
                self._behave()
                super().perform(count)
                self._settle()
            self._misbehave(variant, command, count)
        after = self._activity()
        applied = after.faults_applied - before.faults_applied
        if after.faults > before.faults and not (applied or self._ops):
            lacking = "declare no length" if variant.fault.action == "lie_bytes" else "have no such part"
            raise DoesNotApply(f"{self.step.way}: the upstream's replies {lacking}")
        return applied

    def _misbehave(self, variant: Variant, command: str, count: int) -> None:
        for backend in self._backends:
            backend.play(variant.played_on(backend.script, command))
        if command == "idle":
            self._wait_until(lambda now: not now.connected, self.target.timeout)
            return
        self._clients_leave = self.step.way == CLIENT_LEAVES
        super().perform(count)
        self._clients_leave = False

    def exchange(self, sending: Sending, *, keep_alive: bool = False) -> None:
        if not (self._timers or self._clients_leave):
            super().exchange(sending)
            return
        for client, request in sending:
            client.send(request)
        if self._clients_leave:
            self._leave([client for client, _ in sending])
            return
        self._time_out_stalls()
        for client, _ in sending:
            self._await_reply(client)

    def _await_reply(self, client: Client) -> None:
        """A retry stalls again, so the timers may have to run more than once."""
        deadline = time.monotonic() + self.target.timeout
        while time.monotonic() < deadline:
            with suppress(TimeoutError):
                client.receive(_POLL_SECONDS)
                self.statuses[client.status] += 1
                return
            self._time_out_stalls()
        raise CheckFailed("nginx went on waiting for the stalled upstream, although all its timers had run")

    def _time_out_stalls(self) -> None:
        if self._timers and self._settle().stalled:
            self._timers.run_all()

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
        self._behave()
        before = self._activity().commands
        super().perform(1)
        return self._settle().commands > before

    def _behave(self, *, refusing: bool = False) -> None:
        for backend in self._backends:
            backend.play(replace(backend.script, faults=[]), refusing=refusing)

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

    def review(self, trial: Trial) -> None:
        spoiled = self._spoiled_ops if self.step.way != REFUSED or self._reaches_upstream() else 0
        trial.rules_out_one_in = max(1, trial.rules_out_one_in * spoiled // self._ops)
        if 2 * spoiled < self._ops:
            trial.doubt = f"only {spoiled} of {self._ops} requests met the misbehaviour; {_CACHE_CURE}"

    def close(self) -> None:
        if self._timers:
            self._timers.close()
        for backend in self._backends:
            backend.play(backend.script)
            backend.hang_up()
