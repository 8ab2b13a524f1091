"""WebSockets: messages on one that stays open, and whole sessions that end with a close or an abort."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from proberlib.hunting.operations.base import DoesNotApply
from proberlib.hunting.operations.request import RequestOperation, fresh
from proberlib.hunting.options import HuntOptions
from proberlib.hunting.plan.step import Step
from proberlib.server.target import Target
from proberlib.traffic.client import Client, Http1Client
from proberlib.traffic.request import NO_STATUS, Request
from proberlib.traffic.websocket import WebSocket, upgrade
from proberlib.waiting import wait_until

_UPGRADED = 101
_FIRST_REPLY_SECONDS = 0.25


class WebSockets(RequestOperation):
    ways = ("messages", "close", "abort")
    provokes_errors = True

    def __init__(self, target: Target, step: Step, options: HuntOptions) -> None:
        super().__init__(target, step, options)
        if self.endpoint.protocols == ("http2",):
            raise DoesNotApply("a WebSocket needs HTTP/1.1, which the listener does not take")
        self._is_text = itertools.cycle((True, False))
        self._exits = itertools.cycle(itertools.product((Client.reset, Client.close), (False, True)))
        self._lasting: WebSocket | None = None
        self._replies = self._takes_messages = True
        self._sent = 0

    def build(self) -> Sequence[Request]:
        return [upgrade(self.step.workload.requests[0])]

    def perform(self, count: int) -> int:
        if self.step.way == "messages":
            self._lasting = self._lasting or self._open()
            if self._lasting and not self._talk(self._lasting):
                self.close()
                self._lasting = self._open()
        else:
            open_before = self.open_descriptors()
            if socket := self._open():
                try:
                    self._talk(socket)
                    self._leave(socket)
                finally:
                    socket.client.close()
            # Outpacing a handler that is slow to notice would exhaust the slots through our own fault.
            wait_until(lambda: self.open_descriptors() <= open_before, 2 * self.latency + 0.002, interval=0.0005)
        return 1

    def _open(self) -> WebSocket | None:
        request = fresh(self.requests[0])
        client = self.connect(request, "http1")
        if not isinstance(client, Http1Client):
            return None
        socket = None
        try:
            self.exchange([(client, request)])
            status = client.response.status
            if status == _UPGRADED:
                socket = WebSocket(client)
            elif _UPGRADED not in self.statuses and client.status != NO_STATUS:
                raise DoesNotApply(f"the upgrade to a WebSocket was answered with {status}, not 101")
        finally:
            if socket is None:
                client.close()
        return socket

    def _talk(self, socket: WebSocket) -> bool:
        """A message and a ping. Return whether the WebSocket is still open once the server has handled them."""
        if self._takes_messages:
            socket.send_message(fresh(self.step.path_workload.with_body()).body, is_text=next(self._is_text))
        socket.ping()
        self._sent += 1
        if self._sent == 1:
            self._replies = socket.await_frame(_FIRST_REPLY_SECONDS * self.target.scale)
        elif self._replies and not socket.await_frame(self.target.timeout):
            raise TimeoutError(f"the WebSocket stopped answering after {self._sent - 1} messages")
        if not self._replies:
            self.await_workers()
        # A subscriber may only listen. From then on it just pings.
        self._takes_messages = self._takes_messages and (socket.is_open or self._sent > 2)
        return socket.is_open

    def _leave(self, socket: WebSocket) -> None:
        if self.step.way == "close":
            socket.close_politely()
            return
        leave, in_a_message = next(self._exits)
        if in_a_message:
            socket.send_half_a_message(fresh(self.step.path_workload.with_body()).body)
            self.await_workers()
        leave(socket.client)

    def close(self) -> None:
        if self._lasting:
            self._lasting.client.close()
            self._lasting = None
