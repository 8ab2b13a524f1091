"""Clients that leave in the head, in the body or before the reply, with a reset or a plain close."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from proberlib.hunting.operations.request import RequestOperation, compressed, fresh
from proberlib.hunting.options import HuntOptions
from proberlib.hunting.plan.step import Step
from proberlib.server.target import Target
from proberlib.traffic.client import Client, Cut
from proberlib.traffic.request import Request
from proberlib.waiting import wait_until


class Abort(RequestOperation):
    provokes_errors = True

    def __init__(self, target: Target, step: Step, options: HuntOptions) -> None:
        super().__init__(target, step, options)
        whole, with_body = self.requests[0], compressed(step.path_workload.with_body())
        cuts: list[tuple[Request, Cut | None]] = [
            (whole, None),
            (with_body, "body"),
            (with_body, None),
            (whole, "head"),
        ]
        self._exits = itertools.cycle(itertools.product(self.endpoint.protocols, cuts, (Client.reset, Client.close)))

    def build(self) -> Sequence[Request]:
        return [compressed(self.step.workload.requests[0])]

    def perform(self, count: int) -> int:
        # Whole requests come first, to learn the path's status and how long it takes.
        if not self.is_timed:
            return super().perform(1)
        count, open_before = min(count, self.width), self.open_descriptors()
        protocols, cuts, leaves = zip(*itertools.islice(self._exits, count), strict=True)
        with self.connected([fresh(request) for request, _ in cuts], protocols) as sending:
            for (client, request), (_, cut) in zip(sending, cuts, strict=False):
                client.send(request, cut=cut)
            self.await_workers()
            for (client, _), leave in zip(sending, leaves, strict=False):
                leave(client)
        # A handler that overlooks the abort runs on. Outpacing it would exhaust the slots through our own fault.
        wait_until(lambda: self.open_descriptors() <= open_before, 2 * self.latency + 0.002, interval=0.0001)
        return count
