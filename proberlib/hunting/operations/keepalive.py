"""Requests on connections that stay open while the samples are taken, so that growth of their pools shows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from proberlib.hunting.operations.base import DoesNotApply
from proberlib.hunting.operations.request import RequestOperation, fresh
from proberlib.hunting.options import HuntOptions
from proberlib.hunting.plan.step import Step
from proberlib.server.target import Target
from proberlib.traffic.client import Client
from proberlib.traffic.request import NO_STATUS
from proberlib.verdict.doubts import Doubt, DoubtKind
from proberlib.verdict.observations import Settled

# A reply may come in pieces, each of which looks like the answer to another message.
_MESSAGES_TO_OUTLAST = 4


class KeepAlive(RequestOperation):
    """On a stream listener, this is messages on one session."""

    connects_each_time = False

    def __init__(self, target: Target, step: Step, options: HuntOptions) -> None:
        super().__init__(target, step, options)
        self._clients: list[Client | None] = [None] * len(self.endpoint.protocols)
        self._turn = 0
        self._closed_by_nginx = 0

    def _require_lasting_session(self) -> None:
        with suppress(TimeoutError), self.connected([fresh(self.requests[0])]) as sending:
            for client, request in sending:
                for answered in range(_MESSAGES_TO_OUTLAST):
                    client.send(request, keep_alive=True)
                    if not client.receive().raw and answered:
                        raise DoesNotApply("the server ends each session after its reply")

    def perform(self, count: int) -> int:
        if self.endpoint.protocol == "stream" and not self._turn:
            self._require_lasting_session()
        count = min(count, self.width)
        if self.width > len(self._clients):
            # All at once, still within the warm-up, or our own connections would show as growth.
            count = self.width
            self._clients += [None] * (count - len(self._clients))
        slots = [(self._turn + offset) % len(self._clients) for offset in range(count)]
        self._turn += count
        # A second round replaces what nginx closed, so that every sample sees as many connections.
        if closed := self._round(slots):
            self._round(closed)
        # No reply at all is a crash or a refusal, which the trial reports.
        if self.is_timed and self._closed_by_nginx == self.statuses.total() and NO_STATUS not in self.statuses:
            raise DoesNotApply("nginx closes the connection after every reply, as with `keepalive_timeout 0`")
        return count

    def _round(self, slots: list[int]) -> list[int]:
        """Send a request on each of these connections, and return those that nginx closed."""
        protocols, sending = self.endpoint.protocols, {}
        for slot in slots:
            request = fresh(self.requests[0])
            if not self._clients[slot] and (new := self.connect(request, protocols[slot % len(protocols)])):
                self._clients[slot] = new
                new.prepare_to_last()
            if client := self._clients[slot]:
                sending[slot] = client, request
        self.exchange(list(sending.values()), keep_alive=True)
        closed = [slot for slot, (client, _) in sending.items() if not client.is_reusable]
        for slot in closed:
            sending[slot][0].close()
            self._clients[slot] = None
        self._closed_by_nginx += len(closed)
        return closed

    def review(self, lately: Counter[int], settled: Sequence[Settled]) -> list[Doubt]:
        doubts = super().review(lately, settled)
        grew = [one.key.gauge for one in settled if one.key.process == "worker"]
        if self._closed_by_nginx and grew:
            life = self.statuses.total() // self._closed_by_nginx
            text = (
                f"{', '.join(grew)} grew, but nginx closed the connection after about {life} requests, which would"
                " free a leak in its pool; raise keepalive_requests"
            )
            doubts.insert(0, Doubt(DoubtKind.MISSED, text))
        return doubts

    def close(self) -> None:
        for client in filter(None, self._clients):
            client.close()
