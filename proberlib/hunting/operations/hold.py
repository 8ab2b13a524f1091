"""Long-poll and event-stream clients that wait, and then leave with a close or a reset."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from proberlib.hunting.measure.sampler import GRACE_SECONDS
from proberlib.hunting.measure.stuck import WaitingClient
from proberlib.hunting.operations.base import DoesNotApply
from proberlib.hunting.operations.request import RequestOperation, fresh
from proberlib.hunting.options import HuntOptions
from proberlib.hunting.plan.step import Step
from proberlib.server.boot import OwnServer
from proberlib.server.target import Target
from proberlib.traffic.client import Client
from proberlib.traffic.request import CLIENT_LEFT, NO_STATUS, Request
from proberlib.waiting import pause, wait_until

# The first clients wait longer, to tell a location that holds them from one that is merely not instant.
_FIRST_WAIT_SECONDS = 0.05
_WAIT_SECONDS = 0.005
_LOOK_SECONDS = 0.0001


class Hold(RequestOperation):
    unit = "client"
    provokes_errors = True
    expected = frozenset({CLIENT_LEFT})

    def __init__(self, target: Target, step: Step, options: HuntOptions) -> None:
        super().__init__(target, step, options)
        leaves = (Client.close, Client.reset)
        self._visits = itertools.cycle(itertools.product(self.endpoint.protocols, leaves, self.requests))
        self._open_at_rest = self.open_descriptors()
        self._waits_for_room = True
        self._held = 0

    def build(self) -> Sequence[Request]:
        request = self.step.workload.requests[0]
        return [request, request.with_default("Accept", "text/event-stream")]

    def perform(self, count: int) -> int:
        if not self._held:
            self._rule_out_a_stuck_request()
        # At first both requests go, since only one of them may have to wait.
        count = min(count, self.most_at_once) if self._held else len(self.requests)
        protocols, leaves, requests = zip(*itertools.islice(self._visits, count), strict=True)
        with self.connected(list(map(fresh, requests)), protocols) as sending:
            for client, request in sending:
                client.send(request)
            self.await_workers()
            pause((_WAIT_SECONDS if self._held else _FIRST_WAIT_SECONDS) * self.target.scale)
            for (client, _), leave in zip(sending, leaves, strict=False):
                self._look_at(client)
                leave(client)
        self._require_waiting()
        self._await_room()
        return len(requests)

    def _rule_out_a_stuck_request(self) -> None:
        """One that is freed when its client leaves moves no gauge, and would pass for a long poll."""
        if not (isinstance(self.target, OwnServer) and self.replies):
            return
        with self.connected([fresh(self.requests[0])]) as sending:
            for client, request in sending:
                client.send(request)
                self.await_workers()
                if not WaitingClient(self.target, self.workers, client, client.receive).is_awaited():
                    try:
                        client.receive()
                    except TimeoutError:
                        self.judge_wait(client, client.receive)

    def _look_at(self, client: Client) -> None:
        try:
            client.receive(_LOOK_SECONDS)
            # A stream session may well be answered and still stay open.
            if self.endpoint.protocol == "stream" and client.is_reusable:
                self._held += 1
            self.statuses[client.status] += 1
        except TimeoutError:
            self._held += 1
            self.statuses[CLIENT_LEFT if client.status == NO_STATUS else client.status] += 1

    def _require_waiting(self) -> None:
        # No reply at all is a crash or a refusal, which the trial reports.
        if not self._held and NO_STATUS not in self.statuses:
            raise DoesNotApply(f"no client has to wait: the answer, {min(self.statuses)}, comes at once")

    def _await_room(self) -> None:
        """A handler that overlooks the leaving runs on. Only if it does not end soon is exhaustion its fault."""
        if self._waits_for_room:
            self._waits_for_room = wait_until(
                lambda: self.open_descriptors() - self._open_at_rest <= self.room // 2,
                GRACE_SECONDS * self.target.scale,
            )
