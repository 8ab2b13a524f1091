"""Clients that leave in the head, in the body or before the reply, with a reset or a plain close."""

from __future__ import annotations

import itertools
import socket
from collections.abc import Sequence
from contextlib import suppress

from proberlib.hunting.operations import Step
from proberlib.hunting.operations.request import BODY, Request
from proberlib.hunting.options import HuntOptions
from proberlib.probe import procfs
from proberlib.server.target import Target
from proberlib.traffic.connection import reset
from proberlib.traffic.held import HeldConnections
from proberlib.traffic.request import build_request
from proberlib.waiting import wait_until


class Abort(Request):
    def __init__(self, target: Target, step: Step, options: HuntOptions) -> None:
        super().__init__(target, step, options)
        whole = self.requests[0]
        cuts = (whole, build_request(step.workload.path, method="POST", body=BODY)[: -len(BODY) // 2], whole[:-4])
        self._exits = itertools.cycle(list(itertools.product(cuts, (reset, socket.socket.close))))

    def build(self, path: str) -> Sequence[bytes]:
        return [build_request(path)]

    def perform(self, count: int) -> int:
        # Whole requests come first, to learn the path's status and how long it takes.
        if not self.is_timed:
            return super().perform(1)
        count, open_before = min(count, self.width), self._open_descriptors()
        with HeldConnections(self.endpoint, self.target.timeout) as held:
            exits = list(zip(self.open(held, count), self._exits, strict=False))
            for sock, (part, _) in exits:
                with suppress(ConnectionError):
                    sock.sendall(part)
            # A request that nginx has not read yet would never reach the module.
            wait_until(self._workers_rest, self.target.timeout, interval=0.0001)
            for sock, (_, leave) in exits:
                leave(sock)
        # A handler that overlooks the abort runs on. Outpacing it would exhaust the slots through our own fault.
        wait_until(lambda: self._open_descriptors() <= open_before, 2 * self.latency + 0.002, interval=0.0005)
        return count

    def _workers_rest(self) -> bool:
        with suppress(procfs.Gone):
            return all(procfs.rest_mark(pid) is not None for pid in self.workers)
        return True

    def _open_descriptors(self) -> int:
        with suppress(procfs.Gone, PermissionError):
            return sum(len(procfs.descriptors(pid)) for pid in self.workers)
        return 0
