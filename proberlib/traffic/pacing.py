"""Writing a request slowly."""

from __future__ import annotations

import math
import socket
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

from proberlib.traffic.chunks import BadFraming, chunk_at, is_whole
from proberlib.waiting import pause

_SMALLEST_CHUNK = len(b"0\r\n\r\n")


class WritePace(NamedTuple):
    """From `offset` to the next WritePace, the request goes out in pieces, with `ms` of sleep before each."""

    offset: int
    ms: int
    piece: int | Literal["chunk", "all"] = "all"


def _spans(paces: Sequence[WritePace], length: int) -> Iterator[tuple[WritePace, int]]:
    reached = [pace for pace in paces if pace.offset <= length]
    return zip([WritePace(0, 0), *reached], [*(pace.offset for pace in reached), length], strict=True)


def longest_stall_ms(paces: Sequence[WritePace], length: int) -> int:
    """The most that writing `length` bytes can sleep, whatever they are."""
    total = 0
    for pace, end in _spans(paces, length):
        size = _SMALLEST_CHUNK if pace.piece == "chunk" else pace.piece
        writes = 1 if size == "all" else math.ceil((end - pace.offset) / size)
        total += pace.ms * max(1, writes)
    return total


def pieces(request: bytes, paces: Sequence[WritePace]) -> Iterator[tuple[int, bytes]]:
    """Each write, with the milliseconds to sleep before it."""
    for pace, end in _spans(paces, len(request)):
        span = request[pace.offset : end]
        start = 0
        while True:
            stop = _piece_end(span, start, pace)
            yield pace.ms, span[start:stop]
            if (start := stop) >= len(span):
                break


def _piece_end(span: bytes, start: int, pace: WritePace) -> int:
    if isinstance(pace.piece, int):
        return start + pace.piece
    with suppress(BadFraming):
        if pace.piece == "chunk" and (chunk := chunk_at(span, start)) and is_whole(span, chunk):
            return chunk.end
    return len(span)


def write_paced(sock: socket.socket, request: bytes, paces: Sequence[WritePace], timeout: float) -> None:
    """Raises OSError, as when the peer takes no byte for `timeout` seconds."""
    sock.settimeout(timeout)
    for ms, piece in pieces(request, paces):
        if ms:
            pause(ms / 1000)
        # Not sendall, whose timeout would cover the whole of a large piece.
        unsent = memoryview(piece)
        while unsent:
            unsent = unsent[sock.send(unsent[: 1 << 20]) :]
