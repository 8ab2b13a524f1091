"""One connection to the server, in the protocol of its listener."""

from __future__ import annotations

import socket
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Literal

from proberlib.traffic.connection import reset
from proberlib.traffic.http1 import ResponseParser
from proberlib.traffic.reading import Reader, ReadPace, Until, read_response, read_together
from proberlib.traffic.request import NO_STATUS, SESSION_STATUS, Request, Response

# nginx logs a request and frees it just after it answers. If it never does, we wait only this long.
CLOSE_SECONDS = 0.2

_LOOK_SECONDS = 0.0001
_PIECE_BYTES = 16 << 10

Cut = Literal["head", "body"]


class Client(ABC):
    """If the connection breaks, the response is partial or has status -1. Only silence raises, with TimeoutError."""

    def __init__(self, sock: socket.socket, timeout: float, host: str | None) -> None:
        self.sock = sock
        self.timeout = timeout
        self.host = host
        self._rest = b""
        self.is_reusable = True
        """Whether another request may follow the one that was last answered."""

    @abstractmethod
    def send(self, request: Request, *, keep_alive: bool = False, cut: Cut | None = None) -> None:
        """With `cut`, stop halfway through that part of the request."""

    def prepare_to_last(self) -> None:  # noqa: B027
        """For a connection that is open when the gauges are read: have the server set up all that it keeps for one."""

    def send_rest(self) -> None:
        """Finish a request that was cut."""
        self.write(self._rest)
        self._rest = b""

    @abstractmethod
    def receive(self, patience: float | None = None) -> Response:
        """Raises TimeoutError after `patience` seconds of silence, by default the timeout. It may be called again."""

    @property
    @abstractmethod
    def response(self) -> Response:
        """As much as has been received of the answer to the last request."""

    @property
    def status(self) -> int:
        return self.response.status

    @property
    @abstractmethod
    def defect(self) -> str | None:
        """What would be wrong with that answer, if no more of it came."""

    @abstractmethod
    def await_close(self) -> None:
        """Give the server a moment to finish with the connection."""

    def write(self, data: bytes) -> None:
        self.sock.settimeout(self.timeout)
        # nginx may answer and close before it has read a large body.
        with unless_broken():
            self.sock.sendall(data)

    def half_close(self) -> None:
        """Tell the server that nothing more will be sent. Its replies can still be read."""
        # The shutdown of a TLS socket would also drop its TLS layer.
        with suppress(OSError):
            socket.socket.shutdown(self.sock, socket.SHUT_WR)

    def close(self) -> None:
        self.sock.close()

    def reset(self) -> None:
        reset(self.sock)


@contextmanager
def unless_broken() -> Iterator[None]:
    """Ignore every way in which a connection can break, TLS's included, but not a timeout."""
    try:
        yield
    except TimeoutError:
        raise
    except OSError:
        pass


@lru_cache(maxsize=4)
def _as_http1(request: Request, default_host: str | None, keep_alive: bool) -> bytes:
    """Most requests are sent thousands of times in a row."""
    return request._replace(host=request.host or default_host).http1(keep_alive=keep_alive)


class Http1Client(Client):
    def __init__(self, sock: socket.socket, timeout: float, host: str | None) -> None:
        super().__init__(sock, timeout, host)
        self.parser = ResponseParser()

    def encode(self, request: Request, keep_alive: bool) -> bytes:
        return _as_http1(request, self.host, keep_alive)

    def send(self, request: Request, *, keep_alive: bool = False, cut: Cut | None = None) -> None:
        data = self.encode(request, keep_alive)
        self.parser = ResponseParser(request.method)
        body_start = len(data) - len(request.body)
        if cut is None:
            end = len(data)
        elif cut == "body" and request.body:
            end = body_start + len(request.body) // 2
        else:
            # Stop before the blank line or, in a message that has none, after the first byte.
            end = max(1, body_start - 4)
        self._rest = data[end:]
        self.write(data[:end])

    def expect_reply(self, method: str) -> None:
        """Begin the reply to a request that went out through `write`. It may have come with the reply before it."""
        early = self.parser.surplus
        self.parser = ResponseParser(method)
        self.parser.feed(early)

    def receive(self, patience: float | None = None) -> Response:
        with unless_broken():
            read_response(self.sock, patience or self.timeout, self.parser)
        self.is_reusable = self.parser.keeps_alive
        return self.response

    @property
    def response(self) -> Response:
        return self.parser.response

    def receive_surplus(self) -> bytes:
        """What the server has sent past the end of its reply by now."""
        read_together([Reader(self.sock, _LOOK_SECONDS, self.parser, until="close", enough=self.parser.received + 1)])
        return self.parser.surplus

    def receive_some(self, count: int, patience: float) -> None:
        """Until that many bytes have arrived in all, or the reply has ended. Raises TimeoutError."""
        reader = Reader(self.sock, patience, self.parser, pace=ReadPace(_PIECE_BYTES), enough=count)
        read_together([reader])
        if isinstance(reader.error, TimeoutError):
            raise reader.error

    @property
    def defect(self) -> str | None:
        return self.parser.defect

    def await_close(self) -> None:
        read_together([Reader(self.sock, CLOSE_SECONDS, self.parser, until="close")])


class StreamClient(Http1Client):
    """A session of `stream {}`. The message is the request's body or, without one, the request itself.

    An echo is read to its end, and so is an HTTP response. Any other reply is the first bytes that arrive.
    """

    _message = b""

    def encode(self, request: Request, keep_alive: bool) -> bytes:
        self._message = request.raw or request.body or super().encode(request, keep_alive)
        return self._message

    def receive(self, patience: float | None = None) -> Response:
        self.sock.settimeout(patience or self.timeout)
        self.is_reusable = False
        with unless_broken():
            while data := self.sock.recv(65536):
                self.parser.feed(data)
                reply = self.response.raw
                if reply.startswith(b"HTTP/") and not self.parser.complete:
                    return super().receive(patience)
                if reply == self._message or not self._message.startswith(reply):
                    self.is_reusable = self.parser.keeps_alive or not reply.startswith(b"HTTP/")
                    break
        return self.response

    @property
    def status(self) -> int:
        if self.response.raw and self.response.status == NO_STATUS:
            return SESSION_STATUS
        return self.response.status

    def await_close(self) -> None:
        # A session lasts until one side ends it.
        self.half_close()
        super().await_close()


def receive_together(clients: Sequence[Http1Client], patience: float, *, until_close: bool = False) -> None:
    """Read the next response of each client. They all wait at the same time, so silence costs `patience` only once.

    Raises TimeoutError if one fell silent, after the others have been read.
    """
    until: Until = "close" if until_close else "end"
    readers = [Reader(client.sock, patience, client.parser, until=until) for client in clients]
    read_together(readers)
    for reader in readers:
        if isinstance(reader.error, TimeoutError):
            raise reader.error
