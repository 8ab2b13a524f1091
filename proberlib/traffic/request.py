"""One request on a connection of its own, read until the server closes."""

from __future__ import annotations

import socket
import time
from typing import NamedTuple

from proberlib.errors import UsageError
from proberlib.traffic.connection import Endpoint

NO_STATUS = -1
MAX_RESPONSE_BYTES = 8 << 20


class Response(NamedTuple):
    """A response exactly as it arrived."""

    raw: bytes

    @property
    def status(self) -> int:
        """The status code, or -1 without a valid status line."""
        version, _, rest = self.raw[:64].partition(b" ")
        major, _, minor = version.removeprefix(b"HTTP/").partition(b".")
        well_formed = version.startswith(b"HTTP/") and major.isdigit() and minor.isdigit()
        if well_formed and len(rest) >= 3 and rest[:3].isdigit() and rest[3:4] in (b" ", b"\r", b""):
            return int(rest[:3])
        return NO_STATUS

    @property
    def head(self) -> bytes | None:
        """The status line and headers, or None if they never ended."""
        head, separator, _ = self.raw.partition(b"\r\n\r\n")
        return head if separator else None

    @property
    def body(self) -> bytes:
        return self.raw.partition(b"\r\n\r\n")[2]


def build_request(
    path: str, *, method: str = "GET", body: bytes = b"", keep_alive: bool = False, compressed: bool = False
) -> bytes:
    if not path or any(character <= " " for character in path):
        raise UsageError(f"the path {path!r} is empty or holds a blank or a control character; write a blank as %20")
    head = f"{method} {path} HTTP/1.1\r\nHost: prober\r\nConnection: {'keep-alive' if keep_alive else 'close'}\r\n"
    if compressed:
        head += "Accept-Encoding: gzip, deflate, br, zstd\r\n"
    if body:
        head += f"Content-Length: {len(body)}\r\n"
    return head.encode(errors="surrogateescape") + b"\r\n" + body


def read_to_close(sock: socket.socket, timeout: float) -> Response:
    """Read everything within `timeout` seconds in all, keeping the first 8 MiB. A reset counts as the end."""
    deadline = time.monotonic() + timeout
    kept = bytearray()
    while (remaining := deadline - time.monotonic()) > 0:
        sock.settimeout(remaining)
        try:
            data = sock.recv(65536)
        except ConnectionResetError:
            data = b""
        if not data:
            return Response(bytes(kept))
        kept += data[: MAX_RESPONSE_BYTES - len(kept)]
    raise TimeoutError("timed out")


def fetch(endpoint: Endpoint, path: str, timeout: float, *, source: str | None = None) -> Response:
    """GET `path`. Raises OSError if the server cannot be reached or does not finish in time."""
    request = build_request(path)
    with endpoint.connect(timeout, source=source) as sock:
        sock.sendall(request)
        return read_to_close(sock, timeout)
