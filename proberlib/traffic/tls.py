"""The client's side of a TLS handshake, be it a full one or one that resumes a session.

A full handshake takes ten times as long as a request, and under valgrind more than a tenth of a second. To resume a
session of TLS 1.3 saves little, since both sides still exchange keys. TLS 1.2 does without that, so a client that
resumes asks for that version first.
"""

from __future__ import annotations

import socket
import ssl
from collections.abc import Callable
from functools import cache

# A worker may not know the sessions of another, so a few refusals say little.
_MOST_REFUSALS_IN_A_ROW = 8
# Each request may name another host.
_MOST_SERVER_NAMES = 4096


class _Socket(ssl.SSLSocket):
    """With TLS 1.3, the session arrives only after the handshake. So it is taken as the socket closes."""

    keep_session: Callable[[ssl.SSLSession], None] | None = None

    def close(self) -> None:
        keep, self.keep_session = self.keep_session, None
        if keep and (session := self.session):
            keep(session)
        super().close()


@cache
def _context(curve: str | None, offer_http2: bool, newest: ssl.TLSVersion) -> ssl.SSLContext:
    # The peer is a test server with a throwaway certificate.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    context.maximum_version = newest
    context.sslsocket_class = _Socket
    # A conf's ssl_ciphers may leave only suites that Python would not offer.
    context.set_ciphers("ALL:!aNULL:@SECLEVEL=0")
    if curve:
        context.set_ecdh_curve(curve)
    if offer_http2:
        context.set_alpn_protocols(["h2", "http/1.1"])
    return context


def full_handshake(sock: socket.socket, name: bytes | None, curve: str | None, offer_http2: bool) -> socket.socket:
    return _context(curve, offer_http2, ssl.TLSVersion.MAXIMUM_SUPPORTED).wrap_socket(sock, server_hostname=name)


class TryAgain(ConnectionError):
    """The server does not take TLS 1.2. The next handshake asks for its newest version."""


class _Resumer:
    """Makes the handshakes with one server name, in one protocol."""

    def __init__(self, name: bytes | None, curve: str | None, offer_http2: bool, newest: ssl.TLSVersion) -> None:
        self._name = name
        self._curve = curve
        self._offer_http2 = offer_http2
        self._newest = newest
        self._session: ssl.SSLSession | None = None
        self._has_connected = False
        self._refusals = 0

    def handshake(self, sock: socket.socket) -> socket.socket:
        if self._refusals >= _MOST_REFUSALS_IN_A_ROW:
            return full_handshake(sock, self._name, self._curve, self._offer_http2)
        context = _context(self._curve, self._offer_http2, self._newest)
        try:
            wrapped = context.wrap_socket(sock, server_hostname=self._name, session=self._session)
        except (ssl.SSLError, ConnectionError) as error:
            if self._has_connected or self._newest is ssl.TLSVersion.MAXIMUM_SUPPORTED:
                raise
            self._newest = ssl.TLSVersion.MAXIMUM_SUPPORTED
            raise TryAgain(str(error)) from None
        self._has_connected = True
        assert isinstance(wrapped, _Socket)
        if wrapped.session_reused:
            self._refusals = 0
            return wrapped
        if self._session:
            self._refusals += 1
        wrapped.keep_session = self._keep
        return wrapped

    def _keep(self, session: ssl.SSLSession) -> None:
        self._session = session


class Sessions:
    """The sessions with one listener. Where it resumes none, the handshakes are full ones."""

    def __init__(self, *, may_use_tls_1_2: bool) -> None:
        self._newest = ssl.TLSVersion.TLSv1_2 if may_use_tls_1_2 else ssl.TLSVersion.MAXIMUM_SUPPORTED
        self._resumers: dict[tuple[bytes | None, bool], _Resumer] = {}

    def handshake(self, sock: socket.socket, name: bytes | None, curve: str | None, offer_http2: bool) -> socket.socket:
        """Raises TryAgain, which needs a new connection, and any other OSError."""
        if (name, offer_http2) not in self._resumers:
            if len(self._resumers) >= _MOST_SERVER_NAMES:
                return full_handshake(sock, name, curve, offer_http2)
            self._resumers[name, offer_http2] = _Resumer(name, curve, offer_http2, self._newest)
        return self._resumers[name, offer_http2].handshake(sock)
