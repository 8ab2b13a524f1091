"""Walks glibc's heap by its chunk headers.

The heap is read in windows, and a window whose bytes have not changed is not walked again. It must still be read, since
only some kernels tell which pages were written, and only to a reader who changes the state of the process.
"""

from __future__ import annotations

import os
import re
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from xxhash import xxh3_64_intdigest

from proberlib.probe import procfs
from proberlib.probe.allocators import chunks, read_ahead, still_windows
from proberlib.probe.allocators.blocks import Blocks
from proberlib.probe.allocators.chunks import HEADER, MIN_CHUNK, Window
from proberlib.probe.gauges import UnavailableKind
from proberlib.probe.memory import PAGE_SIZE, Memory, Unreadable, require
from proberlib.probe.spans import Span

# With no caches, no mmapped chunks and one arena, every block lies in [heap] and every free shows in a header.
TUNABLES = "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0:glibc.malloc.mmap_max=0:glibc.malloc.arena_max=1"

_VARIABLE = b"GLIBC_TUNABLES="
# So many chunks in a row do not look right by chance.
_CONVINCING = 16
_NARROW, _WIDE, _VERY_WIDE = 64 << 10, 256 << 10, 1 << 20
# Narrow windows are quick to walk again, and wide ones are quick to read. So they widen after so many windows.
_WIDE_FROM, _VERY_WIDE_FROM = 64, 128
# After so many blocks, a heap is worth importing numpy for.
_MANY_BLOCKS = 30_000
_MAX_REMEMBERED = 16384
_ENDS_AT_BREAK = "the last heap chunk to end at the break"

# By address and checksum. Most of a large heap stays as it is, and is the same in a master and its workers.
_remembered: dict[tuple[int, int], Window] = {}


def live_blocks(memory: Memory, cycle_pool: int) -> Blocks:
    """Small blocks that glibc keeps for reuse count as live, unless `require_tunables` passes."""
    windows = dict(_windows(memory, _extent(memory, cycle_pool)))
    sizes: Counter[int] = Counter()
    aligned: Counter[int] = Counter()
    pool_blocks, large = [], []
    for window in windows.values():
        sizes.update(window.sizes)
        aligned.update(window.aligned)
        pool_blocks += window.pool_blocks
        large += window.large

    # The last chunk is the heap's unused top.
    top = window.last
    sizes[top.size] -= 1
    require(min(sizes.values()) >= 0, "each free chunk's size to be repeated at its end")

    def backwards() -> Iterator[tuple[Span, int]]:
        for span in reversed(windows):
            words = chunks.as_words(memory.read(span.start, span.size))
            for index in reversed(chunks.size_indexes(chunks.with_headers(words))):
                chunk = chunks.chunk_at(span.start, words, index)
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


def _windows(memory: Memory, heap: Span) -> Iterator[tuple[Span, Window]]:
    """Each starts with a chunk, and goes a little beyond the next multiple of its width."""
    still = still_windows.of(memory.pid)
    checksums = read_ahead.checksums(memory)
    is_new = not read_ahead.has_read(memory.pid)
    to_read_again: list[Span] = []
    start, width = heap.start, _NARROW
    windows = blocks = 0
    while start < heap.end:
        require(heap.end - start >= MIN_CHUNK, _ENDS_AT_BREAK)
        if is_new and width == _VERY_WIDE:
            is_new = False
            checksums = read_ahead.in_parts(Span(start, heap.end), partial(_walk_ahead, memory, heap))
        span = _span_at(start, width, heap)
        window = still.left_out.get(span) if still else None
        if window is None:
            with_numpy = width > _NARROW and blocks >= _MANY_BLOCKS
            checksum, window = _window(memory, span, checksums.get(span), with_numpy=with_numpy)
            if still and width > _NARROW and _is_full(memory, window, heap):
                still.note(span, checksum, window)
        if not (still and span in still.left_out):
            to_read_again.append(span)
        yield span, window
        start = window.last.end
        windows += 1
        blocks += sum(window.sizes.values())
        width = _width_after(window, windows, blocks)
    require(start == heap.end, _ENDS_AT_BREAK)
    read_ahead.expect(memory.pid, to_read_again)


def _span_at(start: int, width: int, heap: Span) -> Span:
    boundary = start - start % width + width
    return Span(start, start + ((min(boundary + HEADER, heap.end) - start) & ~7))


def _walk_ahead(memory: Memory, heap: Span, part: Span) -> dict[Span, int]:
    """The checksums of the very wide windows that seem to lie in that part, which are then remembered.

    Where the part's first chunk starts is a guess. If it is wrong, the true walk never asks for these windows.
    """
    checksums: dict[Span, int] = {}
    candidates = range(part.start & -HEADER, part.start + PAGE_SIZE, HEADER)
    start = next((address for address in candidates if begins_chunks(memory, address, heap.end)), part.end)
    with suppress(Unreadable):
        while start <= part.end - MIN_CHUNK:
            span = _span_at(start, _VERY_WIDE, heap)
            checksums[span], window = _window(memory, span, None, with_numpy=True)
            if window.last.size >= _NARROW:
                break
            start = window.last.end
    return checksums


def _width_after(window: Window, windows: int, blocks: int) -> int:
    """`windows` and `blocks` are all that the walk has passed."""
    # Among large chunks, a wide window would read much and find little.
    if windows < _WIDE_FROM or window.last.size >= _NARROW:
        return _NARROW
    # Without numpy, a very wide one would take too long to walk again.
    if windows < _VERY_WIDE_FROM or blocks < _MANY_BLOCKS:
        return _WIDE
    return _VERY_WIDE


def _is_full(memory: Memory, window: Window, heap: Span) -> bool:
    return not window.tells_of_free and window.last.end < heap.end and _is_live(memory, window.last)


def _window(memory: Memory, span: Span, checksum: int | None, *, with_numpy: bool) -> tuple[int, Window]:
    """Its checksum, and what it holds. The given checksum is the one that was read ahead, if any."""
    start = span.start
    if checksum is not None and (window := _remembered.get((start, checksum))):
        return checksum, window
    data = memory.read(start, span.size)
    checksum = xxh3_64_intdigest(data)
    key = (start, checksum)
    if (window := _remembered.get(key)) is None:
        if with_numpy:
            from proberlib.probe.allocators import many_chunks

            window = many_chunks.summarize(start, chunks.as_words(data))
        else:
            window = chunks.summarize(start, chunks.as_words(data))
        if len(_remembered) >= _MAX_REMEMBERED:
            _remembered.clear()
        _remembered[key] = window
    return checksum, window


def require_tunables(memory: Memory) -> None:
    if not _settings(TUNABLES).items() <= _settings(tunables_of(memory)).items():
        raise Unreadable(
            f"freed blocks would look live; start nginx with GLIBC_TUNABLES={TUNABLES}", UnavailableKind.NO_TUNABLES
        )
    loaders = [path for path, name in memory.file_names.items() if name.startswith(("ld-linux", "ld-2."))]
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
