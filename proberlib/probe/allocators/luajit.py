"""Finds the LuaJIT machines in an nginx process, and the mappings that make up their heaps."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from proberlib.probe import spans
from proberlib.probe.memory import PAGE_SIZE, Memory, Unreadable
from proberlib.probe.spans import Span

_MODULES = {"ngx_http_lua_module": "ngx_http_module", "ngx_stream_lua_module": "ngx_stream_module"}
_THREAD_TYPE = 6
_HELPER_PROCESS = 4
# Where the allocator's state keeps its first segment, which links to the others.
_SEGMENTS = 840
# A large object has a mapping of its own, whose header gives its size without these bytes.
_DIRECT_PADDING = 32
_DIRECT, _IN_USE = 1, 2
# In a global_State: the bytes allocated, the collector's phase, and its estimate of the bytes that are live.
_COLLECTOR = struct.Struct("16xQ9xB62xQ")
_SWEEPING = (3, 4)
_TRIES = 5
_PAGES_PER_LOOK = 16


class UnknownLua(Unreadable):
    def __init__(self) -> None:
        super().__init__(
            "nginx's Lua is not a LuaJIT 2.1 of 2020 or later, with 64-bit references and its own allocator"
        )


class Machine(NamedTuple):
    main_thread: int
    state: int
    """Its global_State."""
    conf: int
    """Its module's main conf, of which the main thread is the first member."""
    subsystem: str
    """`http` or `stream`."""


class CollectorCounts(NamedTuple):
    """What a machine's collector has counted, in bytes."""

    allocated: int
    """Now, with garbage, as `collectgarbage("count")` gives it."""
    live: int | None
    """After the last cycle. A cycle starts only when `allocated` has doubled, so this can stand still for hours.

    It is None during a sweep, in which the collector counts it down from `allocated`.
    """


def is_loaded(memory: Memory) -> bool:
    try:
        return any(_module(memory, name, "lua") for name in _MODULES)
    except Unreadable:
        return False


def machines(memory: Memory) -> list[Machine]:
    """One for each of `http` and `stream` that uses Lua."""
    found = []
    for subsystem, conf in _main_confs(memory):
        if not (main_thread := memory.word(conf)):
            continue
        try:
            _, header, state = memory.words(main_thread, 3)
            if header >> 8 & 0xFF != _THREAD_TYPE:
                raise UnknownLua
        except Unreadable:
            # The cache manager and loader close their machines as they start, and keep the pointers.
            if memory.word(memory.nginx["ngx_process"]) == _HELPER_PROCESS:
                continue
            raise
        found.append(Machine(main_thread, state, conf, subsystem))
    return found


def collector_counts(memory: Memory) -> list[CollectorCounts]:
    """One for each machine. It takes the same few reads whatever the size of the heap, and the worker may be busy."""
    counts = []
    for machine in machines(memory):
        allocated, phase, estimate = _COLLECTOR.unpack(memory.read(machine.state, _COLLECTOR.size))
        if phase in _SWEEPING:
            counts.append(CollectorCounts(allocated, None))
        else:
            counts.append(CollectorCounts(allocated, estimate))
    return counts


def activity_mark(memory: Memory, machine: Machine) -> bytes:
    """The collector's state, which changes whenever the machine takes or frees memory."""
    return memory.read(machine.state, _COLLECTOR.size)


def _main_confs(memory: Memory) -> Iterator[tuple[str, int]]:
    for name, parent_name in _MODULES.items():
        module = _module(memory, name, "lua")
        if module and (parent := _module(memory, parent_name, parent_name)):
            contexts = memory.word(memory.word(memory.nginx["ngx_cycle"]))
            if context := memory.word(contexts + 8 * memory.word(parent + 8)):
                yield name.split("_")[1], memory.word(memory.word(context) + 8 * memory.word(module))


def _module(memory: Memory, name: str, part_of_file_name: str) -> int | None:
    libraries = [path for path, file_name in memory.file_names.items() if part_of_file_name in file_name]
    return memory.nginx.get(name) or next(filter(None, (memory.global_in(path, name) for path in libraries)), None)


def heap_spans(memory: Memory) -> list[Span]:
    """With all garbage and free space. They are in order, and neighbours are joined."""
    segments = [segment for machine in machines(memory) for segment in _segments(memory, machine)]
    if not segments:
        return []
    others = spans.without(spans.private_anonymous(memory), segments)
    return spans.joined([*segments, *_large_objects(memory, spans.touched(memory, others))])


def _segments(memory: Memory, machine: Machine) -> list[Span]:
    """The list lies in the segments themselves, and a busy worker may give one back while we follow it."""
    allocator = memory.word(machine.state + 8)
    for _ in range(_TRIES):
        with suppress(Unreadable):
            links = memory.chain(allocator + _SEGMENTS, 3, 2)
            segments = [Span(start, start + size) for _, (start, size, _) in links]
            are_whole_pages = all(start % PAGE_SIZE == end % PAGE_SIZE == 0 for start, end in segments)
            if are_whole_pages and any(start <= allocator < end for start, end in segments):
                return segments
    raise UnknownLua


def _large_objects(memory: Memory, touched: Iterator[Span]) -> Iterator[Span]:
    """LuaJIT keeps no list of them, so each page that could start one is looked at."""
    address = 0
    for run in touched:
        address = max(address, run.start)
        while address < run.end:
            end = min(address + _PAGES_PER_LOOK * PAGE_SIZE, run.end)
            if found := _first_large_object(memory, address, end):
                yield found
                end = found.end
            address = end


def _first_large_object(memory: Memory, start: int, end: int) -> Span | None:
    try:
        words = memoryview(memory.read(start, end - start)).cast("Q")
    except Unreadable:
        # A busy worker has given some of these pages back.
        pages = range(start, end, PAGE_SIZE)
        if len(pages) == 1:
            return None
        return next(filter(None, (_first_large_object(memory, page, page + PAGE_SIZE) for page in pages)), None)
    for index in range(0, len(words), PAGE_SIZE // 8):
        size = words[index + 1] - _IN_USE + _DIRECT_PADDING
        if words[index] == _DIRECT and size % PAGE_SIZE == 0 and 0 < size < 1 << 32:
            return Span(start + 8 * index, start + 8 * index + size)
    return None
