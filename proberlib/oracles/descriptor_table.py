"""Fills the workers' descriptor tables with held connections."""

from __future__ import annotations

import os
import resource
import select
import socket
from contextlib import suppress

from proberlib.errors import CheckFailed
from proberlib.probe import procfs
from proberlib.server.target import Target
from proberlib.traffic.held import HeldConnections
from proberlib.waiting import wait_until

MAX_HELD = 4096
# A limit that the worker merely inherited counts as lowered up to here. The usual defaults start at 1024.
_LOW_LIMIT = 512
_OWN_SPARE = 4
_MAX_EXTRA = 256
_ACCEPT_SECONDS = 2.0


class DescriptorTables:
    def __init__(self, target: Target, workers: list[int], held: HeldConnections) -> None:
        self._target = target
        self._held = held
        self.limits = {pid: procfs.descriptor_limit(pid) for pid in workers}

    def require_lowered(self, master: int) -> None:
        for pid, limit in self.limits.items():
            if limit > _LOW_LIMIT and limit == procfs.descriptor_limit(master):
                raise CheckFailed(
                    f"the descriptor limit is not lowered: worker {pid} may open {limit}, as its master may; "
                    "set `worker_rlimit_nofile 32;`, or with `master_process off` start nginx under `ulimit -n 32`"
                )
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        ours = len(procfs.descriptors(os.getpid())) + _OWN_SPARE
        most = min(MAX_HELD, hard - ours)
        if self.missing() > most:
            raise CheckFailed(
                f"the descriptor limit is not low enough: it would take {self.missing()} connections, and at most "
                f"{most} can be held; set `worker_rlimit_nofile 32;`"
            )
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(max(soft, ours + self.missing() + _MAX_EXTRA), hard), hard))

    def counts(self) -> dict[int, int]:
        """A descriptor at or above the limit, opened before it was lowered, takes no place in the table."""
        return {pid: sum(fd < limit for fd in procfs.descriptors(pid)) for pid, limit in self.limits.items()}

    def missing(self) -> int:
        return sum(self.limits.values()) - sum(self.counts().values())

    def await_rest(self) -> None:
        wait_until(lambda: procfs.are_at_rest(self.limits), _ACCEPT_SECONDS * self._target.scale, interval=0.0002)

    def hold_one(self) -> None:
        # A first byte gets past `listen ... deferred`, and keeps nginx from reusing the slot as idle.
        self._held.open(handshake=False).send(b"\x16" if self._target.endpoint.tls else b"G")

    def fill(self) -> bool:
        """One at a time, so that a short listen backlog does not overflow. Stops early if nginx sheds one."""
        for _ in range(self.missing()):
            self.hold_one()
            self.await_rest()
            if is_readable(self._held.sockets[-1]):
                return False
        # The kernel may wake only a worker that is already full, so it can take extra connections to fill the others.
        extra = 0
        if len(self.limits) > 1:
            extra = min(16 * len(self.limits) + self.missing(), _MAX_EXTRA)

        def is_full() -> bool:
            nonlocal extra
            if self.missing() and extra and len(self._held.sockets) < MAX_HELD:
                extra -= 1
                with suppress(OSError):
                    self.hold_one()
            return not self.missing()

        return wait_until(is_full, _ACCEPT_SECONDS * self._target.scale)


def is_readable(sock: socket.socket) -> bool:
    """Whether the server has answered or closed."""
    poller = select.poll()
    poller.register(sock, select.POLLIN)
    return bool(poller.poll(0))
