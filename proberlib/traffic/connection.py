"""Opening, and abruptly closing, connections to the server under test."""

from __future__ import annotations

import socket
import struct
from contextlib import suppress
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from proberlib.traffic.tls import Sessions

Protocol = Literal["http1", "http2", "stream"]
DEFAULT_HOST = "prober"
_ETHERNET_SEGMENT, _NARROW_WINDOW = 1400, 16 << 10


class Endpoint(NamedTuple):
    """A listener, and how to talk to it."""

    host: str
    port: int
    tls: bool = False
    curve: str | None = None
    protocols: tuple[Protocol, ...] = ("http1",)
    """All that the listener takes. A client speaks the first."""
    proxy_protocol: bool = False
    server_name: str | None = None
    """Sent as SNI, and as the Host of a request that names none."""
    is_narrow: bool = False
    """Connect as over a slow network. Otherwise our own buffer would take a large reply whole."""
    sessions: Sessions | None = None
    """With these, a TLS handshake resumes a session where it can."""

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"

    @property
    def protocol(self) -> Protocol:
        return self.protocols[0]

    def preferring(self, protocol: Protocol) -> Endpoint:
        """The same listener, spoken to in `protocol` if it takes that."""
        if protocol in self.protocols and len(self.protocols) > 1:
            return self._replace(protocols=(protocol,))
        return self

    def connect(
        self, timeout: float, *, source: str | None = None, rcvbuf: int | None = None, offer_http2: bool = False
    ) -> socket.socket:
        """A connected socket, past the PROXY line and the TLS handshake if the listener wants them. Raises OSError."""
        if self.sessions:
            from proberlib.traffic.tls import TryAgain

            with suppress(TryAgain):
                return self.handshake(self.connect_tcp(timeout, source=source, rcvbuf=rcvbuf), offer_http2=offer_http2)
        return self.handshake(self.connect_tcp(timeout, source=source, rcvbuf=rcvbuf), offer_http2=offer_http2)

    def connect_tcp(self, timeout: float, *, source: str | None = None, rcvbuf: int | None = None) -> socket.socket:
        """A socket that has sent nothing. It may still sit in the backlog, unseen by the server."""
        sock = socket.socket(socket.AF_INET6 if ":" in self.host else socket.AF_INET)
        try:
            sock.settimeout(timeout)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self.is_narrow:
                # A window smaller than a segment of loopback would stall.
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, _ETHERNET_SEGMENT)
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _NARROW_WINDOW)
            if rcvbuf is not None:
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, rcvbuf)
            if source is not None:
                sock.bind((source, 0))
            sock.connect((self.host, self.port))
        except BaseException:
            sock.close()
            raise
        return sock

    def handshake(self, sock: socket.socket, *, offer_http2: bool = False) -> socket.socket:
        """Do what the listener wants before the first request. If that fails, `sock` is closed."""
        try:
            if self.proxy_protocol:
                family = "TCP6" if ":" in self.host else "TCP4"
                address, port = sock.getsockname()[:2]
                sock.sendall(f"PROXY {family} {address} {self.host} {port} {self.port}\r\n".encode())
            if not self.tls:
                return sock
            if self.sessions:
                return self.sessions.handshake(sock, self._sni(), self.curve, offer_http2)
            # The helpers start faster without `ssl`.
            from proberlib.traffic.tls import full_handshake

            return full_handshake(sock, self._sni(), self.curve, offer_http2)
        except BaseException:
            sock.close()
            raise

    def _sni(self) -> bytes | None:
        """The server name without its port, or None if it cannot be sent as SNI, as an IPv6 address cannot."""
        name = (self.server_name or "").partition(":")[0].strip(".")
        if name and name.isascii() and not name.startswith("["):
            return name.encode()
        return None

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


def reset(sock: socket.socket) -> None:
    """Close with a RST, as a client that crashed or gave up does."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    sock.close()
