"""A WebSocket client on `wsproto`."""

from __future__ import annotations

import base64
import os
from contextlib import suppress

from wsproto.connection import Connection, ConnectionState, ConnectionType
from wsproto.events import BytesMessage, CloseConnection, Event, Ping, TextMessage
from wsproto.frame_protocol import CloseReason

from proberlib.traffic.client import CLOSE_SECONDS, Http1Client, unless_broken
from proberlib.traffic.request import Request


def upgrade(request: Request) -> Request:
    """The request that opens a WebSocket at the same path, with the same headers."""
    request = request._replace(method="GET", body=b"")
    for name, value in (
        ("Connection", "Upgrade"),
        ("Upgrade", "websocket"),
        ("Sec-WebSocket-Version", "13"),
        ("Sec-WebSocket-Key", base64.b64encode(os.urandom(16)).decode()),
    ):
        request = request.with_default(name, value)
    return request


class WebSocket:
    """Takes over a client whose request was answered with 101. A connection that breaks is just no longer open."""

    def __init__(self, client: Http1Client) -> None:
        self.client = client
        self._frames = Connection(ConnectionType.CLIENT, trailing_data=client.parser.surplus)
        self._is_broken = False

    @property
    def is_open(self) -> bool:
        return not self._is_broken and self._frames.state is ConnectionState.OPEN

    def send_message(self, data: bytes, *, is_text: bool) -> None:
        self._send(TextMessage(data.decode(errors="replace")) if is_text else BytesMessage(data))

    def send_half_a_message(self, data: bytes) -> None:
        """A first fragment, and then a frame that stops short."""
        if self.is_open:
            self._send(BytesMessage(data, message_finished=False))
            self.client.write(self._frames.send(BytesMessage(data))[:-1])

    def ping(self) -> None:
        self._send(Ping(b"proberlib"))

    def await_frame(self, patience: float) -> bool:
        """Read until anything arrives, or the connection ends. False if the server stays silent."""
        self.client.sock.settimeout(patience)
        data = b""
        try:
            with unless_broken():
                data = self.client.sock.recv(1 << 20)
        except TimeoutError:
            return False
        self._is_broken = not data
        if data and self._frames.state is not ConnectionState.CLOSED:
            self._frames.receive_data(data)
            for event in self._frames.events():
                self._answer(event)
        return True

    def close_politely(self) -> None:
        """The closing handshake, after which it is for the server to close the connection."""
        self._send(CloseConnection(CloseReason.NORMAL_CLOSURE))
        with suppress(TimeoutError):
            while not self._is_broken and self._frames.state is not ConnectionState.CLOSED:
                self._is_broken = not self.await_frame(CLOSE_SECONDS) or self._is_broken
        self.client.close()

    def _answer(self, event: Event) -> None:
        if isinstance(event, Ping):
            self._send(event.response())
        elif isinstance(event, CloseConnection):
            self._is_broken = True

    def _send(self, event: Event) -> None:
        if self.is_open:
            self.client.write(self._frames.send(event))
