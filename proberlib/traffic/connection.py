"""Opening, and abruptly closing, connections to the server under test."""

from __future__ import annotations

import socket
import struct
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import ssl


class Endpoint(NamedTuple):
    host: str
    port: int
    tls: bool = False
    curve: str | None = None

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"

    def connect(self, timeout: float, *, source: str | None = None, rcvbuf: int | None = None) -> socket.socket:
        """A connected socket, past the handshake if this is a TLS endpoint. Raises OSError."""
        return self.secure(self.connect_tcp(timeout, source=source, rcvbuf=rcvbuf))

    def connect_tcp(self, timeout: float, *, source: str | None = None, rcvbuf: int | None = None) -> socket.socket:
        """A socket that has sent nothing. It may still sit in the backlog, unseen by the server."""
        sock = socket.socket(socket.AF_INET6 if ":" in self.host else socket.AF_INET)
        try:
            sock.settimeout(timeout)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if rcvbuf is not None:
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, rcvbuf)
            if source is not None:
                sock.bind((source, 0))
            sock.connect((self.host, self.port))
        except BaseException:
            sock.close()
            raise
        return sock

    def secure(self, sock: socket.socket) -> socket.socket:
        """Shake hands on `sock` if this is a TLS endpoint."""
        return _tls_context(self.curve).wrap_socket(sock) if self.tls else sock

    def with_quick_handshakes(self, timeout: float) -> Endpoint:
        """For thousands of connections: P-256 if the server takes it, since P-384 costs five times as much."""
        if self.tls:
            with suppress(OSError), (quick := self._replace(curve="prime256v1")).connect(timeout):
                return quick
        return self

    def is_listening(self, timeout: float = 1.0) -> bool:
        try:
            self.connect_tcp(timeout).close()
        except OSError:
            return False
        return True


@cache
def _tls_context(curve: str | None) -> ssl.SSLContext:
    import ssl

    # The peer is a test server with a throwaway certificate.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    if curve:
        context.set_ecdh_curve(curve)
    return context


def reset(sock: socket.socket) -> None:
    """Close with a RST, as a client that crashed or gave up does."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    sock.close()
