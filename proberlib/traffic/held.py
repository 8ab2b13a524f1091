"""Connections that are opened and then only held."""

from __future__ import annotations

import socket

from proberlib.traffic.connection import Endpoint


class HeldConnections:
    """Holds connections until `release`, or until the `with` block ends in any way."""

    def __init__(self, endpoint: Endpoint, timeout: float) -> None:
        self._endpoint = endpoint
        self._timeout = timeout
        self.sockets: list[socket.socket] = []

    def open(self, *, source: str | None = None, handshake: bool = True) -> socket.socket:
        """Hold one more. Without `handshake` nothing is sent, so the server need not have accepted it."""
        connect = self._endpoint.connect if handshake else self._endpoint.connect_tcp
        self.sockets.append(connect(self._timeout, source=source))
        return self.sockets[-1]

    def release(self) -> None:
        while self.sockets:
            self.sockets.pop().close()

    def __enter__(self) -> HeldConnections:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
