"""An exchange that has been judged once, and can be repeated for little more than the kernel's own cost.

A trial sends one request thousands of times, and until the Date header changes it gets the same bytes back. To
encode, parse and judge each of them would take as long again as the exchange itself.
"""

from __future__ import annotations

import socket
from typing import NamedTuple

from proberlib.traffic.client import Http1Client
from proberlib.traffic.connection import Endpoint
from proberlib.traffic.request import Request

# So much fits into a new socket's buffer, so sending it never waits.
_MOST_BYTES = 8 << 10
# Whatever takes longer is left to an ordinary client, which knows the real timeouts.
PROMPT_SECONDS = 0.05


def can_repeat(endpoint: Endpoint, request: Request) -> bool:
    """Whether each such exchange begins with the same bytes, and needs nothing before them."""
    is_plain = endpoint.protocols == ("http1",) and not (endpoint.tls or endpoint.proxy_protocol)
    return is_plain and not request.has_a_number


class UsualExchange(NamedTuple):
    sent: bytes
    reply: bytes
    status: int

    @classmethod
    def of(cls, client: Http1Client, request: Request) -> UsualExchange | None:
        """The one that the client has just had. None if it is too large, or if only a close could end its reply."""
        parser, sent = client.parser, client.encode(request, keep_alive=False)
        if not parser.complete or parser.surplus or max(len(sent), parser.received) > _MOST_BYTES:
            return None
        return cls(sent, parser.response.raw, client.status)

    def repeat_on(self, sock: socket.socket) -> bytes:
        """Returns what has arrived once that is the usual reply, or departs from it, or no more comes."""
        arrived = b""
        try:
            sock.sendall(self.sent)
            while arrived != self.reply and self.reply.startswith(arrived) and (data := sock.recv(_MOST_BYTES)):
                arrived += data
        except OSError:
            # The client that takes over will meet the same silence, or the end of the connection.
            return arrived
        return arrived
