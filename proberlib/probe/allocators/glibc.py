"""Walks glibc's heap by its chunk headers, which have been the same in every version.

Chunks lie end to end. Each header holds the chunk's size, and its lowest bit says whether the chunk before it is in
use. The heap is read in windows of 64 kB, and a window whose bytes or headers have not changed is not walked again.
"""

from __future__ import annotations

import os
import re
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from proberlib.probe import procfs
from proberlib.probe.allocators.blocks import ALIGNED, LARGE, SMALLEST_POOL, Blocks
from proberlib.probe.gauges import UnavailableKind
from proberlib.probe.memory import PAGE_SIZE, Memory, UnknownLayout, Unreadable, require
from proberlib.probe.spans import Span

# With no caches, no mmapped chunks and one arena, every block lies in [heap] and every free shows in a header.
TUNABLES = "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0:glibc.malloc.mmap_max=0:glibc.malloc.arena_max=1"
# malloc throws in a remainder that is too small to keep: up to 16 bytes, and from memalign up to 32.
MAX_PADDING = 32
HEADER = 16
MIN_CHUNK = 32

_VARIABLE = b"GLIBC_TUNABLES="
# So many chunks in a row do not look right by chance.
_CONVINCING = 16
_WINDOW = 64 << 10
_MAX_REMEMBERED = 16384
_MAX_LAYOUTS = 64
_ENDS_AT_BREAK = "the last heap chunk to end at the break"


class _Window(NamedTuple):
    """The chunks that start in one stretch of the heap."""

    sizes: dict[int, int]
    """A free chunk is counted too, and taken off where the next chunk's header tells of it."""
    aligned: dict[int, int]
    pool_blocks: list[int]
    large: list[Span]
    last: Span


# By address and checksum. Most of a large heap stays as it is, and is the same in a master and its workers.
_remembered: dict[tuple[int, int], _Window] = {}


def live_blocks(memory: Memory, cycle_pool: int) -> Blocks:
    """Small blocks that glibc keeps for reuse count as live, unless `require_tunables` passes."""
    start, end = _extent(memory, cycle_pool)
    sizes: Counter[int] = Counter()
    aligned: Counter[int] = Counter()
    starts, pool_blocks, large = [], [], []
    while start < end:
        starts.append(start)
        window = _window(start, _read_window(memory, start, end))
        sizes.update(window.sizes)
        aligned.update(window.aligned)
        pool_blocks += window.pool_blocks
        large += window.large
        start = window.last.end
    require(start == end, _ENDS_AT_BREAK)

    # The last chunk is the heap's unused top.
    top = window.last
    sizes[top.size] -= 1
    require(min(sizes.values()) >= 0, "each free chunk's size to be repeated at its end")

    def backwards() -> Iterator[tuple[Span, int]]:
        for start in reversed(starts):
            for chunk in reversed(_chunks(start, _read_window(memory, start, end))):
                if chunk != top and _is_live(memory, chunk):
                    yield Span(chunk.start + HEADER, chunk.end + 8), chunk.size

    return Blocks(
        +sizes,
        aligned & sizes,
        [address for address in pool_blocks if address < top.start],
        [Span(chunk.start + HEADER, chunk.end) for chunk in large if chunk != top and _is_live(memory, chunk)],
        backwards,
    )


def _extent(memory: Memory, cycle_pool: int) -> Span:
    heap = [mapping for mapping in memory.mappings if mapping.path == "[heap]"]
    if not heap or not heap[0].start <= cycle_pool < heap[-1].end:
        raise Unreadable(
            "nginx does not allocate from glibc's heap (jemalloc and valgrind bring their own)",
            UnavailableKind.FOREIGN_ALLOCATOR,
        )
    break_address = memory.glibc_global("__curbrk")
    if break_address is None:
        raise Unreadable(
            "nginx does not run on glibc, or its libc was replaced on disk after it started", UnavailableKind.NO_GLIBC
        )
    start, end = first_chunk(memory, heap[0].start), memory.word(break_address)
    require(start < end <= heap[-1].end, "the break to lie in the heap")
    return Span(start, end)


def first_chunk(memory: Memory, heap_start: int) -> int:
    """Up to 2.34, glibc puts a copy of GLIBC_TUNABLES before the first chunk, whose first word is never written."""
    if (text := memory.string(heap_start, PAGE_SIZE)).startswith(_VARIABLE):
        return heap_start + ((len(text) + 1 + 15) & ~15)
    return heap_start


def begins_chunks(memory: Memory, address: int, end: int) -> bool:
    """Whether a chunk starts here, as far as the next few headers tell. The heap ends at `end`, or has grown since."""
    for _ in range(_CONVINCING):
        header = int.from_bytes(memory.read_up_to(address + 8, 8), sys.byteorder)
        # Of the three flags in a header, the middle one is only for a chunk that has a mapping of its own.
        if header < MIN_CHUNK or header & 0b1010:
            return False
        address += header & ~7
        if address >= end - MIN_CHUNK:
            return address <= end or (address % PAGE_SIZE == 0 and address - end < 1 << 32)
    return True


def _is_live(memory: Memory, chunk: Span) -> bool:
    """The lowest bit of the next chunk's size says whether this one is in use."""
    return bool(memory.word(chunk.end + 8) & 1)


