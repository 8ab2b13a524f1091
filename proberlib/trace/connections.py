"""Connections that are never closed. One that carries a request is put down to the handler that kept it."""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import NamedTuple

from proberlib.probe.readers.connections import REQUEST_WORDS
from proberlib.trace.ledger import Ledger
from proberlib.trace.tracee import Hook, OnReturn, Thread, Tracee
from proberlib.trace.unwind import Place

CONNECTION, REQUEST = "connection", "request"
_PHASES = ("ngx_http_core_generic_phase", "ngx_http_core_rewrite_phase", "ngx_http_core_access_phase")
# In ngx_http_request_t, counted in words from `main`, which in a main request points at the request itself.
_CONTENT_HANDLER = 6
# A new request's `count` of 1, and the 51 subrequests that it may still make.
_FRESH_COUNT = struct.pack("HB", 1, 51)


def on_phases(hook: Callable[[Thread, bool], None]) -> dict[str, Hook]:
    """The hooks for each call of a request's handler. `hook` is also told whether the phase is that of content."""
    hooks: dict[str, Hook] = dict.fromkeys(_PHASES, lambda thread: hook(thread, False))
    return hooks | {"ngx_http_core_content_phase": lambda thread: hook(thread, True)}


def handler_of(thread: Thread, *, is_content: bool) -> Place | None:
    """The function that this phase is about to call."""
    memory, request = thread.process.memory, thread.registers.argument(0)
    words = memory.words(request, REQUEST_WORDS)
    handler = 0
    if is_content and request in words:
        handler = words[words.index(request) + _CONTENT_HANDLER]
    # The phase's own handler is the second word of the second argument.
    handler = handler or memory.word(thread.registers.argument(1) + 8)
    holder = thread.process.objects.at(handler)
    return Place(holder, handler - holder.start) if holder else None


class _Call(NamedTuple):
    """The last call of a handler for a request."""

    request: int
    stack_pointer: int
    references: int
    kept_a_reference: bool = False


class Connections(Ledger):
    gauges = ("connections_used",)

    def __init__(self) -> None:
        super().__init__()
        self._calls: dict[tuple[int, int], _Call] = {}
        self._count_at: int | None = None

    def attach(self, process: Tracee) -> None:
        process.hook_nginx(
            {
                "ngx_get_connection": self._get,
                **dict.fromkeys(("ngx_free_connection", "ngx_close_connection"), self._free),
                **on_phases(self._call_handler),
            }
        )

    def _get(self, thread: Thread) -> OnReturn:
        return self.enter_at_result(self.taking(thread, CONNECTION, 0, {"connections_used": 1}))

    def _free(self, thread: Thread) -> None:
        self.give_back(thread, thread.registers.argument(0))
        self._calls.pop((thread.process.pid, thread.registers.argument(0)), None)

    def _call_handler(self, thread: Thread, is_content: bool) -> None:
        process = thread.process
        request = thread.registers.argument(0)
        data = process.memory.read(request, 8 * REQUEST_WORDS)
        words = struct.unpack(f"{REQUEST_WORDS}Q", data)
        taking = self.held[process.pid].get(words[1])
        if taking is None or request not in words:
            return
        main = words.index(request)
        if self._an_earlier_handler_kept_it(thread, (process.pid, taking.handle), self._references(data, 8 * main)):
            return
        taking.resource = REQUEST
        taking.trail = thread.trail()
        if handler := handler_of(thread, is_content=is_content):
            taking.trail.callee = (handler,)

    def _references(self, request: bytes, start: int) -> int:
        if self._count_at is None and (found := request.find(_FRESH_COUNT, start)) >= 0:
            self._count_at = found
        return int(struct.unpack_from("H", request, self._count_at)[0]) if self._count_at else 1

    def _an_earlier_handler_kept_it(self, thread: Thread, key: tuple[int, int], references: int) -> bool:
        """A handler that adds a reference and lets the phases go on is to blame, and not the one that answers."""
        now = _Call(thread.registers.argument(0), thread.registers.sp, references)
        last = self._calls.get(key, now)
        # An internal redirect adds one too, but runs its phases deeper in the stack.
        is_same_run = last.request == now.request and last.stack_pointer == now.stack_pointer
        kept = is_same_run and references > last.references
        self._calls[key] = now._replace(kept_a_reference=kept or (last.kept_a_reference and references > 1))
        return self._calls[key].kept_a_reference
