"""Finds the LuaJIT machines in an nginx process, and the mappings that make up their heaps."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import NamedTuple

from proberlib.probe import spans
from proberlib.probe.memory import PAGE_SIZE, Memory, Unreadable
from proberlib.probe.spans import Span

_MODULES = {"ngx_http_lua_module": "ngx_http_module", "ngx_stream_lua_module": "ngx_stream_module"}
_THREAD_TYPE = 6
# Where the allocator's state keeps its first segment, which links to the others.
_SEGMENTS = 840
# A large object has a mapping of its own, whose header gives its size without these bytes.
_DIRECT_PADDING = 32
_DIRECT, _IN_USE = 1, 2


class UnknownLua(Unreadable):
    def __init__(self) -> None:
        super().__init__(
            "nginx's Lua is not a LuaJIT 2.1 of 2020 or later, with 64-bit references and its own allocator"
        )


class Machine(NamedTuple):
    main_thread: int
    state: int
    """Its global_State."""


def is_loaded(memory: Memory) -> bool:
    try:
        return any(_module(memory, name, "lua") for name in _MODULES)
    except Unreadable:
        return False


def machines(memory: Memory) -> list[Machine]:
    """One for each of `http` and `stream` that uses Lua."""
    found = []
    for main_thread in filter(None, _main_threads(memory)):
        _, header, state = memory.words(main_thread, 3)
        if header >> 8 & 0xFF != _THREAD_TYPE:
            raise UnknownLua
        found.append(Machine(main_thread, state))
    return found


def _main_threads(memory: Memory) -> Iterator[int]:
    """Each is the first member of its module's main conf."""
    for name, parent_name in _MODULES.items():
        module = _module(memory, name, "lua")
        if module and (parent := _module(memory, parent_name, parent_name)):
            contexts = memory.word(memory.word(memory.nginx["ngx_cycle"]))
            if context := memory.word(contexts + 8 * memory.word(parent + 8)):
                yield memory.word(memory.word(memory.word(context) + 8 * memory.word(module)))


def _module(memory: Memory, name: str, part_of_file_name: str) -> int | None:
    libraries = [path for path in memory.file_starts if part_of_file_name in os.path.basename(path)]
    return memory.nginx.get(name) or next(filter(None, (memory.global_in(path, name) for path in libraries)), None)


def heap_spans(memory: Memory) -> list[Span]:
    """With all garbage and free space."""
    segments = [segment for machine in machines(memory) for segment in _segments(memory, machine)]
    if not segments:
        return []
    others = spans.without(spans.private_anonymous(memory), segments)
    return segments + list(_large_objects(memory, spans.touched(memory, others)))


def _segments(memory: Memory, machine: Machine) -> list[Span]:
    allocator = memory.word(machine.state + 8)
    try:
        segments = [Span(start, start + size) for _, (start, size, _) in memory.chain(allocator + _SEGMENTS, 3, 2)]
    except Unreadable:
        raise UnknownLua from None
    if not any(start <= allocator < end for start, end in segments):
        raise UnknownLua
    return segments


def _large_objects(memory: Memory, touched: Iterator[Span]) -> Iterator[Span]:
    """LuaJIT keeps no list of them, so each page that could start one is looked at."""
    address = 0
    for run in touched:
        address = max(address, run.start)
        while address < run.end:
            mark, header = memory.words(address, 2)
            size = header - _IN_USE + _DIRECT_PADDING
            if mark == _DIRECT and size % PAGE_SIZE == 0 and size < 1 << 32:
                yield Span(address, address + size)
            else:
                size = PAGE_SIZE
            address += size
