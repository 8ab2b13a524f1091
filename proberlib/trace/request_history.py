"""Follows each HTTP request through the modules, to say who kept it from ending.

Nothing is called when a request is forgotten, so the answer comes from its history. The best lead is an increment of
`r->main->count` that was never undone. To see those, every instruction that writes to that member gets a breakpoint.
Unlike a hardware watchpoint, this follows any number of requests and works under any hypervisor. A write that has no
breakpoint, as through a pointer to the member itself, is noticed at the next hook and put down to the running handler.

The next best lead is a filter that holds the reply back.
"""

from __future__ import annotations

import os
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from typing import NamedTuple

from proberlib.probe.memory import Unreadable
from proberlib.probe.requests import ALL_WORDS
from proberlib.trace import x86_64_code
from proberlib.trace.filters import FilterCalls, filters_in, flags_of, nginx_and_modules
from proberlib.trace.frames import function_of
from proberlib.trace.lines import lines_at
from proberlib.trace.objects import Object
from proberlib.trace.references import CountChange, never_undone
from proberlib.trace.stack import is_source_of_a_module
from proberlib.trace.tracee import OnReturn, Thread, Tracee, Trail, Watcher
from proberlib.trace.unwind import Place

KEPT_REFERENCE = "this reference in r->main->count is never given back"
HELD_BY_FILTER = "this filter holds the reply back"

_PHASES = ("ngx_http_core_generic_phase", "ngx_http_core_rewrite_phase", "ngx_http_core_access_phase")
# What these call is no longer the doing of a module further out, which may have redirected the request.
_RUNS_PHASES = re.compile(r"ngx_http_(core_\w*phases?|handler|run_posted_requests)")
# In ngx_http_request_t, counted in words from `main`, which in a main request points at the request itself.
_CONTENT_HANDLER = 6
# A new request's `count` of 1, and the 51 subrequests that it may still make. `blocked` follows, and keeps it too.
_COUNTS = struct.Struct("HBB")
_FRESH_COUNT = _COUNTS.pack(1, 51, 0)
_BLOCKED = 3
_CUT_OFF = (408, 499)


class Lead(NamedTuple):
    """The code that is most likely to have kept a request."""

    trail: Trail
    proof: str = ""
    """KEPT_REFERENCE or HELD_BY_FILTER. Empty if it only had the request last."""
    handler: Trail | None = None
    """The call of the phase's handler that was the latest when a reference was kept."""


class _Write(NamedTuple):
    """A change of the count. Its stack is unwound only if the request is never freed."""

    trail: Trail
    is_for_subrequest: bool
    is_in_content_phase: bool
    handler: Trail | None


@dataclass
class RequestHistory:
    """That of one main request, with its subrequests."""

    connection: int
    count: int = 1
    handler: Trail | None = None
    """The call of the latest handler of a phase."""
    is_in_subrequest: bool = False
    is_in_content_phase: bool = False
    is_end_put_off: bool = False
    """It was finalized, and nginx kept its reference, as it does while a reply is still being written."""
    lead_when_cut_off: Lead | None = None
    """What kept it until its client left or timed out. nginx may then drop all of its references at once."""
    pending: _Write | None = None
    """An instruction that was about to write to the count when we last looked."""
    writes: list[tuple[int, _Write]] = field(default_factory=list)
    filters: FilterCalls = field(default_factory=FilterCalls)

    def write_at(self, trail: Trail) -> _Write:
        return _Write(trail, self.is_in_subrequest, self.is_in_content_phase, self.handler)

    def leave_subrequest(self, _: int) -> None:
        self.is_in_subrequest = False

    def note_count(self, count: int) -> None:
        write, self.pending = self.pending, None
        if write is None and self.handler:
            write = self.write_at(self.handler)
        if write and count != self.count:
            self.writes.append((count - self.count, write))
        if count < self.count:
            self.is_end_put_off = False
        self.count = count

    def holding_filter(self) -> Lead | None:
        trail = self.filters.holding_back(is_end_put_off=self.is_end_put_off)
        return Lead(trail, HELD_BY_FILTER) if trail else None

    def proven_lead(self) -> Lead | None:
        if self.is_end_put_off:
            return self.holding_filter() or self._kept_reference()
        return self._kept_reference() or self.holding_filter()

    def lead(self) -> Lead | None:
        return self.proven_lead() or (Lead(self.handler) if self.handler else None)

    def _kept_reference(self) -> Lead | None:
        writes = {write.trail.places: write for _, write in self.writes}
        kept = [one for one in never_undone([_change(*write) for write in self.writes]) if one.module]
        if not kept:
            return None
        write = writes[kept[-1].places]
        # Only a handler's own trail has a callee, and that stands for a write which was not seen.
        return Lead(write.trail, "" if write.trail.callee else KEPT_REFERENCE, write.handler)


def _change(amount: int, write: _Write) -> CountChange:
    places = write.trail.places
    names = {place: function_of(place) or "" for place in places if place.object.is_executable}
    own = list(takewhile(lambda place: not _RUNS_PHASES.fullmatch(names.get(place, "")), places))
    module = next(filter(None, map(_module_at, own)), None)
    is_for_subrequest = write.is_for_subrequest or names.get(places[0]) == "ngx_http_subrequest"
    return CountChange(amount, module, places, not _module_at(places[0]), is_for_subrequest, write.is_in_content_phase)


