"""The one place where a hunt gets a fresh server or fresh workers, once a trial has marked the old ones."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from proberlib.conf.flags import Flag, set_flags
from proberlib.errors import CheckFailed, ProberError
from proberlib.hunting.measure.log_watch import LogWatch
from proberlib.hunting.operations.base import Operation
from proberlib.hunting.plan.step import ServerKind
from proberlib.probe import procfs
from proberlib.server import hunted
from proberlib.server.boot import OwnServer, boot
from proberlib.server.reload import reload
from proberlib.server.spec import ServerSpec
from proberlib.server.target import Target
from proberlib.verdict.findings import Occurrence
from proberlib.waiting import wait_until

_QUIT_SECONDS = 1.0


def spec_for(kind: ServerKind, spec: ServerSpec, flags: Sequence[Flag] = ()) -> ServerSpec:
    if flags:
        spec = replace(spec, edits=[*spec.edits, partial(set_flags, flags=flags)])
    if kind is ServerKind.UNCHAINED:
        return replace(spec, follows_own_servers=False)
    if kind is ServerKind.SEALED:
        return hunted.for_changing_shapes(spec)
    if kind is ServerKind.VARIED:
        return hunted.for_variety(spec)
    return spec


class ServerSupply:
    """Has one server at a time, and boots it when it is first asked for.

    A hunt from Python lends it the caller's own server as the first. That one is never ended while it lives, so a
    replacement runs beside it.
    """

    def __init__(self, spec: ServerSpec | None, lent: Target | None = None) -> None:
        self._spec = spec
        self._lent = lent
        self._own: OwnServer | None = None
        self._last_words: list[Occurrence] = []
        self.can_quit = True
        """False once a process of the present server is stuck or damaged, so that it would not leave if asked."""

    @classmethod
    def lending(cls, server: Target) -> ServerSupply:
        return cls(server.spec if isinstance(server, OwnServer) else None, server)

    @property
    def server(self) -> Target:
        return self._own or self._lent or self.replace()

    @property
    def is_lent(self) -> bool:
        return self._lent is not None and self._own is None

    def replace(self) -> OwnServer:
        """Raises ProberError, as when a fixed port is held by the lent server."""
        assert self._spec, "only a server that this process started is ever replaced"
        self.retire()
        if isinstance(self._lent, OwnServer) and not procfs.is_alive(self._lent.master()):
            # Its workers still hold its ports.
            self._lent.stop()
        self._own = boot(self._spec)
        return self._own

    def retire(self) -> None:
        """Only if it is asked to quit does nginx report the sockets that were never closed."""
        if self._own and self.can_quit:
            master = self._own.master()
            log = LogWatch(self._own.log_path(master))
            signal_each([master], signal.SIGQUIT)
            wait_until(lambda: not procfs.is_alive(master), _QUIT_SECONDS * self._own.scale)
            self._last_words += log.poll()
        self.close()

    def take_last_words(self) -> list[Occurrence]:
        """What the retired servers logged on their way out, since the last call."""
        taken, self._last_words = self._last_words, []
        return taken

    def replace_workers(self, *, by_force: bool) -> None:
        """The master starts a new worker at once for each that ends. By force, a worker runs no more of its code."""
        server = self.server
        master, old = server.master(), {worker.pid for worker in server.snapshot(["pid"]).workers}

        def are_gone() -> bool:
            with suppress(procfs.Gone):
                return old.isdisjoint(procfs.children(master))
            return True

        if not by_force:
            signal_each(old, signal.SIGTERM)
        if by_force or not wait_until(are_gone, server.timeout):
            signal_each(old, signal.SIGKILL)
            wait_until(are_gone, server.timeout)

    def close(self) -> None:
        server, self._own, self.can_quit = self._own, None, True
        if server:
            server.close()


def signal_each(pids: Iterable[int], signum: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signum)


class Rig:
    """One operation, set up on whichever server the supply has at present."""

    def __init__(self, supply: ServerSupply, set_up: Callable[[Target], Operation]) -> None:
        self.supply = supply
        self._set_up = set_up
        self.operation = set_up(supply.server)
        self._is_open = True

    def start_afresh(self, *, must: bool) -> bool:
        """Move to a new server or, failing that and if it `must`, to new workers. Return whether it did."""
        if not self.operation.is_users_own:
            had_full_handshakes = self.operation.repeats_full_handshakes
            self.close()
            try:
                self.supply.replace()
                is_fresh = True
            except ProberError:
                if not self.supply.is_lent:
                    raise
                is_fresh = must and self._reload()
            self.operation, self._is_open = self._set_up(self.supply.server), True
            if self.operation.repeats_full_handshakes and not had_full_handshakes:
                self.operation.resume_sessions()
            return is_fresh
        return must and self._reload()

    def _reload(self) -> bool:
        with suppress(CheckFailed, ProberError):
            reload(self.supply.server, drain=False)
            return True
        return False

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self.operation.close()
