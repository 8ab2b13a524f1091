"""Reading responses, one or many at once, at a chosen pace and within limits."""

from __future__ import annotations

import math
import select
import socket
import time
from collections.abc import Sequence
from typing import Literal, NamedTuple

from proberlib.traffic.chunks import BadFraming
from proberlib.traffic.http1 import ResponseParser
from proberlib.traffic.request import Response

# A response that keeps trickling in gets this many timeouts in all.
TIMEOUTS_PER_RESPONSE = 8

Until = Literal["end", "framed end", "close"]


class ReadPace(NamedTuple):
    """Read at most `size` bytes at a time, and wait `ms` after each read that came back full."""

    size: int = 65536
    ms: int = 0


FULL_SPEED = ReadPace()


class Reader:
    """One response on its way in. Make it as writing ends, since its clocks start then.

    A close or a reset always ends it. `until` says what else does:
    "end": the response's own end, if it has one, since a server may answer and never close;
    "framed end": the same, but a response that has none, or is cut short, is an error;
    "close": nothing.
    With `enough`, it also stops once that many bytes have arrived.
    """

    def __init__(
        self,
        sock: socket.socket,
        timeout: float,
        parser: ResponseParser,
        *,
        until: Until = "end",
        pace: ReadPace = FULL_SPEED,
        most_bytes: int | None = None,
        enough: float = math.inf,
    ) -> None:
        self.sock = sock
        self.parser = parser
        self.done = parser.complete and until != "close"
        self.error: OSError | None = None
        self.closed_after: float | None = None
        self._timeout = timeout
        self._pace = pace
        self._until = until
        self._most_bytes = most_bytes
        self._enough = enough
        self._began = self.resume_at = time.monotonic()
        self._deadline = self._began + TIMEOUTS_PER_RESPONSE * timeout

    @property
    def response(self) -> Response:
        response, surplus = self.parser.response, len(self.parser.surplus)
        if surplus and self._until == "framed end":
            return response._replace(raw=response.raw[:-surplus])
        return response

    @property
    def give_up_at(self) -> float:
        return min(self.resume_at + self._timeout, self._deadline)

    @property
    def has_buffered(self) -> bool:
        """TLS keeps the rest of a record, which polling cannot see."""
        return hasattr(self.sock, "pending") and bool(self.sock.pending())

    def advance(self, readable: bool, polled_at: float) -> None:
        try:
            if readable:
                self._read()
            if not self.done and polled_at >= self.give_up_at:
                if polled_at >= self._deadline:
                    limit = TIMEOUTS_PER_RESPONSE * self._timeout
                    raise TimeoutError(f"the response was still arriving after {limit * 1000:g} ms")
                raise TimeoutError(f"no data and no close for {self._timeout * 1000:g} ms")
        except OSError as error:
            self.done, self.error = True, error

    def _read(self) -> None:
        # Readable bytes may be a TLS session ticket or part of a record, so even this read can block.
        self.sock.settimeout(0.001)
        try:
            data = self.sock.recv(self._pace.size)
        except TimeoutError:
            return
        except ConnectionResetError:
            data = b""
        now = time.monotonic()
        if not data:
            self.done, self.closed_after = True, now - self._began
            if self._until == "framed end":
                raise ConnectionError(f"the server closed after {self.parser.received} bytes, before a whole response")
            return

        self.parser.feed(data)
        if self._most_bytes and self.parser.received > self._most_bytes:
            raise OSError(f"the response is longer than {self._most_bytes >> 20} MiB")
        if self._until == "framed end" and self.parser.unframed:
            raise BadFraming(self.parser.unframed)
        self.done = (self.parser.complete and self._until != "close") or self.parser.received >= self._enough
        self.resume_at = now
        if len(data) == self._pace.size:
            self.resume_at += self._pace.ms / 1000
            self._deadline += self._pace.ms / 1000


def read_together(readers: Sequence[Reader]) -> None:
    """Run every reader to its end. What went wrong for one is in its `error`."""
    while active := [reader for reader in readers if not reader.done]:
        now = time.monotonic()
        awake = [reader for reader in active if reader.resume_at <= now]
        buffered = [reader for reader in awake if reader.has_buffered]
        poller = select.poll()
        for reader in awake:
            poller.register(reader.sock, select.POLLIN)
        resumes = [reader.resume_at for reader in active if reader.resume_at > now]
        wake_at = now if buffered else min(resumes + [reader.give_up_at for reader in awake])
        ready = dict(poller.poll(max(wake_at - now, 0) * 1000))
        # `now` is from before the poll, so a reader gives up only after a poll that began past its deadline.
        for reader in awake:
            reader.advance(reader.sock.fileno() in ready or reader in buffered, now)


def read_response(sock: socket.socket, timeout: float, parser: ResponseParser | None = None) -> Response:
    """The next response, or as much as came before a close. Raises TimeoutError after `timeout` seconds of silence."""
    reader = Reader(sock, timeout, parser or ResponseParser())
    read_together([reader])
    sock.settimeout(timeout)
    if isinstance(reader.error, TimeoutError):
        raise TimeoutError(f"timed out: {reader.error}")
    if reader.error:
        raise reader.error
    return reader.response


def watch_idle(sock: socket.socket, seconds: float) -> str | None:
    """What the peer did within `seconds`, or None if it did nothing."""
    sock.settimeout(seconds)
    try:
        return "sent data" if sock.recv(1) else "closed the connection"
    except TimeoutError:
        return None
    except ConnectionResetError:
        return "reset the connection"
