"""One accepted connection: reads commands, and delivers each reply before it takes the next."""

from __future__ import annotations

import socket
from asyncio import AbstractEventLoop, TimerHandle
from collections.abc import Callable
from contextlib import suppress

from proberlib.traffic.connection import reset
from proberlib.upstream.conversation import (
    MAX_INPUT_BYTES,
    Command,
    HalfClose,
    Inbox,
    Malformed,
    Pause,
    Store,
    TooLarge,
)
from proberlib.upstream.faults import NO_COMMAND, Delivery, FaultPlan, correct, spoiled
from proberlib.upstream.journal import Journal, clipped
from proberlib.upstream.protocols import protocol
from proberlib.upstream.script import Fault, Script
from proberlib.upstream.tls import Tls, starts_handshake

_READ_BYTES = 1 << 16
_READ_AHEAD_BYTES = MAX_INPUT_BYTES + _READ_BYTES


class SharedState:
    """What all the sessions of one listening port have in common."""

    def __init__(self, loop: AbstractEventLoop, script: Script, journal: Journal) -> None:
        self.loop = loop
        self.journal = journal
        self.protocol = protocol(script.proto)
        self.store = Store(script)
        self.schedule = FaultPlan(script.faults)
        self.sessions: set[Session] = set()
        self.reads = 0
        self._started = loop.time()

    def elapsed_ms(self) -> int:
        return int((self.loop.time() - self._started) * 1000)


