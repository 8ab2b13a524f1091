"""Finds the stretches of memory that glibc's malloc hands out, with no help from its private structures.

There are three sorts. The main heap holds nginx's cycle pool. A thread's heap starts at a multiple of 64 MiB with a
header of its own. A large block may have a mapping to itself, which starts with the block's size.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple

from proberlib.accounting.pages import ProcessPages, as_words
from proberlib.accounting.variables import static_variables
from proberlib.probe import spans
from proberlib.probe.allocators import glibc
from proberlib.probe.allocators.chunks import HEADER
from proberlib.probe.memory import PAGE_SIZE, Memory
from proberlib.probe.spans import Span

_THREAD_HEAP = 64 << 20
_HAS_OWN_MAPPING = 2
# A smaller mapping is left as it is. The loader's tables and the threads' own variables lie in such mappings.
_LARGE_MAPPING = 1 << 20
_MAX_GUARD = 64 << 10
_ALLOCATORS = {"libjemalloc": "jemalloc", "libtcmalloc": "tcmalloc", "libmimalloc": "mimalloc", "libasan": "ASan"}
_ALLOCATORS |= {"ld-musl": "musl's malloc", "vgpreload": "valgrind"}


class RegionKind(Enum):
    CHUNKS = auto()
    """Chunks that lie end to end."""
    OWN_MAPPING = auto()
    """One block of malloc's."""
    PLAIN_MAPPING = auto()
    """Not malloc's, but it has a holder as a block does."""


class Region(NamedTuple):
    start: int
    end: int
    kind: RegionKind

    @property
    def span(self) -> Span:
        return Span(self.start, self.end)


def other_allocator(memory: Memory) -> str:
    for path in memory.file_starts:
        for prefix, name in _ALLOCATORS.items():
            if os.path.basename(path).startswith(prefix):
                return name
    return "an allocator other than glibc's"


def main_heap(memory: Memory, cycle_pool: int) -> Region | None:
    """None under another allocator. After a fork, the heap is several mappings in a row."""
    heap = [Span(mapping.start, mapping.end) for mapping in memory.mappings if mapping.path == "[heap]"]
    # A core file has no names for its mappings.
    candidates = spans.joined(heap or spans.private_anonymous(memory))
    start, end = next((span for span in candidates if span.start <= cycle_pool < span.end), Span(0, 0))
    start = glibc.first_chunk(memory, start)
    if not (glibc.begins_chunks(memory, start, end) and glibc.begins_chunks(memory, cycle_pool - HEADER, end)):
        return None
    return Region(start, end, RegionKind.CHUNKS)


def all_regions(pages: ProcessPages, main: Region, taken: Sequence[Span]) -> list[Region]:
    """In order of address. `taken` is what is known to be something else, such as Lua's heap."""
    memory = pages.memory
    regions = [main]
    known = [Span(main.start & -PAGE_SIZE, main.end), *taken, *stacks(memory)]
    known += [variables.span for variables in static_variables(memory)]
    for span in spans.without(spans.joined(spans.private_anonymous(memory)), known):
        regions += _regions_within(pages, span)
    known += [region.span for region in regions]
    for span in spans.without(spans.private_anonymous(memory), known):
        if span.size >= _LARGE_MAPPING:
            regions.append(Region(span.start, span.end, RegionKind.PLAIN_MAPPING))
    return sorted(regions)


def stacks(memory: Memory) -> list[Span]:
    """The main one holds the program's arguments. A thread's lies above a guard page."""
    arguments = memory.word(memory.nginx["ngx_os_argv"])
    found, below = [], memory.mappings[0]
    for mapping in memory.mappings:
        is_guarded = below.permissions == "---p" and below.is_anonymous and below.end == mapping.start
        is_guarded = is_guarded and below.end - below.start <= _MAX_GUARD < mapping.end - mapping.start
        if mapping.start <= arguments < mapping.end or (is_guarded and mapping.is_anonymous):
            found.append(Span(mapping.start, mapping.end))
        below = mapping
    return found


def _regions_within(pages: ProcessPages, span: Span) -> Iterator[Region]:
    """malloc keeps no list of them that we could rely on, so each page that could start one is looked at."""
    address = span.start
    for run in pages.used_in(span):
        address = max(address, run.start)
        while address < run.end:
            region = _region_at(pages.memory, address, span.end)
            if region:
                yield region
                address = region.end + -region.end % PAGE_SIZE
            else:
                address += PAGE_SIZE


def _region_at(memory: Memory, address: int, limit: int) -> Region | None:
    words = as_words(memory.read_up_to(address, 32)).tolist()
    if len(words) < 4:
        return None
    # Since glibc 2.43 the size leaves the header out, and the word before it is 1 for huge pages.
    for size in words[1] - _HAS_OWN_MAPPING, words[1] - _HAS_OWN_MAPPING + HEADER:
        if words[0] in (0, 1) and size % PAGE_SIZE == 0 and 0 < size <= limit - address:
            return Region(address, address + size, RegionKind.OWN_MAPPING)

    arena, _, size, writable = words
    if address % _THREAD_HEAP or not (arena and 0 < size <= writable <= min(_THREAD_HEAP, limit - address)):
        return None
    # The first heap of a thread also holds its arena, whose size depends on glibc's version.
    for start in range(address + 32, address + PAGE_SIZE, HEADER):
        if glibc.begins_chunks(memory, start, address + size):
            return Region(start, address + size, RegionKind.CHUNKS)
    return None
