"""The things that a hunt does over and over."""

from __future__ import annotations

import itertools
import socket
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from proberlib.errors import GaugeUnavailable, UsageError
from proberlib.oracles.pending import time_to_last_timer
from proberlib.probe import procfs
from proberlib.probe.snapshot import ProcessSnapshot
from proberlib.server.reload import StillRetiring, have_exited, reload
from proberlib.server.target import Target
from proberlib.traffic.client import exchange
from proberlib.traffic.connection import reset
from proberlib.traffic.held import HeldConnections
from proberlib.traffic.request import NO_STATUS, build_request
from proberlib.waiting import wait_until

DEFAULT_OPERATIONS = ("get", "post", "keepalive", "abort", "reload")
_BODY = b"field=" + b"x" * 1018
# Requests go one at a time, which keeps pools and caches at one size, unless that would take minutes.
_SLOW_SECONDS = 0.004
_WIDE = 16
_TIMED = 9
# Room left for each request in flight, so that we never exhaust the server ourselves. A proxied one holds three.
_HELD_PER_REQUEST = 6
# An old worker with no client left has only timers to wait for.
_RETIRE_SECONDS = 5
_LATE_TIMER_SECONDS = 25


class Operation(ABC):
    """Belongs to one server. `perform` is asked for `count` more operations, and says how many it did."""

    def __init__(self, target: Target, name: str, path: str | None = None) -> None:
        self.target = target
        self.name = name
        self.path = path
        self.statuses: Counter[int] = Counter()
        self.latency = 0.0

    @abstractmethod
    def perform(self, count: int) -> int: ...

    def close(self) -> None:  # noqa: B027
        """Let go of what is held between operations."""


