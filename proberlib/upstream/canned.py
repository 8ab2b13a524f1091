"""A reply that a test spells out, for a server that knows no protocol."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import socket

_MAX_DATAGRAM_BYTES = 1 << 16


class Canned(NamedTuple):
    answer: Callable[[bytes], Sequence[bytes]]
    """The pieces of the reply to a query. Over UDP, each is a datagram."""
    delay: float = 0.0
    """Seconds between the query and the reply."""

    # The rest is for TCP alone.
    query_bytes: int = 1
    """The query is whole once this much of it is here."""
    query_silence: float = 0.0
    """If set, the query is whole once nothing more has come for so many seconds."""
    greeting_delay: float = 0.0
    """Seconds for which a new connection is left alone."""
    half_closes: bool = False
    """It ends its own side before it reads, and so never replies."""
    stays_open: bool = False
    """After the reply it is silent, until the client closes."""

    def answer_datagram(self, sock: socket.socket) -> None:
        """Call this in an event loop, when `sock` can be read."""
        import asyncio

        with suppress(OSError):
            query, sender = sock.recvfrom(_MAX_DATAGRAM_BYTES)
            # A unix socket that is not bound has no address to reply to.
            if sender:
                asyncio.get_running_loop().call_later(self.delay, _send, sock, self.answer(query), sender)


def _send(sock: socket.socket, datagrams: Sequence[bytes], receiver: Any) -> None:
    with suppress(OSError):
        for datagram in datagrams:
            sock.sendto(datagram, receiver)
