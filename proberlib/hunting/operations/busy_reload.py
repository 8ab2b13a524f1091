"""A reload while clients keep arriving, and others are in the middle of a request."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from proberlib.hunting.operations.reload import Reload
from proberlib.hunting.operations.request import RequestOperation, fresh
from proberlib.hunting.options import HuntOptions
from proberlib.hunting.plan.step import Step
from proberlib.probe import gauges
from proberlib.server.target import Target
from proberlib.traffic.client import Client, Cut
from proberlib.traffic.request import CLIENT_LEFT, NO_STATUS, Request
from proberlib.verdict.findings import Key

_PATIENCE_SECONDS = 0.05
_ARRIVAL_SECONDS = 0.002


class BusyReload(Reload):
    expected = frozenset({CLIENT_LEFT})
    provokes_errors = True

    def __init__(self, target: Target, step: Step, options: HuntOptions) -> None:
        super().__init__(target, step, options)
        self._traffic = RequestOperation(target, step, options)
        self._request = step.workload.requests[0]

    def watches(self, key: Key) -> bool:
        """How many clients a new worker has served by the time of the sample is a matter of chance."""
        return key.process == "master" or gauges.WATCHED[key.gauge].scope == "server"

    @contextmanager
    def meanwhile(self) -> Iterator[None]:
        traffic, post = self._traffic, self.step.path_workload.with_body()
        traffic.workers = [worker.pid for worker in self.target.snapshot(["pid"]).workers]
        stages: list[tuple[Request, Cut | None]] = [(self._request, None), (self._request, "head"), (post, "body")]
        waiting = [(protocol, *stage) for protocol in traffic.endpoint.protocols for stage in stages * 2]
        protocols, requests, cuts = zip(*waiting[: max(traffic.most_at_once, 3)], strict=True)
        with traffic.connected(list(map(fresh, requests)), protocols) as sending, self._arrivals():
            for (client, request), cut in zip(sending, cuts, strict=False):
                client.send(request, keep_alive=True, cut=cut)
            traffic.await_workers()
            yield
            # The old workers are now shutting down. Half of their clients go on, and the others leave.
            for index, (client, _) in enumerate(sending):
                if index % 2:
                    client.reset()
                else:
                    client.send_rest()
                    self._answer(client)

    @contextmanager
    def _arrivals(self) -> Iterator[None]:
        done = threading.Event()

        def arrive() -> None:
            while not done.wait(_ARRIVAL_SECONDS):
                with self._traffic.connected([fresh(self._request)]) as sending:
                    for client, request in sending:
                        client.send(request)
                        self.statuses[self._answer(client)] += 1

        with ThreadPoolExecutor(1) as pool:
            arriving = pool.submit(arrive)
            try:
                yield
            finally:
                done.set()
            arriving.result()

    def _answer(self, client: Client) -> int:
        with suppress(TimeoutError):
            client.receive(_PATIENCE_SECONDS * self.target.scale)
            return client.status
        return CLIENT_LEFT if client.status == NO_STATUS else client.status
