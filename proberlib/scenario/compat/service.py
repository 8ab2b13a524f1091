"""The runner's end of the private socket through which a driver's helpers reach it."""

from __future__ import annotations

import socket
import threading
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress

from proberlib.errors import CheckFailed, ProberError
from proberlib.process.channel import Channel, readable, with_short_address
from proberlib.waiting import abandoned_when


class RunnerService:
    """`path` must lie in a folder that only we can enter: whoever connects can read nginx and start it.

    The verbs in `only_for_the_asker` stop waiting when their client has gone. Any other is carried out to its end.
    """

    def __init__(
        self, path: str, verbs: Mapping[str, Callable[..., object]], only_for_the_asker: Collection[str]
    ) -> None:
        self._only_for_the_asker = only_for_the_asker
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
                channel.send(result=self._carry_out(request["verb"], request["arguments"], client))
            except (ProberError, CheckFailed, OSError) as error:
                channel.send(error=str(error))

    def _carry_out(self, verb: str, arguments: Mapping[str, object], client: socket.socket) -> object:
        if verb not in self._only_for_the_asker:
            return self._verbs[verb](**arguments)
        # A client sends nothing after its request, so all that there can be to read is its end.
        with abandoned_when(lambda: bool(readable([client.fileno()], 0))):
            return self._verbs[verb](**arguments)

    def close(self) -> None:
        """Call it once the helpers are swept, since it waits for the answers under way."""
        self._listener.shutdown(socket.SHUT_RDWR)
        self._acceptor.join()
        self._listener.close()
        for thread in self._answering:
            thread.join()
