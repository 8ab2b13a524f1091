"""The fake upstream inside this process, on a thread of its own."""

from __future__ import annotations

import asyncio
import math
import os
import socket
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from proberlib.upstream.conversation import Contents
from proberlib.upstream.datagrams import answer_datagram
from proberlib.upstream.journal import Journal
from proberlib.upstream.listener import LOOPBACK, listen, port_of
from proberlib.upstream.script import Script, load_script, parse_script
from proberlib.upstream.service import Activity, Service

T = TypeVar("T")


class _LoopThread:
    def __init__(self) -> None:
        self.loop = asyncio.SelectorEventLoop()
        self._thread = threading.Thread(target=self.loop.run_forever, name="fake upstream", daemon=True)
        self._thread.start()

    def call(self, action: Callable[[], T]) -> T:
        async def run() -> T:
            return action()

        if self.loop.is_closed():
            return action()
        return asyncio.run_coroutine_threadsafe(run(), self.loop).result()

    def stop(self, last_action: Callable[[], object]) -> None:
        if not self.loop.is_closed():
            self.call(last_action)
            self.loop.call_soon_threadsafe(self.loop.stop)
            self._thread.join()
            self.loop.close()


class Backend:
    """A running fake upstream. `listener` is a socket from `listen`, if its port had to be known earlier."""

    def __init__(self, script: Script, listener: socket.socket | None = None) -> None:
        listener = listener or listen()
        self.script = script
        self.journal = Journal()
        self._thread = _LoopThread()
        self._service = self._thread.call(lambda: Service(self._thread.loop, listener, script, self.journal))
        self.port = self._service.port

    def play(self, script: Script, *, accepts: float = math.inf) -> None:
        """Switch to another script. `self.script` remains the original, so that a caller can switch back."""
        self._thread.call(lambda: self._service.play(script, accepts=accepts))

    def resume(self) -> None:
        """Let every stalled connection finish its reply."""
        self._thread.call(self._service.resume)

    def hang_up(self) -> None:
        self._thread.call(self._service.hang_up)

    def contents(self) -> Contents:
        return self._thread.call(self._service.store.contents)

    def restore(self, contents: Contents) -> None:
        self._thread.call(lambda: self._service.store.restore(contents))

    def activity(self) -> Activity:
        """The counts are taken after the server has handled every socket that was ready."""
        return self._thread.call(self._service.activity)

    def events(self, skipped: int = 0) -> list[dict[str, Any]]:
        """The journal's events after the first `skipped`. It keeps only the latest ones."""
        return self._thread.call(lambda: self.journal.since(skipped))

    def close(self) -> None:
        self._thread.stop(self._service.close)


class DatagramSink:
    """A UDP port that resolves every name to 127.0.0.1, and drops all else, such as syslog's messages.

    A caller may bring its own socket, and its own way to answer.
    """

    def __init__(
        self, bound: socket.socket | None = None, answer: Callable[[socket.socket], None] = answer_datagram
    ) -> None:
        if bound is None:
            bound = socket.socket(type=socket.SOCK_DGRAM)
            bound.bind((LOOPBACK, 0))
        bound.setblocking(False)
        self.port = port_of(bound)
        self._socket = bound
        self._thread = _LoopThread()
        self._thread.call(lambda: self._thread.loop.add_reader(bound, answer, bound))

    def close(self) -> None:
        self._thread.stop(lambda: self._thread.loop.remove_reader(self._socket))
        self._socket.close()


class FakeUpstream:
    """A server on a free loopback port for nginx to pass requests to. It ends with the `with` block, or `stop()`.

    `script` is the text of a backend script or, as a `Path`, its file.
    """

    host = LOOPBACK

    def __init__(self, script: str | os.PathLike[str] = "proto http") -> None:
        if isinstance(script, str):
            parsed = parse_script(script.encode(errors="surrogateescape"), "the script")
        else:
            parsed = load_script(Path(script))
        self._backend = Backend(parsed)
        self.port = self._backend.port

    def __repr__(self) -> str:
        return f"<FakeUpstream speaking {self._backend.script.proto} on {self.host}:{self.port}>"

    @property
    def journal(self) -> list[dict[str, Any]]:
        """The latest 10,000 events, oldest first, each as its line in a journal file."""
        return self._backend.events()

    def stop(self) -> None:
        self._backend.close()

    def __enter__(self) -> FakeUpstream:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