class Session:
    def __init__(self, shared: SharedState, sock: socket.socket, number: int) -> None:
        self._shared = shared
        self._loop = shared.loop
        self._socket = sock
        self._number = number
        self._inbox = Inbox()
        self._conversation = shared.protocol(self._inbox, shared.store)
        self._commands = 0
        self._tls: Tls | None = None
        # These take a handshake like any other bytes.
        self._may_be_tls = shared.store.script.proto not in ("echo", "canned")
        self._delivery: Delivery | None = None
        self._delivered = 0
        self._unsent = bytearray()
        self._unannounced = False
        self._timers: dict[str, TimerHandle] = {}
        self._reading = self._writing = self._peer_is_done = self._closed = False
        self._withheld: Delivery | None = None

    def start(self) -> None:
        self._shared.journal.record("accept", conn=self._number, t_ms=self._shared.elapsed_ms())
        if due := self._shared.schedule.due("connect"):
            self._begin(self._spoil(NO_COMMAND, *due))
            self.advance()
        # The request is often here already, and then the loop need never watch this socket.
        if not self._closed:
            self._read()

    @property
    def is_stalled(self) -> bool:
        return self._withheld is not None

    def resume(self) -> None:
        """End a stall by sending the rest of the right reply."""
        if self._withheld:
            self._delivery, self._delivered, self._withheld = self._withheld, 0, None
            self.advance()

    def close(self, by: str) -> None:
        if self._closed:
            return
        self._closed = True
        self._watch(reading=False, writing=False)
        for timer in self._timers.values():
            timer.cancel()
        # Journalled first, so that a client that sees the close finds it there.
        self._shared.journal.record("close", conn=self._number, by=by, cmds=self._commands)
        self._shared.sessions.discard(self)
        if by == "reset":
            reset(self._socket)
        else:
            self._socket.close()

    def _read(self) -> None:
        self._shared.reads += 1
        try:
            data = self._socket.recv(_READ_BYTES)
        except BlockingIOError:
            pass
        except OSError:
            return self.close("read-error")
        else:
            self._peer_is_done = not data
            try:
                if not self.is_stalled:
                    self._inbox.data += self._decrypted(data)
            except Malformed as error:
                return self._give_up(error)
        return self.advance()

    def _decrypted(self, data: bytes) -> bytes:
        if self._may_be_tls and starts_handshake(data):
            self._tls = Tls()
        self._may_be_tls = False
        if self._tls:
            data = self._tls.decrypt(data)
            self._unsent += self._tls.encrypt(b"")
        return data

    def advance(self) -> None:
        """Do all that needs no waiting, and then wait for whatever is needed."""
        while not self._closed and self._flush() and "drip" not in self._timers and not self.is_stalled:
            if self._delivery:
                self._deliver(self._delivery)
            elif not self._take_command():
                break
        if self._closed:
            return
        busy = bool(self._delivery or self._unsent) or "drip" in self._timers
        if self._peer_is_done and not busy:
            self.close("peer")
            return
        self._watch(not self._peer_is_done and len(self._inbox.data) < _READ_AHEAD_BYTES, bool(self._unsent))
        if timer := self._timers.pop("idle", None):
            timer.cancel()
        if (fault := self._shared.schedule.idle) and not (busy or self.is_stalled):
            self._later("idle", max(fault.ms, self._shared.store.script.idle_ms), self._on_idle)

    def _take_command(self) -> bool:
        try:
            step = next(self._conversation, None)
        except (Malformed, TooLarge) as error:
            self._give_up(error)
            return False
        if isinstance(step, bytes):
            self._queue(step)
        elif isinstance(step, Pause):
            self._later("drip", step.ms, lambda: None)
        elif isinstance(step, HalfClose):
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_WR)
        elif step:
            self._commands += 1
            name, arguments = clipped([step.name.encode(errors="surrogateescape")])[0], clipped(step.arguments)
            self._shared.journal.record("cmd", conn=self._number, n=self._commands, cmd=name, args=arguments)
            # A command that is named "connect", "idle" or "*" must not set off the trigger of that name.
            due = self._shared.schedule.due(*({step.name} - {"connect", "idle", "*"}), "*")
            if due:
                self._begin(self._spoil(step, *due))
            else:
                self._begin(correct(step))
        return step is not None

    def _give_up(self, error: Exception) -> None:
        if isinstance(error, Malformed):
            self._shared.journal.record("proto_error", conn=self._number, reason=str(error))
            self.close("protocol-error")
        else:
            self.close("input-limit")

    def _on_idle(self) -> None:
        if due := self._shared.schedule.due("idle"):
            self._begin(self._spoil(NO_COMMAND, *due))

    def _spoil(self, command: Command, fault: Fault, nth: int) -> Delivery:
        delivery = spoiled(command, fault)
        self._shared.journal.record(
            "fault", conn=self._number, on=fault.on, nth=nth, action=fault.action, applied=delivery is not None
        )
        return delivery or Delivery(then="reset")

    def _begin(self, delivery: Delivery) -> None:
        self._delivery, self._delivered, self._unannounced = delivery, 0, bool(delivery.data)

    def _deliver(self, delivery: Delivery) -> None:
        """Queue the next piece or, once all are sent, do what follows."""
        if self._delivered < len(delivery.data):
            start = self._delivered
            self._delivered += delivery.piece_bytes or len(delivery.data)
            self._queue(delivery.data[start : self._delivered])
            if self._delivered < len(delivery.data):
                self._later("drip", delivery.pause_ms, lambda: None)
            return
        self._delivery = None
        if delivery.close_in_ms is not None and "close" not in self._timers:
            self._later("close", delivery.close_in_ms, lambda: self.close("close_after"))
        if delivery.then == "stall":
            self._withheld = delivery.withheld or Delivery()
        elif delivery.then:
            self.close(delivery.then)

    def _queue(self, data: bytes) -> None:
        self._unsent += self._tls.encrypt(data) if self._tls else data

    def _flush(self) -> bool:
        """Whether all that was queued has left."""
        if not self._unsent:
            return True
        if self._unannounced:
            self._unannounced = False
            self._shared.journal.record("send", conn=self._number, n=self._commands)
        try:
            del self._unsent[: self._socket.send(self._unsent, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except OSError:
            self.close("peer" if self._peer_is_done else "write-error")
        return not self._unsent

    def _later(self, name: str, ms: int, action: Callable[[], None]) -> None:
        def fire() -> None:
            del self._timers[name]
            action()
            self.advance()

        self._timers[name] = self._loop.call_later(ms / 1000, fire)

    def _watch(self, reading: bool, writing: bool) -> None:
        fd = self._socket.fileno()
        if reading and not self._reading:
            self._loop.add_reader(fd, self._read)
        elif self._reading and not reading:
            self._loop.remove_reader(fd)
        if writing and not self._writing:
            self._loop.add_writer(fd, self.advance)
        elif self._writing and not writing:
            self._loop.remove_writer(fd)
        self._reading, self._writing = reading, writing
