"""Requests and responses as data, whatever protocol carries them."""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

from proberlib.errors import UsageError
from proberlib.traffic.chunks import BadFraming, chunk_data
from proberlib.traffic.connection import DEFAULT_HOST

NO_STATUS = -1
# nginx's name for a client that left before any answer.
CLIENT_LEFT = 499
# What nginx's $status says of a stream session that went well.
SESSION_STATUS = 200
MAX_RESPONSE_BYTES = 8 << 20
NO_REPLY = "the client gets no reply"
NUMBER = "@N@"
TOKEN = r"[!#$%&'*+.^_`|~0-9A-Za-z-]+"


def encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


class Request(NamedTuple):
    """What to ask. A client adds what its protocol needs: the Host, the body's length and `Connection`."""

    path: str = "/"
    method: str = "GET"
    headers: tuple[tuple[str, str], ...] = ()
    body: bytes = b""
    host: str | None = None
    """Also sent as SNI. Without one, the endpoint's server name is used."""
    raw: bytes | None = None
    """The exact bytes for HTTP/1, if they matter. The other fields then describe them."""

    @classmethod
    def checked(
        cls,
        path: str = "/",
        method: str = "GET",
        headers: Iterable[tuple[str, str]] = (),
        body: bytes = b"",
        host: str | None = None,
    ) -> Request:
        """A request from a user's words, in which a Host header names the host. Raises UsageError."""
        fields = []
        for name, value in headers:
            if not re.fullmatch(TOKEN, name.replace(NUMBER, "0")):
                raise UsageError(f"{name!r} is not a header's name")
            if re.search("[\r\n\0]", value):
                raise UsageError(f"the value of the header {name} holds a line break or a NUL")
            if name.lower() == "host":
                host = host or value.strip()
            else:
                fields.append((name, value.strip(" \t")))
        if not re.fullmatch(TOKEN, method.replace(NUMBER, "0")):
            raise UsageError(f"{method!r} is not a method, such as GET or PURGE")
        if not _is_one_word(path):
            raise UsageError(
                f"the path {path!r} is empty or holds a blank or a control character; write a blank as %20"
            )
        if host is not None and not (_is_one_word(host) and "/" not in host):
            raise UsageError(f"{host!r} is not a host name, such as shop.example")
        return cls(path, method, tuple(fields), bytes(body), host)

    def header(self, name: str) -> str | None:
        return next((value for field, value in self.headers if field.lower() == name.lower()), None)

    @property
    def is_chunked(self) -> bool:
        return "chunked" in (self.header("Transfer-Encoding") or "").lower()

    @property
    def content(self) -> bytes:
        """The body without chunked framing."""
        return _whole_chunks(self.body) if self.is_chunked else self.body

    def without(self, *names: str) -> Request:
        """Without these headers, whatever their case."""
        dropped = {name.lower() for name in names}
        return self._replace(headers=tuple(field for field in self.headers if field[0].lower() not in dropped))

    def with_default(self, name: str, value: str) -> Request:
        """With this header, unless the request has its own."""
        if self.header(name) is not None:
            return self
        return self._replace(headers=(*self.headers, (name, value)))

    @property
    def has_a_number(self) -> bool:
        words = " ".join([self.path, self.method, self.host or "", *chain(*self.headers)])
        return NUMBER in words or NUMBER.encode() in self.body

    def numbered(self, number: int) -> Request:
        """With `number` in place of each @N@. Exact bytes stay as they are."""
        if not self.has_a_number:
            return self

        def fill(text: str) -> str:
            return text.replace(NUMBER, str(number))

        body = self.body.replace(NUMBER.encode(), b"%d" % number)
        headers = tuple((fill(name), fill(value)) for name, value in self.headers)
        return Request(fill(self.path), fill(self.method), headers, body, self.host and fill(self.host), self.raw)

    def fields(self) -> list[tuple[bytes, bytes]]:
        """The headers, with the body's length unless they frame it themselves."""
        request = self
        if (self.body or self.method in ("POST", "PUT")) and self.header("Transfer-Encoding") is None:
            request = self.with_default("Content-Length", str(len(self.body)))
        return [(encoded(name), encoded(value)) for name, value in request.headers]

    def http1(self, *, keep_alive: bool = False) -> bytes:
        if self.raw is not None:
            return self.raw
        fields = self.with_default("Connection", "keep-alive" if keep_alive else "close").fields()
        head = encoded(f"{self.method} {self.path} HTTP/1.1\r\nHost: {self.host or DEFAULT_HOST}\r\n")
        return b"".join([head, *(b"%s: %s\r\n" % field for field in fields), b"\r\n", self.body])


def _whole_chunks(body: bytes) -> bytes:
    pieces: list[bytes] = []
    with suppress(BadFraming):
        pieces.extend(chunk_data(body))
    return b"".join(pieces)


def _is_one_word(text: str) -> bool:
    return bool(text) and min(text) > " "


class Response(NamedTuple):
    """A response exactly as it arrived. One that came over HTTP/2 is written out in the form of HTTP/1."""

    raw: bytes
    start: int = 0
    """Where the final response begins, after interim ones such as 103 Early Hints."""

    @property
    def status(self) -> int:
        """The status code, or -1 without a valid status line."""
        return _status_in(self.raw[self.start : self.start + 64])

    @property
    def head(self) -> bytes | None:
        """The status line and headers, or None if they never ended."""
        end = self.raw.find(b"\r\n\r\n", self.start)
        return None if end < 0 else self.raw[self.start : end]

    @property
    def body(self) -> bytes:
        """All that follows the head, with any chunked framing."""
        return self.raw[self.start :].partition(b"\r\n\r\n")[2]

    @property
    def content(self) -> bytes:
        """The body without chunked framing, as far as it is whole."""
        return _whole_chunks(self.body) if self.is_chunked else self.body

    @property
    def is_chunked(self) -> bool:
        return "chunked" in (self.header("transfer-encoding") or "").lower()

    def header(self, name: str) -> str | None:
        """Its value, whatever the name's case. Repeated headers are joined with commas."""
        return _header_in(self.head or b"", name)


# A hunt gets the same reply thousands of times in a row, so these two remember their last answers.


@lru_cache(maxsize=8)
def _status_in(beginning: bytes) -> int:
    version, _, rest = beginning.partition(b" ")
    major, _, minor = version.removeprefix(b"HTTP/").partition(b".")
    well_formed = version.startswith(b"HTTP/") and major.isdigit() and minor.isdigit()
    if well_formed and len(rest) >= 3 and rest[:3].isdigit() and rest[3:4] in (b" ", b"\r", b""):
        return int(rest[:3])
    return NO_STATUS


@lru_cache(maxsize=16)
def _header_in(head: bytes, name: str) -> str | None:
    values = re.findall(rb"(?i)\r\n%s:([^\r]*)" % re.escape(name.encode()), head)
    if not values:
        return None
    return b", ".join(value.strip(b" \t") for value in values).decode("latin-1")


def build_request(path: str, *, keep_alive: bool = False) -> bytes:
    """A plain GET, for a check that writes to the socket itself. Raises UsageError."""
    return Request.checked(path).http1(keep_alive=keep_alive)
