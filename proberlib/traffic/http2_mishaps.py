"""What an HTTP/2 client can do wrong: send headers that are not allowed, and reset a stream at any stage."""

from __future__ import annotations

from collections.abc import Iterable
from enum import Enum
from typing import TYPE_CHECKING, NamedTuple

from proberlib.traffic.request import Request

if TYPE_CHECKING:
    from proberlib.traffic.http2 import Fields, Http2Client


class Malformation(NamedTuple):
    name: str
    before: tuple[tuple[bytes, bytes], ...] = ()
    after: tuple[tuple[bytes, bytes], ...] = ()
    without: bytes = b""

    def applied_to(self, fields: Fields) -> Fields:
        return [*self.before, *(field for field in fields if field[0] != self.without), *self.after]


MALFORMATIONS = (
    Malformation("upper-case", after=((b"Upper-Case", b"1"),)),
    Malformation("line-break", after=((b"line", b"break\r\nx: 1"),)),
    Malformation("unknown-pseudo-header", after=((b":unknown", b"1"),)),
    Malformation("bad-length", after=((b"content-length", b"none"),)),
    Malformation("two-lengths", after=((b"content-length", b"1"), (b"content-length", b"2"))),
    Malformation("two-methods", before=((b":method", b"GET"),)),
    Malformation("no-path", without=b":path"),
)


class StreamStage(Enum):
    """How far a stream has come when the client resets it."""

    AT_ONCE = "at-once"
    BEFORE_BODY = "before-body"
    IN_BODY = "in-body"
    IN_HANDLER = "in-handler"
    IN_REPLY = "in-reply"

    @property
    def needs_body(self) -> bool:
        return self in (StreamStage.BEFORE_BODY, StreamStage.IN_BODY)


def reset_streams(client: Http2Client, plan: Iterable[tuple[StreamStage, Request]]) -> None:
    """The client must refuse bodies, or a short reply would be over before its reset. Raises TimeoutError."""
    early, replying = [], []
    for stage, request in plan:
        if stage is StreamStage.BEFORE_BODY:
            stream = client.begin(request, body_bytes=0)
        elif stage is StreamStage.IN_BODY:
            stream = client.begin(request, body_bytes=len(request.content) // 2)
        else:
            stream = client.begin(request)
        if stage is StreamStage.AT_ONCE:
            client.cancel(stream)
        elif stage is StreamStage.IN_REPLY:
            replying.append(stream)
        else:
            early.append(stream)
    client.await_server()
    for stream in early:
        client.cancel(stream)
    client.read_until(lambda: all(stream.head or stream.is_over for stream in replying))
    for stream in replying:
        client.cancel(stream)
    client.await_server()
