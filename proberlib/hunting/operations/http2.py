"""What only HTTP/2 can do to a handler, all on one connection that is still open when the gauges are read."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from proberlib.hunting.operations.base import DoesNotApply
from proberlib.hunting.operations.request import RequestOperation, fresh
from proberlib.hunting.options import HuntOptions
from proberlib.hunting.plan.step import Step
from proberlib.server.target import Target
from proberlib.traffic.http2 import Http2Client
from proberlib.traffic.http2_mishaps import MALFORMATIONS, StreamStage, reset_streams
from proberlib.traffic.request import Request
from proberlib.waiting import pause

_FEWEST_TOGETHER = 3


class Http2(RequestOperation):
    """One operation is one stream."""

    unit = "stream"
    provokes_errors = True
    connects_each_time = False
    ways = ("streams", "resets", "malformed")

    def __init__(self, target: Target, step: Step, options: HuntOptions) -> None:
        if "http2" not in step.workload.endpoint_on(target).protocols:
            raise DoesNotApply("the listener does not speak HTTP/2")
        super().__init__(target, step, options)
        self._client: Http2Client | None = None
        self._malformations = itertools.cycle(MALFORMATIONS)
        self._stages = itertools.cycle(StreamStage)

    def build(self) -> Sequence[Request]:
        return [self.step.workload.requests[0]]

    def perform(self, count: int) -> int:
        # Plain requests come first, to learn the path's status and how long it takes.
        if not self.is_timed:
            return super().perform(1)
        if not (client := self._connection()):
            return 1
        count = min(count, self.most_at_once, client.most_streams)
        if self.step.way == "streams":
            count = min(max(count, _FEWEST_TOGETHER), client.most_streams)
            self._send_together(client, count)
        elif self.step.way == "resets":
            self._reset(client, count)
        else:
            count = 1
            self._send_malformed(client)
        # A connection that nginx ended is replaced now, so that every sample sees one.
        self._connection()
        return count

    def _connection(self) -> Http2Client | None:
        if self._client and self._client.is_reusable:
            return self._client
        self.close()
        client = self.connect(fresh(self.requests[0]), "http2")
        if isinstance(client, Http2Client):
            self._client = client
            if self.step.way == "resets":
                client.refuse_bodies()
            client.prepare_to_last()
        elif client:
            client.close()
            raise DoesNotApply("this server of the listener has HTTP/2 off")
        return self._client

    def _send_together(self, client: Http2Client, count: int) -> None:
        streams = [client.begin(fresh(self.requests[0])) for _ in range(count)]
        client.read_until(lambda: all(stream.is_over for stream in streams))
        self.statuses.update(stream.response.status for stream in streams)

    def _send_malformed(self, client: Http2Client) -> None:
        client.send_fields(next(self._malformations).applied_to(client.fields(fresh(self.requests[0]))))
        try:
            client.receive()
        except TimeoutError:
            self.judge_wait(client, client.receive, is_malformed=True)
            raise
        client.await_server()

    def _reset(self, client: Http2Client, count: int) -> None:
        stages = list(itertools.islice(self._stages, count))
        plain, with_body = self.requests[0], self.step.path_workload.with_body()
        reset_streams(client, [(stage, fresh(with_body if stage.needs_body else plain)) for stage in stages])
        if StreamStage.IN_REPLY not in stages:
            # A handler that overlooks the reset runs on. Outpacing it would fill the connection with streams.
            pause(self.latency)

    def close(self) -> None:
        if self._client:
            self._client.close()
            self._client = None