class Request(Operation):
    """A connection for each request."""

    def __init__(self, target: Target, name: str, path: str, request: bytes) -> None:
        super().__init__(target, name, path)
        self._request = request
        self._endpoint = target.endpoint.with_quick_handshakes(target.timeout)
        self._timings: list[float] = []
        workers = target.snapshot(["connections.free", "fds"]).workers
        self._workers = [worker.pid for worker in workers]
        self._wide = max(1, min([_WIDE, *(_room(worker) // _HELD_PER_REQUEST for worker in workers)]))

    def _open(self, held: HeldConnections, count: int) -> list[socket.socket]:
        for _ in range(count):
            try:
                held.open()
            except TimeoutError:
                raise
            except OSError:
                # A handshake breaks when the worker dies or has no slot, which the log will tell.
                self.statuses[NO_STATUS] += 1
        return held.sockets

    def _exchange(self, socks: list[socket.socket]) -> list[bool]:
        began = time.monotonic()
        replies = exchange(socks, self._request, self.target.timeout)
        if len(self._timings) < _TIMED:
            # The median, since a busy machine makes any single request look slow.
            self._timings.append(time.monotonic() - began)
            self.latency = sorted(self._timings)[(len(self._timings) - 1) // 2]
        self.statuses.update(reply.status for reply in replies)
        return [reply.keeps_alive for reply in replies]

    def _width(self) -> int:
        return self._wide if len(self._timings) == _TIMED and self.latency > _SLOW_SECONDS else 1

    def perform(self, count: int) -> int:
        count = min(count, self._width())
        with HeldConnections(self._endpoint, self.target.timeout) as held:
            self._exchange(self._open(held, count))
        return count


def _room(worker: ProcessSnapshot) -> int:
    with suppress(GaugeUnavailable, procfs.Gone):
        return min(worker.number("connections.free"), procfs.descriptor_limit(worker.pid) - worker.number("fds"))
    return 0


class KeepAlive(Request):
    """Connections that stay open while the samples are taken, so that growth of their pools shows."""

    def __init__(self, target: Target, path: str) -> None:
        super().__init__(target, "keepalive", path, build_request(path, keep_alive=True, compressed=True))
        self._held = HeldConnections(self._endpoint, target.timeout)
        self._last_width = 1

    def perform(self, count: int) -> int:
        width = self._width()
        # All at once, still within the warm-up, or our own connections would show as growth.
        count = width if width > self._last_width else min(count, width)
        self._last_width = width
        # A second round replaces what nginx closed, so that every sample sees as many connections.
        if self._round(self._open(self._held, count - len(self._held.sockets))[:count]):
            still_open = len(self._held.sockets)
            self._round(self._open(self._held, 1)[still_open:])
        return count

    def _round(self, socks: list[socket.socket]) -> bool:
        closed = [sock for sock, alive in zip(socks, self._exchange(socks), strict=True) if not alive]
        for sock in closed:
            self._held.sockets.remove(sock)
            sock.close()
        return bool(closed)

    def close(self) -> None:
        self._held.release()


class Abort(Request):
    """Clients that leave in the head, in the body or before the reply, with a reset or a plain close."""

    def __init__(self, target: Target, path: str) -> None:
        super().__init__(target, "abort", path, build_request(path))
        cuts = (self._request, build_request(path, method="POST", body=_BODY)[: -len(_BODY) // 2], self._request[:-4])
        self._ways = itertools.cycle(list(itertools.product(cuts, (reset, socket.socket.close))))

    def perform(self, count: int) -> int:
        # Whole requests come first, to learn the path's status and how long it takes.
        if len(self._timings) < _TIMED:
            return super().perform(1)
        count, open_before = min(count, self._width()), self._open_descriptors()
        with HeldConnections(self._endpoint, self.target.timeout) as held:
            ways = list(zip(self._open(held, count), self._ways, strict=False))
            for sock, (part, _) in ways:
                with suppress(ConnectionError):
                    sock.sendall(part)
            # A request that nginx has not read yet would never reach the module.
            wait_until(self._workers_rest, self.target.timeout, interval=0.0001)
            for sock, (_, leave) in ways:
                leave(sock)
        # A handler that overlooks the abort runs on. Outpacing it would exhaust the slots through our own fault.
        wait_until(lambda: self._open_descriptors() <= open_before, 2 * self.latency + 0.002, interval=0.0005)
        return count

    def _workers_rest(self) -> bool:
        with suppress(procfs.Gone):
            return all(procfs.rest_mark(pid) is not None for pid in self._workers)
        return True

    def _open_descriptors(self) -> int:
        with suppress(procfs.Gone, PermissionError):
            return sum(len(procfs.descriptors(pid)) for pid in self._workers)
        return 0


class Reload(Operation):
    def perform(self, count: int) -> int:
        try:
            reload(self.target, drain=True, retire_seconds=_RETIRE_SECONDS)
        except StillRetiring as error:
            self._await_pending_timers(error)
        return 1

    def _await_pending_timers(self, overdue: StillRetiring) -> None:
        """A worker that leaves once its timers have run was only late. One that sets new ones never will."""
        old = [p for p in self.target.snapshot(["timers"], "inventory").processes if p.role == "retiring"]
        patience = time_to_last_timer(old, _LATE_TIMER_SECONDS * self.target.scale) + 0.5 * self.target.scale
        if not wait_until(lambda: have_exited(self.target.master(), [p.pid for p in old]), patience):
            raise overdue


class Call(Operation):
    """The user's own. A result with a `status` or `status_code` is counted."""

    def __init__(self, target: Target, name: str, function: Callable[[], object]) -> None:
        super().__init__(target, name)
        self._function = function

    def perform(self, count: int) -> int:
        result = self._function()
        status = getattr(result, "status", getattr(result, "status_code", None))
        if isinstance(status, int):
            self.statuses[status] += 1
        return 1


def built_in(target: Target, name: str, path: str) -> Operation:
    match name:
        case "get":
            # As a browser asks, or a compression filter would never run. A POST covers the plain reply.
            return Request(target, name, path, build_request(path, compressed=True))
        case "post":
            return Request(target, name, path, build_request(path, method="POST", body=_BODY))
        case "keepalive":
            return KeepAlive(target, path)
        case "abort":
            return Abort(target, path)
        case "reload":
            return Reload(target, name)
    raise UsageError(f"no operation {name!r}; there are {', '.join(DEFAULT_OPERATIONS)}")
