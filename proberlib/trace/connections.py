"""Connections that are never closed. One that carries a request is put down to the code that kept that request."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from proberlib.probe.memory import Unreadable
from proberlib.trace.ledger import Ledger, Taking
from proberlib.trace.request_history import RequestHistories
from proberlib.trace.tracee import OnReturn, Thread, Tracee

CONNECTION, REQUEST = "connection", "request"
# In ngx_connection_t.
_DESCRIPTOR = 24


class Connections(Ledger):
    gauges = ("connections_used",)

    def __init__(self) -> None:
        super().__init__()
        self._histories = RequestHistories()
        self._by_descriptor: dict[tuple[Tracee, int], Taking] = {}
        """Each stream of HTTP/2 has a connection of its own making, which shares only this with the real one."""

    def attach(self, process: Tracee) -> None:
        process.hook_nginx(
            {
                "ngx_get_connection": self._get,
                **dict.fromkeys(("ngx_free_connection", "ngx_close_connection"), self._free),
            }
        )
        self._histories.attach(process)

    def ended(self, process: Tracee) -> None:
        super().ended(process)
        self._histories.ended(process)

    def _get(self, thread: Thread) -> OnReturn:
        taking = self.taking(thread, CONNECTION, 0, {"connections_used": 1})
        self._by_descriptor[thread.process, thread.registers.argument(0) & 0xFFFFFFFF] = taking
        return self.enter_at_result(taking)

    def _free(self, thread: Thread) -> None:
        self.give_back(thread, thread.registers.argument(0))

    def survivors(self) -> Iterator[Taking]:
        for process, history in self._histories.still_open():
            with suppress(Unreadable):
                taking = self.held[process.pid].get(history.connection)
                taking = taking or self._by_descriptor.get(
                    (process, process.memory.integer(history.connection + _DESCRIPTOR))
                )
                if taking and (lead := history.lead()):
                    taking.resource, taking.trail, taking.detail = REQUEST, lead.trail, lead.proof
                    taking.handler = lead.handler or history.handler
        return super().survivors()
