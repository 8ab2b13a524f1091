"""Drives accept() to a witnessed EMFILE, and checks that nginx lives through it and recovers."""

from __future__ import annotations

import socket
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

from proberlib.errors import CheckFailed
from proberlib.oracles.descriptor_table import DescriptorTables, is_readable
from proberlib.probe import procfs
from proberlib.server.error_log import LogCursor, parse_line
from proberlib.server.server import Server, target_of
from proberlib.server.target import Target
from proberlib.traffic.held import HeldConnections
from proberlib.traffic.reading import read_response
from proberlib.traffic.request import build_request
from proberlib.waiting import wait_until

EMFILE_LINE = r"accept4?\(\) failed \(24: "
_NO_SLOTS_LINE = "worker_connections are not enough"
_OWN_EMFILE_LINE = r"^(?!.*accept4?\(\) failed).*Too many open files"
_NOT_REACHED = "not reached: the worker was never out of descriptors"
_WITNESS_SECONDS = 2
# nginx tries to accept again after accept_mutex_delay, which is 500 ms unless the conf says otherwise.
_RECOVERY_SECONDS = 5

Note = Callable[[str], object]
Check = Callable[[str], AbstractContextManager[Note]]


@dataclass
class Starved:
    held: int = 0
    limit: int = 0
    log_line: str = ""
    recovery_s: float = float("nan")
    """From the release to the waiting client's answer. Set when the block ends."""


def _raising(_description: str) -> AbstractContextManager[Note]:
    return nullcontext(lambda _: None)


@contextmanager
def starve_fds(server: Server, path: str = "/", *, check: Check = _raising) -> Iterator[Starved]:
    """Run the block while every worker is out of descriptors, then release them and wait for recovery.

    Each of the five steps runs inside `check(description)`; pass `Tap.check` to get a test line for each.
    """
    target = target_of(server)
    target.expected_in_log.append(EMFILE_LINE)
    with (
        HeldConnections(target.endpoint, target.timeout) as held,
        HeldConnections(target.endpoint, target.timeout) as spared,
    ):
        starvation = _Starvation(target, path, held, spared)

        def step(description: str, action: Callable[[], str]) -> None:
            with check(description) as note:
                try:
                    note(action())
                except procfs.Gone as gone:
                    raise CheckFailed(f"worker {gone} died under the pressure") from None
                except OSError as error:
                    raise CheckFailed(f"{description}: no ({error})") from None

        step("the descriptor limit is in force in the worker", starvation.check_limit)
        step("accept() failed with EMFILE", starvation.exhaust)
        step("connection slots were still free", starvation.check_slots)
        step("an earlier connection is served, and a new client waits", starvation.check_service)
        yield starvation.result
        step("after release, the waiting client and a fresh one are served", starvation.recover)


