"""Messages between our own processes: a caller and its supervisor, or a driver's helpers and the runner.

They hold only built-in types, so marshal is enough. Start-up is most of some senders' time, so this imports little.
"""

from __future__ import annotations

import marshal
import os
import select

from proberlib.process.light import socket

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any

# One-byte requests on the lifeline. All but ABORT and WARM_UP bring a socket for their answers, so that
# threads need no lock and an interrupted request leaves no stale answer for the next.
START, ASK, ABORT, FOLDER, FORGET_FOLDER, WARM_UP = b"s", b"?", b"!", b"f", b"g", b"w"

# The kernel passes at most 253 descriptors in one message.
MAX_DESCRIPTORS = 250

_HEADER = 4
_LONGEST_POLL_S = 86400


def readable(descriptors: Iterable[int], timeout: float | None) -> list[int]:
    """Those with data or at their end. A timeout of more than a day returns early."""
    poller = select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, select.POLLIN)
    milliseconds = None if timeout is None else max(0, min(timeout, _LONGEST_POLL_S)) * 1000
    return [descriptor for descriptor, _ in poller.poll(milliseconds)]


def with_short_address(path: str, use: Callable[[str], None]) -> None:
    """Bind or connect to `path` by way of its folder, since an address holds only 107 bytes."""
    folder = os.open(os.path.dirname(path), os.O_PATH)
    try:
        use(f"/proc/self/fd/{folder}/{os.path.basename(path)}")
    finally:
        os.close(folder)


def ask(path: str, verb: str, arguments: dict[str, object]) -> dict[str, Any]:
    """The answer of whoever listens at `path`; an empty one if it hangs up. Raises OSError."""
    # A connection per call: there is nothing to close later, and no descriptor for a child to inherit.
    channel = Channel(socket.socket(socket.AF_UNIX))
    try:
        with_short_address(path, channel.socket.connect)
        channel.send(verb=verb, arguments=arguments)
        return channel.receive()
    finally:
        channel.socket.close()


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        # socket.setdefaulttimeout() in the caller must not apply.
        connection.setblocking(True)
        self.socket = connection

    @classmethod
    def pair(cls) -> tuple[Channel, socket.socket]:
        ours, theirs = socket.socketpair()
        return cls(ours), theirs

    @classmethod
    def adopt(cls, descriptor: int) -> Channel:
        return cls(socket.socket(fileno=descriptor))

    def send(self, **message: object) -> None:
        """A peer that is gone is no error here: the next `receive` says so."""
        body = marshal.dumps(message)
        try:
            self.socket.sendall(len(body).to_bytes(_HEADER, "big") + body, socket.MSG_NOSIGNAL)
        except ConnectionError:
            return

    def receive(self) -> dict[str, Any]:
        """The next message; an empty one once the peer is gone."""
        try:
            # A message is taken in one piece. If Ctrl-C came after its header, its body would pass for the next header.
            size = int.from_bytes(self.socket.recv(_HEADER, socket.MSG_PEEK), "big")
            message: dict[str, Any] = marshal.loads(self._read(_HEADER + size)[_HEADER:])
        except (EOFError, ConnectionError):
            return {}
        return message

    def receive_request(self) -> tuple[bytes, list[int]]:
        """A one-byte request and its descriptors; an empty one once the peer is gone."""
        try:
            verb, extras, _, _ = self.socket.recvmsg(1, socket.CMSG_SPACE(4 * (MAX_DESCRIPTORS + 2)))
        except ConnectionError:
            return b"", []
        descriptors = [descriptor for _, _, data in extras for descriptor in memoryview(data).cast("i")]
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        return verb, descriptors

    def hang_up(self) -> None:
        """Unlike closing, this reaches the peer even if a fork of ours holds the socket too."""
        try:
            self.socket.shutdown(socket.SHUT_WR)
        except OSError:
            return

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            more = self.socket.recv(size - len(data), socket.MSG_WAITALL)
            if not more:
                raise EOFError
            data += more
        return data
