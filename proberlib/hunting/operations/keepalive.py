"""Requests on connections that stay open while the samples are taken, so that growth of their pools shows."""

from __future__ import annotations

import socket
from collections.abc import Sequence

from proberlib.hunting.operations import Step
from proberlib.hunting.operations.base import DoesNotApply
from proberlib.hunting.operations.request import Request
from proberlib.hunting.options import HuntOptions
from proberlib.hunting.results import Trial
from proberlib.server.target import Target
from proberlib.traffic.held import HeldConnections
from proberlib.traffic.request import NO_STATUS, build_request


class KeepAlive(Request):
    def __init__(self, target: Target, step: Step, options: HuntOptions) -> None:
        super().__init__(target, step, options)
        self._held = HeldConnections(self.endpoint, target.timeout)
        self._last_width = 1
        self._closed_by_nginx = 0

    def build(self, path: str) -> Sequence[bytes]:
        return [build_request(path, keep_alive=True, compressed=True)]

    def perform(self, count: int) -> int:
        width = self.width
        # All at once, still within the warm-up, or our own connections would show as growth.
        count = width if width > self._last_width else min(count, width)
        self._last_width = width
        # A second round replaces what nginx closed, so that every sample sees as many connections.
        if self._round(self.open(self._held, count - len(self._held.sockets))[:count]):
            still_open = len(self._held.sockets)
            self._round(self.open(self._held, 1)[still_open:])
        # No reply at all is a crash or a refusal, which the trial reports.
        if self.is_timed and self._closed_by_nginx == self.statuses.total() and NO_STATUS not in self.statuses:
            raise DoesNotApply("nginx closes the connection after every reply, as with `keepalive_timeout 0`")
        return count

    def _round(self, socks: list[socket.socket]) -> bool:
        closed = [sock for sock, alive in zip(socks, self.exchange(socks, self.requests[0]), strict=True) if not alive]
        for sock in closed:
            self._held.sockets.remove(sock)
            sock.close()
        self._closed_by_nginx += len(closed)
        return bool(closed)

    def review(self, trial: Trial) -> None:
        grew = [settled.key.gauge for settled in trial.settled if settled.key.process == "worker"]
        if self._closed_by_nginx and grew:
            life = self.statuses.total() // self._closed_by_nginx
            trial.doubt = (
                f"{', '.join(grew)} grew, but nginx closed the connection after about {life} requests, which would"
                " free a leak in its pool; raise keepalive_requests"
            )

    def close(self) -> None:
        self._held.release()
