"""Reading responses, one or many at once, at a chosen pace and within limits."""

from __future__ import annotations

import select
import socket
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from proberlib.traffic.request import MAX_RESPONSE_BYTES, Response

# A response that keeps trickling in gets this many timeouts in all.
TIMEOUTS_PER_RESPONSE = 8


class ReadPace(NamedTuple):
    """Read at most `size` bytes at a time, and wait `ms` after each read that came back full."""

    size: int = 65536
    ms: int = 0


FULL_SPEED = ReadPace()


class Reader:
    """One response on its way in. Make it as writing ends, since its clocks start then.

    It reads until the peer closes or resets, or until `find_end` gives the response's length.
    """

    def __init__(
        self,
        sock: socket.socket,
        timeout: float,
        pace: ReadPace = FULL_SPEED,
        find_end: Callable[[bytearray], int | None] | None = None,
    ) -> None:
        self.sock = sock
        self.done = False
        self.error: OSError | None = None
        self.closed_after: float | None = None
        self._timeout = timeout
        self._pace = pace
        self._find_end = find_end
        self._data = bytearray()
        self._began = self.resume_at = time.monotonic()
        self._deadline = self._began + TIMEOUTS_PER_RESPONSE * timeout

    @property
    def response(self) -> Response:
        return Response(bytes(self._data))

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
            if self._find_end:
                raise ConnectionError(f"the server closed after {len(self._data)} bytes, before a whole response")
            return

        self._data += data
        if len(self._data) > MAX_RESPONSE_BYTES:
            raise OSError(f"the response is longer than {MAX_RESPONSE_BYTES >> 20} MiB")
        if self._find_end and (end := self._find_end(self._data)) is not None:
            del self._data[end:]
            self.done = True
        wait = self._pace.ms / 1000 if len(data) == self._pace.size else 0
        self.resume_at = now + wait
        self._deadline += wait


def read_together(readers: Sequence[Reader]) -> None:
    """Run every reader to its end. What went wrong for one is in its `error`."""
    while active := [reader for reader in readers if not reader.done]:
        now = time.monotonic()
        awake = [reader for reader in active if reader.resume_at <= now]
        buffered = [reader for reader in awake if reader.has_buffered]
        poller = select.poll()
        for reader in awake:
            poller.register(reader.sock, select.POLLIN)
        wake_at = min(reader.give_up_at if reader.resume_at <= now else reader.resume_at for reader in active)
        ready = dict(poller.poll(0 if buffered else max(wake_at - now, 0) * 1000))
        # `now` is from before the poll: only a look begun after the deadline may give up.
        for reader in awake:
            reader.advance(reader.sock.fileno() in ready or reader in buffered, now)


def watch_idle(sock: socket.socket, seconds: float) -> str | None:
    """What the peer did within `seconds`, or None if it did nothing."""
    sock.settimeout(seconds)
    try:
        return "sent data" if sock.recv(1) else "closed the connection"
    except TimeoutError:
        return None
    except ConnectionResetError:
        return "reset the connection"
