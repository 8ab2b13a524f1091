"""Requests on a connection of their own: `get`, `post`, and those that the user gave."""

from __future__ import annotations

import socket
import time
from collections.abc import Sequence
from contextlib import suppress

from proberlib.errors import GaugeUnavailable
from proberlib.hunting.operations import Step
from proberlib.hunting.operations.base import Operation
from proberlib.hunting.options import HuntOptions
from proberlib.hunting.results import Trial
from proberlib.probe import procfs
from proberlib.probe.snapshot import ProcessSnapshot
from proberlib.server.logs import LogTail
from proberlib.server.target import Target
from proberlib.traffic.client import exchange
from proberlib.traffic.held import HeldConnections
from proberlib.traffic.request import NO_STATUS, build_request

BODY = b"field=" + b"x" * 1018
# Requests go one at a time, which keeps pools and caches at one size, unless that would take minutes.
_SLOW_SECONDS = 0.004
_WIDE = 16
_TIMED = 9
# Room left for each request in flight, so that we never exhaust the server ourselves. A proxied one holds three.
_HELD_PER_REQUEST = 6


class Request(Operation):
    """The workload's own requests or, for a path, a GET."""

    def __init__(self, target: Target, step: Step, options: HuntOptions) -> None:
        super().__init__(target, step, options)
        self.requests = self.build(step.workload.path)
        self.endpoint = (step.workload.endpoint or target.endpoint).with_quick_handshakes(target.timeout)
        self._timings: list[float] = []
        workers = target.snapshot(["connections.free", "fds"]).workers
        self.workers = [worker.pid for worker in workers]
        self._wide = max(1, min([_WIDE, *(_room(worker) // _HELD_PER_REQUEST for worker in workers)]))

    def build(self, path: str) -> Sequence[bytes]:
        # As a browser asks, or a compression filter would never run. A POST covers the plain reply.
        return self.step.workload.requests or [build_request(path, compressed=True)]

    def perform(self, count: int) -> int:
        count = min(count, self.width)
        for request in self.requests:
            with HeldConnections(self.endpoint, self.target.timeout) as held:
                self.exchange(self.open(held, count), request)
        return count

    @property
    def is_timed(self) -> bool:
        return len(self._timings) == _TIMED

    @property
    def width(self) -> int:
        """How many requests go at a time."""
        return self._wide if self.is_timed and self.latency > _SLOW_SECONDS else 1

    def open(self, held: HeldConnections, count: int) -> list[socket.socket]:
        for _ in range(count):
            try:
                held.open()
            except TimeoutError:
                raise
            except OSError:
                # A handshake breaks when the worker dies or has no slot, which the log will tell.
                self.statuses[NO_STATUS] += 1
        return held.sockets

    def exchange(self, socks: list[socket.socket], request: bytes) -> list[bool]:
        """Whether each connection stays open afterwards."""
        began = time.monotonic()
        replies = exchange(socks, request, self.target.timeout)
        if not self.is_timed:
            # The median, since a busy machine makes any single request look slow.
            self._timings.append(time.monotonic() - began)
            self.latency = sorted(self._timings)[(len(self._timings) - 1) // 2]
        self.statuses.update(reply.status for reply in replies)
        return [reply.keeps_alive for reply in replies]


def _room(worker: ProcessSnapshot) -> int:
    with suppress(GaugeUnavailable, procfs.Gone):
        return min(worker.number("connections.free"), procfs.descriptor_limit(worker.pid) - worker.number("fds"))
    return 0


class Post(Request):
    def __init__(self, target: Target, step: Step, options: HuntOptions) -> None:
        super().__init__(target, step, options)
        self._log = LogTail(target.log_path(target.master()))

    def build(self, path: str) -> Sequence[bytes]:
        return [build_request(path, method="POST", body=BODY)]

    def review(self, trial: Trial) -> None:
        # When every handler of a folder's path declines the method, nginx answers 403 instead of 405.
        seen = set(self.statuses)
        if trial.doubt and (seen == {405} or (seen == {403} and self._log.first("directory index of"))):
            trial.unexercised = "the handler takes no POST"
