"""What only HTTP/2 can do to a handler, all on one connection that is still open when the gauges are read."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from proberlib.hunting.operations.base import DoesNotApply
from proberlib.hunting.operations.request import RequestOperation, fresh
from proberlib.hunting.options import HuntOptions
from proberlib.hunting.plan.step import Step
from proberlib.server.target import Target
from proberlib.traffic.http2 import Fields, Http2Client, Stream
from proberlib.traffic.request import Request
from proberlib.waiting import pause

_FEWEST_TOGETHER = 3
_MALFORMED: tuple[Callable[[Fields], Fields], ...] = (
    lambda fields: [*fields, (b"Upper-Case", b"1")],
    lambda fields: [*fields, (b"line", b"break\r\nx: 1")],
    lambda fields: [*fields, (b":unknown", b"1")],
    lambda fields: [*fields, (b"content-length", b"none")],
    lambda fields: [*fields, (b"content-length", b"1"), (b"content-length", b"2")],
    lambda fields: [(b":method", b"GET"), *fields],
    lambda fields: [field for field in fields if field[0] != b":path"],
)


class Http2(RequestOperation):
    """One operation is one stream."""

    unit = "stream"
    provokes_errors = True
    ways = ("streams", "resets", "malformed")

    def __init__(self, target: Target, step: Step, options: HuntOptions) -> None:
        if "http2" not in step.workload.endpoint_on(target).protocols:
            raise DoesNotApply("the listener does not speak HTTP/2")
        super().__init__(target, step, options)
        self._client: Http2Client | None = None
        self._damages = itertools.cycle(_MALFORMED)
        self._stages = itertools.cycle(
            (self._at_once, self._before_body, self._in_body, self._in_handler, self._in_reply)
        )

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
        stream = client.start(next(self._damages)(client.fields(fresh(self.requests[0]))), ends=True)
        client.read_until(lambda: stream.is_over)
        client.await_server()

    def _reset(self, client: Http2Client, count: int) -> None:
        streams = [stage(client) for stage in itertools.islice(self._stages, count)]
        client.await_server()
        for stream, awaits_reply in streams:
            if not awaits_reply:
                client.cancel(stream)
        replying = [stream for stream, awaits_reply in streams if awaits_reply]
        client.read_until(lambda: all(stream.head or stream.is_over for stream in replying))
        for stream in replying:
            client.cancel(stream)
        client.await_server()
        if not replying:
            # A handler that overlooks the reset runs on. Outpacing it would fill the connection with streams.
            pause(self.latency)

    # Each stage starts a stream, and says whether to await the head of its reply before the reset.

    def _at_once(self, client: Http2Client) -> tuple[Stream, bool]:
        stream = client.begin(fresh(self.requests[0]))
        client.cancel(stream)
        return stream, False

    def _before_body(self, client: Http2Client) -> tuple[Stream, bool]:
        return client.begin(fresh(self.step.path_workload.with_body()), body_bytes=0), False

    def _in_body(self, client: Http2Client) -> tuple[Stream, bool]:
        request = fresh(self.step.path_workload.with_body())
        return client.begin(request, body_bytes=len(request.body) // 2), False

    def _in_handler(self, client: Http2Client) -> tuple[Stream, bool]:
        return client.begin(fresh(self.requests[0])), False

    def _in_reply(self, client: Http2Client) -> tuple[Stream, bool]:
        return client.begin(fresh(self.requests[0])), True

    def close(self) -> None:
        if self._client:
            self._client.close()
            self._client = None
