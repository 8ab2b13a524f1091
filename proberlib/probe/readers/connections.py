"""A worker's connection slots."""

from __future__ import annotations

import re
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise

from proberlib.probe import cycle
from proberlib.probe.evidence import EvidenceKind, counted, handler_in_words
from proberlib.probe.memory import MAX_NODES, Memory, UnknownLayout, Unreadable, require
from proberlib.probe.sections import Process, Reading
from proberlib.probe.snapshot import Detail, Item

EVENT_HANDLER = 16
_MAX_CONNECTION_WORDS = 128
REQUEST_WORDS = 160
_REQUEST_LINE = re.compile(rb"([A-Z]+ [!-~]+) HTTP/\d\.\d")


def read(process: Process) -> Reading:
    memory, located, detail = process.memory, process.cycle, process.detail
    total, first = located.connection_count, located.connections
    require(2 <= total <= MAX_NODES, "a plausible number of connection slots")
    stride, _ = strides(memory, located)
    slots = memoryview(memory.read(first, total * stride * 8)).cast("Q")

    addresses = range(first, first + total * stride * 8, stride * 8)
    in_use = _in_use(addresses, slots[::stride].tobytes(), located.free_connections, located.free_connection_count)
    free = total - len(in_use)

    items = []
    if detail != "numbers":
        items = [_describe(memory, data, slots[(slot - first) // 8 + 1], detail) for slot, data in in_use]
    return Reading({"connections.total": total, "connections.free": free, "connections_used": total - free}, items)


@lru_cache(maxsize=16)
def _in_use(addresses: range, first_words: bytes, first_free: int, free_count: int) -> tuple[tuple[int, int], ...]:
    """The address and the data of each slot in use. A free slot's first word points at the next free one.

    nginx takes the slot that it freed last, so the list is mostly as it was at the reading before.
    """
    next_free = dict(zip(addresses, memoryview(first_words).cast("Q"), strict=True))
    address = first_free
    while address in next_free:
        address = next_free.pop(address)
    require(address == 0 and len(addresses) - len(next_free) == free_count, "a free list as long as its count")
    return tuple(next_free.items())


def event_size(memory: Memory, located: cycle.Cycle) -> int:
    return strides(memory, located)[1]


def strides(memory: Memory, located: cycle.Cycle) -> tuple[int, int]:
    """Words per connection and bytes per event: the next slot's two events both come one event further on."""
    words = memory.words(located.connections, min(_MAX_CONNECTION_WORDS, 20 * located.connection_count))
    require(words[1:3] == (located.read_events, located.write_events), "slot 0 to point at both event arrays")
    for stride in range(4, len(words) - 2):
        step = words[stride + 1] - located.read_events
        if 0 < step < 1024 and step == words[stride + 2] - located.write_events:
            return stride, step
    raise UnknownLayout("a second connection slot")


def _describe(memory: Memory, data: int, read_event: int, detail: Detail) -> Item:
    handler = memory.word(read_event + EVENT_HANDLER)
    line = _request_line(memory, data)
    if detail != "contents":
        # A query string often carries a token.
        line = re.sub(r"\?\S*", "?...", line)
    return Item("connection", line, memory.code_location(handler) if handler else "")


def _request_line(memory: Memory, data: int) -> str:
    """The first string in an HTTP request's struct that looks like a request line; empty for anything else."""
    with suppress(Unreadable):
        if memory.read(data, 4) != b"HTTP":
            return ""
        for length, address in pairwise(memory.words(data, REQUEST_WORDS)):
            if 14 <= length <= 8192 and _REQUEST_LINE.fullmatch(line := memory.string(address, length)):
                return line[:200].decode()
    return ""


def _words(item: Item, count: int) -> str:
    reader = f"read by {handler_in_words(item.note)}" if item.note else "with no read handler"
    if item.label:
        reader += f', in request "{item.label}"'
    return f"{counted(count, 'connection')} {reader}"


KINDS = {"connection": EvidenceKind(_words)}