class _Starvation:
    """Each step returns what it saw. `spared` holds the waiting client, which outlasts the release."""

    def __init__(self, target: Target, path: str, held: HeldConnections, spared: HeldConnections) -> None:
        self._target = target
        self._path = path
        self._held = held
        self._spared = spared
        self._tables: DescriptorTables | None = None
        self.result = Starved()
        try:
            self._usual_status = target.get(path).status
        except OSError as error:
            raise CheckFailed(f"GET {path} on {target.endpoint} fails before any pressure: {error}") from None

    def _limited_tables(self) -> DescriptorTables:
        """Under `Tap.check` a step runs even if an earlier one has failed."""
        if self._tables is None:
            raise CheckFailed(_NOT_REACHED)
        return self._tables

    def _full_tables(self) -> DescriptorTables:
        if not self.result.log_line:
            raise CheckFailed(_NOT_REACHED)
        return self._limited_tables()

    def check_limit(self) -> str:
        self._before = self._target.snapshot(["connections.free", "fds"])
        pid = self._before.workers[0].pid
        master = procfs.status(pid).ppid
        workers = [worker.pid for worker in self._before.workers]
        if not self._target.outside:
            workers = procfs.workers_of(master) or workers
        self._log = LogCursor(self._target.log_path(pid))
        if not self._log.is_readable:
            raise CheckFailed("the error log, one of the two witnesses, cannot be read; set PROBER_ERROR_LOG")
        tables = DescriptorTables(self._target, workers, self._held)
        tables.require_lowered(master)
        self._tables, self.result.limit = tables, tables.limits[workers[0]]
        return f"limit {self.result.limit}, {tables.counts()[workers[0]]} open at rest"

    def exhaust(self) -> str:
        tables = self._limited_tables()
        self._earlier = self._held.open()
        self._earlier.sendall(build_request(self._path)[:1])
        tables.await_rest()
        is_full = tables.fill()
        self.result.held = len(self._held.sockets)
        if not is_full:
            counts = ", ".join(f"{count} of {tables.limits[pid]}" for pid, count in tables.counts().items())
            cause = "connection slots ran out first" if self._log.first(_NO_SLOTS_LINE) else "it stopped accepting"
            raise CheckFailed(f"the worker got to {counts} descriptors and no further: {cause}")
        tables.hold_one()
        line = wait_until(lambda: self._log.first(EMFILE_LINE), _WITNESS_SECONDS * self._target.scale)
        if not line:
            raise CheckFailed(f"the worker is at its limit, but {self._log.path} has no new EMFILE line from accept()")
        if tables.missing():
            raise CheckFailed(f"the log shows EMFILE, but the worker has {tables.missing()} descriptors to spare")
        self.result.log_line = line
        at_limit = f"{self.result.limit} of {self.result.limit} descriptors"
        return f"{self.result.held} connections held, {at_limit} open\n{parse_line(line).summary}"

    def check_slots(self) -> str:
        tables = self._limited_tables()
        if line := self._log.first(_NO_SLOTS_LINE):
            raise CheckFailed(f"this is slot exhaustion: raise worker_connections above {self.result.limit}", [line])
        self._full_tables()
        if self._target.outside:
            free = min(w.number("connections.free") for w in self._target.snapshot(["connections.free"]).workers)
        else:
            # A probe cannot answer now. Each descriptor taken since it last did took one slot.
            taken = max(tables.limits.values()) - self._before.number("fds")
            free = self._before.number("connections.free") - taken
        if free < 1:
            raise CheckFailed(f"no connection slot is free: raise worker_connections above {self.result.limit}")
        return f"{free} slots free"

    def check_service(self) -> str:
        tables = self._full_tables()
        self._earlier.sendall(build_request(self._path, keep_alive=True)[1:])
        status = read_response(self._earlier, self._target.timeout).status
        # A handler that needs a descriptor of its own can do no better than to say so and answer with an error.
        excused = status >= 500 and self._log.first(_OWN_EMFILE_LINE)
        if status != self._usual_status and not excused:
            raise CheckFailed(f"the earlier connection got status {status}, not {self._usual_status} as before")

        # If nginx closed that connection after answering, its descriptor must be taken again.
        tables.await_rest()
        tables.fill()
        waiting = self._spared.open(handshake=False)
        if not self._target.endpoint.tls:
            waiting.sendall(build_request(self._path))
        tables.await_rest()
        if is_readable(waiting) or tables.missing():
            raise CheckFailed(
                "a new client was answered or dropped, though the worker should have no descriptor for it"
            )
        if excused:
            return f"the earlier connection got {status}, as its handler had no descriptor either"
        return f"the earlier connection got {status}"

    def recover(self) -> str:
        tables = self._full_tables()
        timeout = _RECOVERY_SECONDS * self._target.scale
        released = time.monotonic()
        self._held.release()
        try:
            statuses = [self._answer(waiting, timeout) for waiting in self._spared.sockets]
            self.result.recovery_s = time.monotonic() - released
            statuses.append(self._answer(self._spared.open(handshake=False), timeout, fresh=True))
        except TimeoutError:
            raise CheckFailed(f"the worker did not recover: no answer {timeout} s after the release") from None
        # This raises Gone if a worker has died.
        tables.counts()
        if set(statuses) != {self._usual_status}:
            raise CheckFailed(f"after the release clients got status {statuses}, not {self._usual_status} as before")
        return f"both got {self._usual_status}; recovered in {self.result.recovery_s * 1000:.0f} ms"

    def _answer(self, sock: socket.socket, timeout: float, *, fresh: bool = False) -> int:
        sock.settimeout(timeout)
        with self._target.endpoint.handshake(sock) as ready:
            if fresh or self._target.endpoint.tls:
                ready.sendall(build_request(self._path))
            return read_response(ready, timeout).status