def _module_at(place: Place) -> str | None:
    """One that is built into nginx is known by the folder of its source, if the binary has its lines."""
    if place.object.kind == "module":
        return place.object.path
    if place.object.is_executable:
        for line in lines_at(place.object.path, place.offset):
            if line.file and is_source_of_a_module(line.file):
                return os.path.dirname(line.file) or line.file
    return None


class _Layout(NamedTuple):
    """Where `main` and `count` are in a request, in bytes."""

    main_at: int
    count_at: int


class RequestHistories(Watcher):
    def __init__(self) -> None:
        self._open: dict[tuple[Tracee, int], RequestHistory] = {}
        self._layout: _Layout | None = None
        self._with_stores: set[Tracee] = set()
        self.latest: RequestHistory | None = None
        """That of the last request to begin, whether or not it has ended."""

    def attach(self, process: Tracee) -> None:
        process.hook_nginx(
            {
                **dict.fromkeys(_PHASES, partial(self._calling_handler, is_content=False)),
                "ngx_http_core_content_phase": partial(self._calling_handler, is_content=True),
                "ngx_http_finalize_request": self._finalizing,
                "ngx_http_free_request": self._freeing,
            }
        )
        for place in filters_in(process):
            process.hook(place.object.start + place.offset, partial(self._filtering, place.object))

    def ended(self, process: Tracee) -> None:
        self._open = {key: history for key, history in self._open.items() if key[0] is not process}

    def still_open(self) -> Iterator[tuple[Tracee, RequestHistory]]:
        """The oldest first. The processes must still be held."""
        for (process, request), history in self._open.items():
            with suppress(Unreadable):
                self._look_at_count(process, request, history)
            yield process, history

    def _look_at_count(self, process: Tracee, request: int, history: RequestHistory) -> None:
        assert self._layout
        count, _, blocked = _COUNTS.unpack(process.memory.read(request + self._layout.count_at, _COUNTS.size))
        history.note_count(count + blocked)

    def _history_of(self, thread: Thread) -> RequestHistory | None:
        """For a hook on a function whose first argument is a request. The history is brought up to date."""
        process, request = thread.process, thread.registers.argument(0)
        if process.memory.read(request, 4) != b"HTTP":
            return None
        self._layout = self._layout or _layout_of(process, request)
        if self._layout is None:
            return None
        if process not in self._with_stores:
            self._with_stores.add(process)
            self._hook_stores(process, self._layout.count_at)
        main = process.memory.word(request + self._layout.main_at)
        if (process, main) not in self._open:
            self._open[process, main] = self.latest = RequestHistory(process.memory.word(main + 8))
        history = self._open[process, main]
        self._look_at_count(process, main, history)
        history.is_in_subrequest = request != main
        return history

    def _hook_stores(self, process: Tracee, distance: int) -> None:
        for holder in nginx_and_modules(process):
            for store in x86_64_code.stores(holder.path, (distance, distance + _BLOCKED)):
                process.hook(holder.start + store.offset, partial(self._storing, store))

    def _storing(self, store: x86_64_code.StoreInstruction, thread: Thread) -> None:
        request = store.base(thread.registers)
        if history := self._open.get((thread.process, request)):
            self._look_at_count(thread.process, request, history)
            history.pending = history.write_at(thread.trail())

    def _calling_handler(self, thread: Thread, *, is_content: bool) -> None:
        if not (history := self._history_of(thread)):
            return
        if not history.is_in_subrequest:
            history.is_in_content_phase = is_content
        history.handler = thread.trail()
        if handler := self._next_handler(thread, is_content=is_content):
            history.handler.callee = (handler,)
            self.called_handler(history.handler)

    def called_handler(self, call: Trail) -> None:
        """For a subclass. The trail's `callee` is the handler."""

    def _next_handler(self, thread: Thread, *, is_content: bool) -> Place | None:
        """The function that this phase is about to call."""
        assert self._layout
        memory, address = thread.process.memory, 0
        if is_content:
            address = memory.word(thread.registers.argument(0) + self._layout.main_at + 8 * _CONTENT_HANDLER)
        # The phase's own handler is the second word of the second argument.
        address = address or memory.word(thread.registers.argument(1) + 8)
        holder = thread.process.objects.at(address)
        return Place(holder, address - holder.start) if holder else None

    def _finalizing(self, thread: Thread) -> OnReturn | None:
        if not (history := self._history_of(thread)):
            return None
        if thread.registers.argument(1) in _CUT_OFF:
            history.lead_when_cut_off = history.lead_when_cut_off or history.proven_lead()
        history.is_end_put_off = True
        return history.leave_subrequest if history.is_in_subrequest else None

    def _freeing(self, thread: Thread) -> None:
        self._open.pop((thread.process, thread.registers.argument(0)), None)

    def _filtering(self, holder: Object, thread: Thread) -> OnReturn | None:
        if not (history := self._history_of(thread)):
            return None
        assert self._layout
        request = thread.registers.argument(0)
        read_flags = partial(flags_of, thread.process.memory, request, self._layout.count_at + _COUNTS.size)
        history.filters.enter(holder, thread.trail(), read_flags())
        return lambda result: history.filters.leave(result, read_flags())


def _layout_of(process: Tracee, request: int) -> _Layout | None:
    """None unless this is a main request whose count is yet untouched."""
    words = process.memory.words(request, ALL_WORDS)
    if request not in words:
        return None
    main = 8 * words.index(request)
    count = process.memory.read(request, 8 * ALL_WORDS).find(_FRESH_COUNT, main)
    return _Layout(main, count) if count > 0 else None
