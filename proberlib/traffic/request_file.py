"""Reads a raw HTTP request from a file, as an editor saved it."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

from proberlib.errors import UsageError
from proberlib.text import read_up_to
from proberlib.traffic.request import NUMBER, Request
from proberlib.traffic.request_head import Head, split_head

MAX_REQUEST_BYTES = 16 << 20


class RequestFile(NamedTuple):
    name: str
    request: Request


def read_request(path: Path) -> RequestFile:
    """The head may have any line ends. The body goes out as it is, and must agree with its Content-Length."""
    head, body = split_head(read_up_to(path, MAX_REQUEST_BYTES))
    _check(path, head)
    if head.request.header("Content-Length") is not None:
        body = _fitted(path, head, body)
    elif head.request.header("Transfer-Encoding") is not None:
        if not re.search(rb"(?:^|\n)0+(?:;[^\n]*)?\r?\n(?:[^\n]+\n)*\r?\n$", body):
            raise UsageError(f"{path}: the chunked body must end with a chunk of size 0 and an empty line")
    elif body.strip():
        head = head._replace(header_lines=(*head.header_lines, b"Content-Length: %d" % len(body)))
    else:
        body = b""

    raw = b"\r\n".join([b" ".join(head.request_line.split()), *head.header_lines, b"", body])
    request = head.request._replace(body=body)
    if NUMBER.encode() not in raw:
        return RequestFile(path.name, request._replace(raw=raw))
    # The number changes the body's length, so the client frames it afresh.
    return RequestFile(path.name, request.without("Content-Length", "Transfer-Encoding")._replace(body=request.content))


def _check(path: Path, head: Head) -> None:
    line = head.request_line
    if not head.has_valid_request_line:
        hint = "; save it as UTF-8" if b"\0" in line else ""
        raise UsageError(f"{path}:1: want a request line such as `GET / HTTP/1.1`, not {line[:60]!r}{hint}")
    for field in head.header_lines:
        if not re.match(rb"[!-9;-~]+:", field):
            raise UsageError(f"{path}: {field[:60]!r} is no header; the body must come after an empty line")
    if line.endswith(b"HTTP/1.1") and not any(field.lower().startswith(b"host:") for field in head.header_lines):
        raise UsageError(f"{path}: an HTTP/1.1 request needs a Host header before the first empty line")


def _fitted(path: Path, head: Head, body: bytes) -> bytes:
    """An editor adds a last newline, and may have changed the line ends since the length was counted."""
    length = head.content_length
    if length is None:
        raise UsageError(f"{path}: Content-Length {head.request.header('Content-Length')!r:.30} is not a number")
    unix = body.replace(b"\r\n", b"\n")
    candidates = (body, unix, unix.replace(b"\n", b"\r\n"))
    exact = [text for text in candidates if len(text) == length]
    padded = [text for text in candidates if text[length:].isspace()]
    if fitting := exact or padded:
        return fitting[0][:length]
    raise UsageError(f"{path}: Content-Length is {length}, but the body has {len(body)} bytes; mend or drop the header")
