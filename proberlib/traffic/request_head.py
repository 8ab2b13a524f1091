"""The one parser of an HTTP/1 request's head.

It refuses nothing, because a test may send a malformed request on purpose. A caller that needs a valid request checks
the parts itself.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from proberlib.syntax import as_text
from proberlib.traffic.chunks import BadFraming, chunk_at
from proberlib.traffic.request import Request

_EMPTY_LINE = re.compile(rb"\r?\n[ \t]*\r?\n|\r[ \t]*\r(?!\n)")
_REQUEST_LINE = re.compile(rb"[A-Za-z_-]+[ \t]+\S+[ \t]+HTTP/1\.[01]")


class Head(NamedTuple):
    """The lines before the body, without their line ends or the blanks around them."""

    request_line: bytes
    header_lines: tuple[bytes, ...]

    @property
    def has_valid_request_line(self) -> bool:
        return _REQUEST_LINE.fullmatch(self.request_line) is not None

    @property
    def request(self) -> Request:
        """What the head asks for. The Host header becomes the request's `host`, and a missing word is empty."""
        method, target, *_ = [*self.request_line.split(), b"", b""]
        fields = (line.partition(b":") for line in self.header_lines)
        headers = tuple((as_text(name), as_text(value.strip())) for name, _, value in fields)
        request = Request(as_text(target), as_text(method), headers)
        return request._replace(host=request.header("Host") or None).without("Host")

    @property
    def content_length(self) -> int | None:
        """None if the header is absent, or is not a number."""
        declared = self.request.header("Content-Length") or ""
        return int(declared) if re.fullmatch("[0-9]{1,15}", declared) else None


def split_head(data: bytes) -> tuple[Head, bytes]:
    """The head, which may have any line ends, and all that follows its empty line."""
    head, *rest = _EMPTY_LINE.split(data.lstrip(), maxsplit=1)
    request_line, *header_lines = [line.strip() for line in head.strip().splitlines()] or [b""]
    return Head(request_line, tuple(header_lines)), b"".join(rest)


def pipelined_heads(data: bytes) -> Iterator[Head]:
    """The first head, valid or not, and then that of each valid request that follows on the same connection."""
    head, rest = split_head(data)
    while True:
        yield head
        head, rest = split_head(_after_body(head, rest))
        if not head.has_valid_request_line:
            return


def _after_body(head: Head, data: bytes) -> bytes:
    if not head.request.is_chunked:
        return data[head.content_length or 0 :]
    offset = 0
    with suppress(BadFraming):
        while chunk := chunk_at(data, offset):
            if not chunk.size:
                # Trailers may follow the last chunk's size line, and an empty line ends them.
                return data[chunk.start - 2 :].partition(b"\r\n\r\n")[2]
            offset = chunk.end
    return b""
