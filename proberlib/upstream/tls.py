"""TLS for a client that begins with a handshake, so that one port serves both http:// and https://."""

from __future__ import annotations

import ssl
import tempfile
from functools import cache

from proberlib.conf.certificate import KeyType, throwaway_certificate
from proberlib.upstream.conversation import Malformed

_HANDSHAKE_RECORD = b"\x16\x03"


def starts_handshake(data: bytes) -> bool:
    return data.startswith(_HANDSHAKE_RECORD)


@cache
def _context() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    # A conf's proxy_ssl_ciphers may leave only old suites, or only those for one type of key.
    context.set_ciphers("ALL:!aNULL")
    for key_type in KeyType:
        with tempfile.NamedTemporaryFile(buffering=0) as pem:
            pem.write(throwaway_certificate(key_type))
            context.load_cert_chain(pem.name)
    return context


class Tls:
    def __init__(self) -> None:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = _context().wrap_bio(self._incoming, self._outgoing, server_side=True)

    def decrypt(self, data: bytes) -> bytes:
        self._incoming.write(data)
        plain = bytearray()
        try:
            while piece := self._tls.read(1 << 16):
                plain += piece
        except (ssl.SSLWantReadError, ssl.SSLZeroReturnError):
            pass
        except ssl.SSLError as error:
            raise Malformed(f"TLS: {error.reason}") from None
        return bytes(plain)

    def encrypt(self, data: bytes) -> bytes:
        """Also returns what the handshake has to send."""
        if data and self._tls.version():
            self._tls.write(data)
        return self._outgoing.read()
