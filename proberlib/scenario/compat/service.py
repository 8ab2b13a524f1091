"""The runner's end of the private socket through which a driver's helpers reach it."""

from __future__ import annotations

import socket
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress

from proberlib.errors import CheckFailed, ProberError
from proberlib.process.channel import Channel, with_short_address


class RunnerService:
    """`path` must lie in a folder that only we can enter: whoever connects can read nginx and start it."""

    def __init__(self, path: str, verbs: Mapping[str, Callable[..., object]]) -> None:
        self._verbs = verbs
        self._listener = socket.socket(socket.AF_UNIX)
        with_short_address(path, self._listener.bind)
        self._listener.listen(socket.SOMAXCONN)
        self._answering: list[threading.Thread] = []
        self._acceptor = threading.Thread(target=self._accept, name="proberlib-service", daemon=True)
        self._acceptor.start()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                thread = threading.Thread(target=self._answer, args=(self._listener.accept()[0],), daemon=True)
                thread.start()
                self._answering = [*filter(threading.Thread.is_alive, self._answering), thread]

    def _answer(self, client: socket.socket) -> None:
        with suppress(OSError), client:
            channel = Channel(client)
            if not (request := channel.receive()):
                return
            try:
                channel.send(result=self._verbs[request["verb"]](**request["arguments"]))
            except (ProberError, CheckFailed, OSError) as error:
                channel.send(error=str(error))

    def close(self) -> None:
        """Call it once the helpers are swept, since it waits for the answers under way."""
        self._listener.shutdown(socket.SHUT_RDWR)
        self._acceptor.join()
        self._listener.close()
        for thread in self._answering:
            thread.join()
