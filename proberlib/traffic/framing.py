"""Reading exactly one response from a connection that stays open."""

from __future__ import annotations

import socket

from proberlib.traffic.chunks import BadFraming, chunk_at
from proberlib.traffic.reading import Reader, read_together
from proberlib.traffic.request import Response


def read_framed(sock: socket.socket, timeout: float) -> Response:
    """One response; bytes read beyond it are dropped. `timeout` is the longest silence, in seconds.

    Raises OSError if the peer closes early or stalls, or if the response does not say where it ends.
    """
    reader = Reader(sock, timeout, find_end=Framer().find_end)
    read_together([reader])
    sock.settimeout(timeout)
    if reader.error:
        raise reader.error
    return reader.response


class Framer:
    """Finds the end of one response as its bytes arrive, going on each time from where it stopped."""

    def __init__(self) -> None:
        self._offset = 0
        self._step = self._in_head

    def find_end(self, data: bytearray) -> int | None:
        """The response's length, or None until all of it is in `data`. Raises BadFraming."""
        return self._step(data)

    def _past_blank_line(self, data: bytearray) -> int | None:
        found = data.find(b"\r\n\r\n", self._offset)
        self._offset = max(self._offset, len(data) - 3)
        return None if found < 0 else found + 4

    def _in_head(self, data: bytearray) -> int | None:
        if (start := self._past_blank_line(data)) is None:
            return None
        length = _body_length(bytes(data[:start]))
        self._offset = start + (length or 0)
        self._step = self._in_chunks if length is None else self._in_counted_body
        return self._step(data)

    def _in_counted_body(self, data: bytearray) -> int | None:
        return self._offset if len(data) >= self._offset else None

    def _in_chunks(self, data: bytearray) -> int | None:
        while chunk := chunk_at(data, self._offset):
            if not chunk.size:
                # With no trailers, the size line's own CRLF is the first half of the blank line.
                self._offset, self._step = chunk.start - 2, self._past_blank_line
                return self._step(data)
            self._offset = chunk.end
        return None


def _body_length(head: bytes) -> int | None:
    """None for a chunked body."""
    status = Response(head).status
    if 100 <= status < 200 or status in (204, 304):
        return 0
    fields = [line.partition(b":") for line in head.lower().split(b"\r\n")[1:]]
    if any(name == b"transfer-encoding" and b"chunked" in value for name, _, value in fields):
        return None
    lengths = [value.strip(b" \t") for name, _, value in fields if name == b"content-length"]
    if not lengths:
        raise BadFraming("the response has neither Content-Length nor chunked framing")
    for length in lengths:
        if not length.isdigit() or len(length) > 30:
            raise BadFraming(f"Content-Length {length[:40]!r} is not a number")
    if len(set(map(int, lengths))) > 1:
        raise BadFraming("the response has two different Content-Length values")
    return int(lengths[0])
