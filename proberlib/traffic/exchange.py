"""Exact bytes to send on one connection, and the replies that they are meant to get."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from proberlib.traffic.request import Request


class Piece(NamedTuple):
    data: bytes
    delay: float = 0.0
    """Seconds to wait before it is sent."""


class Expected(NamedTuple):
    statuses: frozenset[int]
    """If NO_STATUS is among them, the server may also send no reply."""
    method: str = "GET"
    complaint: Callable[[bytes], str | None] | None = None
    """Given a reply's body, says what in it shows that the code meant did not run."""


class Exchange(NamedTuple):
    pieces: tuple[Piece, ...]
    replies: tuple[Expected, ...]
    """One for each pipelined request."""
    timeout: float
    may_give_up: bool = False
    """The client leaves after `timeout` seconds of silence, and that is no error."""
    half_closes: bool = False
    goes_alone: bool = False
    """It leads to a server that was written for one client at a time."""
    may_miss_upstream: bool = False
    """nginx is expected to connect to an address at which nothing listens."""
    stream_port: int | None = None
    """If set, the exchange is a `stream {}` session on this port. All that arrives before the close is one reply."""
    prepare: Callable[[], None] | None = None
    """Called each time before it is sent."""
    http2: Request | None = None
    """If set, this goes over HTTP/2 in place of the pieces."""

    @property
    def data(self) -> bytes:
        return b"".join(piece.data for piece in self.pieces)
