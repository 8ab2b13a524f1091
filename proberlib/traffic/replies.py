"""Sends a request on each of several connections and collects the replies, whatever the server makes of them."""

from __future__ import annotations

import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from proberlib.traffic.chunks import BadFraming
from proberlib.traffic.framing import Framer
from proberlib.traffic.reading import Reader, read_together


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
    readers = [Reader(sock, timeout, find_end=_end_finder(request)) for sock in socks]
    read_together(readers)
    for reader in readers:
        if isinstance(reader.error, TimeoutError):
            raise reader.error
    return [
        Reply(
            reader.response.status,
            not reader.error and b"connection: close" not in (reader.response.head or b"").lower(),
        )
        for reader in readers
    ]


def _end_finder(request: bytes) -> Callable[[bytearray], int | None]:
    """Waiting for the close would hang on a request that is answered but never finalized."""
    framer = Framer()

    def find_end(data: bytearray) -> int | None:
        nonlocal framer
        if data.startswith(b"HTTP/1.1 100") and (blank := data.find(b"\r\n\r\n")) > 0:
            del data[: blank + 4]
            framer = Framer()
        if request.startswith(b"HEAD "):
            return data.find(b"\r\n\r\n") + 4 if b"\r\n\r\n" in data else None
        with suppress(BadFraming):
            return framer.find_end(data)
        return None

    return find_end
