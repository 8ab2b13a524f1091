"""One listening port that plays one script. Everything here runs in the thread of its event loop."""

from __future__ import annotations

import math
import socket
from asyncio import AbstractEventLoop
from dataclasses import replace
from typing import NamedTuple

from proberlib.upstream.conversation import Store
from proberlib.upstream.faults import FaultPlan
from proberlib.upstream.journal import Journal
from proberlib.upstream.listener import BACKLOG
from proberlib.upstream.protocols import protocol
from proberlib.upstream.script import Script
from proberlib.upstream.session import Session

_ACCEPT_RETRY_SECONDS = 0.05


class Activity(NamedTuple):
    """The first four count from the start. The last two are connections at this moment."""

    reads: int = 0
    commands: int = 0
    faults: int = 0
    faults_applied: int = 0
    connected: int = 0
    stalled: int = 0


class Service:
    def __init__(self, loop: AbstractEventLoop, listener: socket.socket, script: Script, journal: Journal) -> None:
        self.loop = loop
        self.journal = journal
        self.port: int = listener.getsockname()[1]
        self.protocol = protocol(script.proto)
        self.store = Store(script)
        self.schedule = FaultPlan(script.faults)
        self.sessions: set[Session] = set()
        self.reads = 0
        self._listener = listener
        self._accepts_left = math.inf
        self._most_sessions = 0
        self._started = loop.time()
        listener.setblocking(False)
        # Accepted sockets inherit this.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        journal.record("listen", port=self.port)
        self._watch_listener()

    def elapsed_ms(self) -> int:
        return int((self.loop.time() - self._started) * 1000)

    def activity(self) -> Activity:
        stalled, journal = sum(session.is_stalled for session in self.sessions), self.journal
        commands, faults = journal.counts["cmd"], journal.counts["fault"]
        return Activity(self.reads, commands, faults, journal.faults_applied, len(self.sessions), stalled)

    def play(self, script: Script, *, accepts: float = math.inf) -> None:
        """Go on with another script's faults and replies, and refuse connections after so many `accepts`.

        The stored values and the connections stay.
        """
        if replace(script, faults=self.store.script.faults) != self.store.script:
            self.store.known_requests.clear()
        self.store.script = script
        self.schedule = FaultPlan(script.faults)
        # Those that are already idle must start to count the time.
        for session in list(self.sessions) if self.schedule.idle else ():
            session.advance()
        self._allow(accepts)

    def _allow(self, accepts: float) -> None:
        if self._accepts_left and not accepts:
            self.loop.remove_reader(self._listener)
            self._listener.shutdown(socket.SHUT_RD)
        elif accepts and not self._accepts_left:
            self._listener.listen(BACKLOG)
            self.loop.add_reader(self._listener, self._accept)
        self._accepts_left = accepts

    def close(self) -> None:
        self.loop.remove_reader(self._listener)
        self._listener.close()
        self.hang_up()
        counts = self.journal.counts
        self.journal.record("summary", accepts=counts["accept"], conns_max=self._most_sessions, cmds=counts["cmd"])

    def resume(self) -> None:
        for session in list(self.sessions):
            session.resume()

    def hang_up(self) -> None:
        for session in list(self.sessions):
            session.close("shutdown")

    def _watch_listener(self) -> None:
        if self._accepts_left:
            self.loop.add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        try:
            sock, _ = self._listener.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError:
            # Out of descriptors. The listener stays readable, so trying again at once would spin.
            self.loop.remove_reader(self._listener)
            self.loop.call_later(_ACCEPT_RETRY_SECONDS, self._watch_listener)
            return
        self._allow(self._accepts_left - 1)
        sock.setblocking(False)
        session = Session(self, sock, self.journal.counts["accept"] + 1)
        self.sessions.add(session)
        self._most_sessions = max(self._most_sessions, len(self.sessions))
        session.start()
