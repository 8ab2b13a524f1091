"""Asking the server, in the protocol of its listener."""

from __future__ import annotations

import socket
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from proberlib.traffic.connection import Endpoint
from proberlib.traffic.http1 import ResponseParser
from proberlib.traffic.reading import Reader, read_response, read_together
from proberlib.traffic.request import Request, Response

# nginx logs a request and frees it just after it answers. A request that it never finalizes costs this much.
_CLOSE_SECONDS = 0.2


class Reply(NamedTuple):
    status: int
    keeps_alive: bool


def exchange(socks: Sequence[socket.socket], request: bytes, timeout: float) -> list[Reply]:
    """A connection that breaks gives status -1. Only silence is an error: TimeoutError."""
    for sock in socks:
        sock.settimeout(timeout)
        # nginx may answer and close before it has read a large body.
        with suppress(ConnectionError):
            sock.sendall(request)
    readers = [Reader(sock, timeout, ResponseParser(request.partition(b" ")[0].decode())) for sock in socks]
    read_together(readers)
    for reader in readers:
        if isinstance(reader.error, TimeoutError):
            raise reader.error
    return [Reply(reader.response.status, reader.parser.keeps_alive) for reader in readers]


def fetch(endpoint: Endpoint, path: str, timeout: float, *, source: str | None = None) -> Response:
    """GET `path` on a connection of its own. Raises OSError if the server cannot be reached or falls silent."""
    request, parser = Request.checked(path, host=endpoint.server_name), ResponseParser()
    with endpoint.connect(timeout, source=source) as sock:
        sock.sendall(request.http1())
        read_response(sock, timeout, parser)
        read_together([Reader(sock, _CLOSE_SECONDS, parser, until="close")])
        return parser.response
