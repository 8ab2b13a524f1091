"""Reads a raw HTTP request from a file, as an editor saved it."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

from proberlib.errors import UsageError
from proberlib.text import read_up_to
from proberlib.traffic.request import NUMBER, Request

MAX_REQUEST_BYTES = 16 << 20
_EMPTY_LINE = re.compile(rb"\r?\n[ \t]*\r?\n|\r[ \t]*\r(?!\n)")
_REQUEST_LINE = re.compile(rb"([A-Za-z_-]+)[ \t]+(\S+)[ \t]+(HTTP/1\.[01])")


class RequestFile(NamedTuple):
    name: str
    request: Request


def read_request(path: Path) -> RequestFile:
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
    raw = b"\r\n".join([b" ".join(line.groups()), *fields, b"", body])
    return RequestFile(path.name, _described(line[1], line[2], fields, body, raw))


def _described(method: bytes, target: bytes, fields: list[bytes], body: bytes, raw: bytes) -> Request:
    def text(data: bytes) -> str:
        return data.strip().decode(errors="surrogateescape")

    def without(*names: str) -> tuple[tuple[str, str], ...]:
        return tuple((name, value) for name, value in headers if name.lower() not in names)

    headers = tuple((text(name), text(value)) for name, _, value in (field.partition(b":") for field in fields))
    whole = Request(text(target), text(method), headers, body, raw=raw)
    request = whole._replace(host=whole.header("Host") or None, headers=without("host"))
    if NUMBER.encode() not in raw:
        return request
    # The number changes the body's length, so the client frames it afresh.
    return request._replace(
        headers=without("host", "content-length", "transfer-encoding"), body=whole.content, raw=None
    )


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
