"""One listening port that plays one script. Everything here runs in the thread of its event loop."""

from __future__ import annotations

import math
import socket
from asyncio import AbstractEventLoop
from dataclasses import replace
from typing import NamedTuple

from proberlib.upstream.faults import FaultPlan
from proberlib.upstream.journal import Journal
from proberlib.upstream.listener import BACKLOG, port_of
from proberlib.upstream.script import Script
from proberlib.upstream.session import Session, SharedState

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
        self.port = port_of(listener)
        self._shared = SharedState(loop, script, journal)
        self.store = self._shared.store
        self._listener = listener
        self._accepts_left = math.inf
        self._most_sessions = 0
        listener.setblocking(False)
        if self.port:
            # Accepted sockets inherit this.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        journal.record("listen", port=self.port)
        self._watch_listener()

    def activity(self) -> Activity:
        sessions, journal = self._shared.sessions, self.journal
        stalled = sum(session.is_stalled for session in sessions)
        commands, faults = journal.counts["cmd"], journal.counts["fault"]
        return Activity(self._shared.reads, commands, faults, journal.faults_applied, len(sessions), stalled)

    def play(self, script: Script, *, accepts: float = math.inf) -> None:
        """Go on with another script's faults and replies, and refuse connections after so many `accepts`.

        The stored values and the connections stay.
        """
        if replace(script, faults=self._shared.store.script.faults) != self._shared.store.script:
            self._shared.store.known_requests.clear()
        self._shared.store.script = script
        self._shared.schedule = FaultPlan(script.faults)
        if self._shared.schedule.idle:
            # Connections that are already idle must start their idle timers.
            for session in list(self._shared.sessions):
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
        for session in list(self._shared.sessions):
            session.resume()

    def hang_up(self) -> None:
        for session in list(self._shared.sessions):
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
        session = Session(self._shared, sock, self.journal.counts["accept"] + 1)
        self._shared.sessions.add(session)
        self._most_sessions = max(self._most_sessions, len(self._shared.sessions))
        session.start()
