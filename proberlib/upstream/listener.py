"""The listening socket. It is apart from the server, so that a port can be reserved without loading asyncio."""

from __future__ import annotations

import socket

from proberlib.errors import ProberError

LOOPBACK = "127.0.0.1"
BACKLOG = 4096


def listen(host: str = LOOPBACK, port: int = 0) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        with socket.socket(family) as chooser:
            # A socket keeps its port while it refuses connections only if it asked for that port by number.
            chooser.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            chooser.bind((host, port))
            return socket.create_server(chooser.getsockname(), family=family, backlog=BACKLOG)
    except OSError as error:
        raise ProberError(f"cannot listen on {host}:{port}: {error.strerror}") from None


def port_of(sock: socket.socket) -> int:
    """0 for a unix socket."""
    if sock.family == socket.AF_UNIX:
        return 0
    return int(sock.getsockname()[1])
