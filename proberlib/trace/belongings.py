"""Finds the leaks that are only a part of another: what a leaked request holds, or a leaked block points at."""

from __future__ import annotations

import os
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from proberlib.probe.memory import Unreadable
from proberlib.probe.readers.timers import EVENT_TIMER_NODE
from proberlib.probe.requests import data_of_cleanups
from proberlib.trace.connections import CONNECTION, REQUEST
from proberlib.trace.growth import Accumulation
from proberlib.trace.handle_ledgers import DESCRIPTOR
from proberlib.trace.ledger import Taking
from proberlib.trace.memory_ledgers import HEAP_BLOCK
from proberlib.trace.tracee import Tracee

# Every ngx_connection_t is longer than this, and has its pool and its TLS state within it.
_CONNECTION_BYTES = 160
_MAX_SCANNED = 1 << 16
_LONGEST_PATH = 4096
_SAMPLE = 4


class _Reach:
    """The leaked blocks and handles to which pointers lead from some takings of one process."""

    def __init__(self, process: Tracee, everything: Iterable[Taking]) -> None:
        self._process = process
        mine = [taking for taking in everything if taking.process is process]
        self._blocks = sorted((one for one in mine if one.resource == HEAP_BLOCK), key=lambda one: one.handle)
        self._starts = [block.handle for block in self._blocks]
        self._connections = {one.handle: one for one in mine if one.resource in (CONNECTION, REQUEST)}

    def _holder_of(self, address: int) -> Taking | None:
        if index := bisect_right(self._starts, address):
            block = self._blocks[index - 1]
            if address < block.handle + (block.size or 1):
                return block
        return self._connections.get(address)

    def _words(self, taking: Taking) -> tuple[int, ...]:
        with suppress(Unreadable):
            size = _CONNECTION_BYTES if taking.size is None else min(taking.size, _MAX_SCANNED)
            return self._process.memory.words(taking.handle, size // 8)
        return ()

    def _files_to_clean_up(self, block: Taking) -> Iterator[tuple[int, str]]:
        """The descriptor and the folder of each file that a request's pool would close or remove at its end.

        nginx's cleanup of a file begins with its descriptor and its name, and modules follow that pattern.
        """
        memory = self._process.memory
        with suppress(Unreadable):
            for data in data_of_cleanups(memory, block.handle):
                with suppress(Unreadable):
                    descriptor, name = memory.words(data, 2)
                    path = os.fsdecode(memory.string(name, _LONGEST_PATH))
                    yield descriptor & 0xFFFFFFFF, os.path.basename(os.path.dirname(path))

    def leads_to(self, root: Taking, part: Taking) -> bool:
        reached = {id(root)}
        pending = [root]
        descriptors: set[int] = set()
        folders: set[str] = set()
        timers: set[int] = set()
        while pending:
            taking = pending.pop()
            words = self._words(taking)
            if taking.size is None and words:
                # It is a connection, which begins with its data, its two events and its descriptor.
                _, read, write, descriptor = words[:4]
                descriptors.add(descriptor & 0xFFFFFFFF)
                timers |= {read + EVENT_TIMER_NODE, write + EVENT_TIMER_NODE}
            elif root.resource == REQUEST:
                for descriptor, folder in self._files_to_clean_up(taking):
                    descriptors.add(descriptor)
                    folders.add(f"in {folder}")
            for holder in filter(None, map(self._holder_of, set(words))):
                # Blocks that are chained to those of other operations are a list, and no part of one another.
                if id(holder) not in reached and abs(holder.op - root.op) <= 1:
                    reached.add(id(holder))
                    pending.append(holder)

        if part.resource == DESCRIPTOR:
            return part.handle in descriptors
        if part.resource == "file":
            return part.detail in folders
        return part.handle in timers or id(self._holder_of(part.handle)) in reached


def _module(growth: Accumulation) -> object:
    return next((place.object for place in growth.origin.places if place.object.kind == "module"), None)


def fold(
    growths: Sequence[Accumulation], everything: Sequence[Taking]
) -> list[tuple[Accumulation, list[Accumulation]]]:
    """Each leak that stands by itself, with those that are its parts. The processes must still be held.

    `growths` must have causes before their effects, since of two at one stack the first is kept.
    """
    reaches = {process: _Reach(process, everything) for process in {taking.process for taking in everything}}
    whole_of: dict[int, int] = {}
    requests_first = sorted(enumerate(growths), key=lambda pair: pair[1].origin.resource != REQUEST)
    for index, whole in requests_first:
        if index in whole_of:
            continue
        for other, part in enumerate(growths):
            if other != index and other not in whole_of and _is_part(part, whole, reaches, is_later=other > index):
                whole_of[other] = index

    parts: defaultdict[int, list[Accumulation]] = defaultdict(list)
    for index, growth in enumerate(growths):
        while index in whole_of:
            index = whole_of[index]
        parts[index].append(growth)
    return [(growths[index], parts[index]) for index in sorted(parts)]


def _is_part(part: Accumulation, whole: Accumulation, reaches: dict[Tracee, _Reach], *, is_later: bool) -> bool:
    if part.origin.in_master == whole.origin.in_master and part.origin.places == whole.origin.places:
        # One call took both, as fopen takes a descriptor and a block.
        return is_later
    if whole.origin.resource == HEAP_BLOCK:
        # A leak that is rarer than the block's, or has another owner, is reported by itself.
        if len(part.takings) < len(whole.takings) or _module(part) != _module(whole) or not whole.taken:
            return False
    elif whole.origin.resource not in (CONNECTION, REQUEST) or part.origin.resource == REQUEST:
        return False
    # Skip the first, which the start of the trace may have cut in two, and the last, which may yet be given back.
    sample = part.takings[1:-1][:: max(1, len(part.takings) // _SAMPLE)] or part.takings[:1]
    return all(
        any(
            reaches[one.process].leads_to(root, one)
            for root in whole.takings
            if root.process is one.process and abs(root.op - one.op) <= 1
        )
        for one in sample
    )
