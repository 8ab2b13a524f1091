"""Exact bytes to send on one connection, and the replies that they are meant to get."""

from __future__ import annotations

import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from proberlib.traffic.http1 import ResponseParser
from proberlib.traffic.reading import Reader, read_together
from proberlib.traffic.request import NO_STATUS
from proberlib.waiting import pause

SESSION_STATUS = 200
"""What nginx logs for a stream session that went well."""


class Piece(NamedTuple):
    data: bytes
    delay: float = 0.0
    """Seconds to wait before it is sent."""


class Expected(NamedTuple):
    statuses: frozenset[int]
    """NO_STATUS among them allows for no reply."""
    method: str = "GET"


class Exchange(NamedTuple):
    pieces: tuple[Piece, ...]
    replies: tuple[Expected, ...]
    """One for each pipelined request."""
    timeout: float
    may_give_up: bool = False
    """The client leaves after `timeout` seconds of silence, and that is no error."""
    half_closes: bool = False
    may_miss_upstream: bool = False
    """It is meant to find no server at an address that nginx connects to."""
    stream_port: int | None = None
    """With this, it is a session on that port, and whatever comes before the close is the one reply."""

    @property
    def data(self) -> bytes:
        return b"".join(piece.data for piece in self.pieces)

    def send(self, socks: Sequence[socket.socket], await_server: Callable[[], object]) -> None:
        """`await_server` returns once the server has read a piece, so that the next arrives on its own."""
        for index, piece in enumerate(self.pieces):
            if index:
                await_server()
            if piece.delay:
                pause(piece.delay)
            for sock in socks:
                # nginx may answer and close before it has read all.
                with suppress(ConnectionError):
                    sock.sendall(piece.data)
        for sock in socks if self.half_closes else ():
            with suppress(OSError):
                sock.shutdown(socket.SHUT_WR)

    def receive(self, socks: Sequence[socket.socket], timeout: float) -> list[list[int]]:
        """For each of `replies`, the status on each connection. Raises TimeoutError."""
        statuses, surplus = [], [b""] * len(socks)
        for reply in self.replies:
            readers = [self._reader(sock, timeout, reply, early) for sock, early in zip(socks, surplus, strict=True)]
            read_together(readers)
            statuses.append([self._status(reader) for reader in readers])
            surplus = [reader.parser.surplus for reader in readers]
        return statuses

    def _reader(self, sock: socket.socket, timeout: float, reply: Expected, early: bytes) -> Reader:
        reader = Reader(sock, timeout, ResponseParser(reply.method), until="close" if self.stream_port else "end")
        if early:
            reader.parser.feed(early)
            reader.done = reader.parser.complete
        return reader

    def _status(self, reader: Reader) -> int:
        if isinstance(reader.error, TimeoutError) and not self.may_give_up:
            raise reader.error
        if self.stream_port:
            return SESSION_STATUS if reader.parser.received else NO_STATUS
        return reader.response.status