def _read_window(memory: Memory, start: int, end: int) -> bytes:
    """Up to the next multiple of the window's size, and enough beyond it to hold the start of any chunk in it."""
    require(end - start >= MIN_CHUNK, _ENDS_AT_BREAK)
    boundary = start - start % _WINDOW + _WINDOW
    return memory.read(start, (min(boundary + HEADER, end) - start) & ~7)


def _size_indexes(words: memoryview) -> list[int]:
    """Where among the words each chunk's size is."""
    indexes, index, limit = [], 1, len(words) - 2
    while index < limit:
        indexes.append(index)
        header = words[index]
        if header < MIN_CHUNK or header & 8:
            raise UnknownLayout("heap chunks of at least 32 bytes, in multiples of 16")
        index += header >> 3
    return indexes


def _chunks(start: int, data: bytes) -> list[Span]:
    words = memoryview(data).cast("Q")
    return [_chunk(start, words, index) for index in _size_indexes(words)]


def _chunk(start: int, words: memoryview, index: int) -> Span:
    address = start + 8 * (index - 1)
    return Span(address, address + (words[index] & ~7))


def _window(start: int, data: bytes) -> _Window:
    key = (start, zlib.crc32(data))
    if (window := _remembered.get(key)) is None:
        if len(_remembered) >= _MAX_REMEMBERED:
            _remembered.clear()
        window = _remembered[key] = _summarize(start, memoryview(data).cast("Q"))
    return window


class _Layout(NamedTuple):
    """What follows from a window's headers alone. A busy worker changes its blocks far more often than those."""

    length: int
    pick: Callable[[memoryview], object]
    headers: object
    sizes: dict[int, int]
    aligned: dict[int, int]
    after_free: list[int]
    roomy: list[int]
    last: int


_layouts: dict[int, _Layout] = {}


def _layout(start: int, words: memoryview) -> _Layout:
    if (known := _layouts.get(start)) and known.length == len(words) and known.pick(words) == known.headers:
        return known
    indexes = _size_indexes(words)
    sizes: Counter[int] = Counter()
    for header, count in Counter(map(words.__getitem__, indexes)).items():
        sizes[header & ~7] += count
    first = (-start - 8) % ALIGNED // 8
    aligned = Counter([words[index] & ~7 for index in indexes if index % (ALIGNED // 8) == first])
    after_free = [index for index in indexes if not words[index] & 1]
    roomy = [index for index in indexes if words[index] > SMALLEST_POOL]
    pick = itemgetter(*indexes)
    if len(_layouts) >= _MAX_LAYOUTS:
        _layouts.clear()
    _layouts[start] = _Layout(len(words), pick, pick(words), dict(sizes), dict(aligned), after_free, roomy, indexes[-1])
    return _layouts[start]


def _summarize(start: int, words: memoryview) -> _Window:
    layout = _layout(start, words)
    sizes = Counter(layout.sizes)
    sizes.subtract(words[index - 1] for index in layout.after_free)
    pool_blocks, large = [], []
    for index in layout.roomy:
        size = words[index] & ~7
        address = start + 8 * (index - 1)
        # Freeing a block overwrites this word, so only a live one passes.
        if 0 <= address + size + 8 - words[index + 2] <= HEADER + MAX_PADDING:
            pool_blocks.append(address + HEADER)
        elif size >= LARGE:
            large.append(Span(address, address + size))
    return _Window(dict(sizes), layout.aligned, pool_blocks, large, _chunk(start, words, layout.last))


def require_tunables(memory: Memory) -> None:
    if not _settings(TUNABLES).items() <= _settings(tunables_of(memory)).items():
        raise Unreadable(
            f"freed blocks would look live; start nginx with GLIBC_TUNABLES={TUNABLES}", UnavailableKind.NO_TUNABLES
        )
    loaders = [path for path in memory.file_starts if os.path.basename(path).startswith(("ld-linux", "ld-2."))]
    if not all(_knows_the_tunables(memory.path_to(loader)) for loader in loaders):
        raise Unreadable("freed blocks would look live, since this glibc has no glibc.malloc.mxfast; 2.31 has")


def _settings(tunables: str) -> dict[str, str]:
    return dict(re.findall(r"([^:=]+)=([^:]*)", tunables))


@cache
def _knows_the_tunables(loader: str) -> bool:
    return not os.path.isfile(loader) or b"glibc.malloc.mxfast" in Path(loader).read_bytes()


_tunables_seen: dict[tuple[int, float], str] = {}


def tunables_of(memory: Memory) -> str:
    """They are set for a process's life, and finding them takes a read for each of its variables."""
    key = (memory.pid, procfs.start_time(memory.pid))
    if key not in _tunables_seen:
        if len(_tunables_seen) >= _MAX_REMEMBERED:
            _tunables_seen.clear()
        _tunables_seen[key] = _read_tunables(memory)
    return _tunables_seen[key]


def _read_tunables(memory: Memory) -> str:
    for text in memory.environment(1024):
        if text.startswith(_VARIABLE):
            return text.removeprefix(_VARIABLE).decode(errors="replace")
    return ""
