"""HTTP's chunked framing."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

_SIZE_LINE = re.compile(rb"0*([0-9A-Fa-f]{1,16})(?:[ \t]*;[^\r\n]*)?")


class BadFraming(OSError):
    """The bytes do not say, or say wrongly, where a body ends."""


class Chunk(NamedTuple):
    start: int
    """Where its data begins."""
    size: int

    @property
    def end(self) -> int:
        """Just past the CRLF that follows its data."""
        return self.start + self.size + 2


def chunk_size(line: bytes) -> int:
    size = line.endswith(b"\r\n") and _SIZE_LINE.fullmatch(line[:-2])
    if not size:
        raise BadFraming(f"{line[:40]!r} is not a chunk's size line")
    return int(size[1], 16)


def chunk_at(data: bytes | bytearray, offset: int) -> Chunk | None:
    """None if `data` ends too soon. The zero chunk needs only its size line, since trailers may follow it."""
    line_end = data.find(b"\n", offset)
    if line_end < 0:
        return None
    chunk = Chunk(line_end + 1, chunk_size(bytes(data[offset : line_end + 1])))
    if chunk.size and len(data) < chunk.end:
        return None
    if chunk.size and not is_whole(data, chunk):
        raise BadFraming(f"no CRLF follows a chunk of {chunk.size} bytes")
    return chunk


def is_whole(data: bytes | bytearray, chunk: Chunk) -> bool:
    return data[chunk.end - 2 : chunk.end] == b"\r\n"


def chunk_data(body: bytes) -> Iterator[bytes]:
    """The data of each chunk, up to the zero chunk. Raises BadFraming."""
    offset = 0
    while chunk := chunk_at(body, offset):
        if not chunk.size:
            return
        yield body[chunk.start : chunk.start + chunk.size]
        offset = chunk.end
    raise BadFraming("the body ends before its zero chunk")


def chunked(data: bytes, size: int) -> bytes:
    """In chunks of that size, with the zero chunk after them."""
    pieces = (data[start : start + size] for start in range(0, len(data), size))
    return b"".join([b"%x\r\n%s\r\n" % (len(piece), piece) for piece in pieces]) + b"0\r\n\r\n"


def dechunk(body: bytes) -> bytes:
    return b"".join(chunk_data(body))
