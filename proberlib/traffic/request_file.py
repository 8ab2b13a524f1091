"""Reads a raw HTTP request from a file, as an editor saved it."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

from proberlib.errors import UsageError
from proberlib.text import read_up_to

MAX_REQUEST_BYTES = 16 << 20
_EMPTY_LINE = re.compile(rb"\r?\n[ \t]*\r?\n|\r[ \t]*\r(?!\n)")
_REQUEST_LINE = re.compile(rb"([A-Za-z_-]+)[ \t]+(\S+)[ \t]+(HTTP/1\.[01])")


class RawRequest(NamedTuple):
    name: str
    target: str
    data: bytes


def read_request(path: Path) -> RawRequest:
    """The head may have any line ends. The body goes out as it is, and must agree with its Content-Length."""
    data = read_up_to(path, MAX_REQUEST_BYTES)
    head, *rest = _EMPTY_LINE.split(data.lstrip(), maxsplit=1)
    first, *fields = [line.strip() for line in head.strip().splitlines()] or [b""]
    line = _REQUEST_LINE.fullmatch(first)
    if not line:
        hint = "; save it as UTF-8" if b"\0" in first else ""
        raise UsageError(f"{path}:1: want a request line such as `GET / HTTP/1.1`, not {first[:60]!r}{hint}")
    for field in fields:
        if not re.match(rb"[!-9;-~]+:", field):
            raise UsageError(f"{path}: {field[:60]!r} is no header; the body must come after an empty line")

    headers = {name.lower(): value.strip() for name, _, value in (field.partition(b":") for field in fields)}
    body = b"".join(rest)
    if line[3] == b"HTTP/1.1" and b"host" not in headers:
        raise UsageError(f"{path}: an HTTP/1.1 request needs a Host header before the first empty line")
    if b"content-length" in headers:
        body = _fitted(path, body, headers[b"content-length"])
    elif b"transfer-encoding" in headers:
        if not re.search(rb"(?:^|\n)0+(?:;[^\n]*)?\r?\n(?:[^\n]+\n)*\r?\n$", body):
            raise UsageError(f"{path}: the chunked body must end with a chunk of size 0 and an empty line")
    elif body.strip():
        fields.append(b"Content-Length: %d" % len(body))
    else:
        body = b""
    request = b"\r\n".join([b" ".join(line.groups()), *fields, b"", body])
    return RawRequest(path.name, line[2].decode(errors="surrogateescape"), request)


def _fitted(path: Path, body: bytes, declared: bytes) -> bytes:
    """An editor adds a last newline, and may have changed the line ends since the length was counted."""
    if not re.fullmatch(rb"[0-9]{1,15}", declared):
        raise UsageError(f"{path}: Content-Length {declared[:30]!r} is not a number")
    length, unix = int(declared), body.replace(b"\r\n", b"\n")
    candidates = (body, unix, unix.replace(b"\n", b"\r\n"))
    for fits in (lambda text: len(text) == length, lambda text: len(text) > length and text[length:].isspace()):
        for candidate in filter(fits, candidates):
            return candidate[:length]
    raise UsageError(f"{path}: Content-Length is {length}, but the body has {len(body)} bytes; mend or drop the header")
