"""Follows glibc's chunk headers through one window of a heap, and sums up what it finds. It touches no process.

Chunks lie end to end. The second word of each holds its size, and the lowest bit of that word says whether the chunk
before it is in use. If it is not, the first word repeats the size of that free chunk. This is so in every version.

`many_chunks` gives the same answers with numpy, which takes longer to import than a small heap takes to walk.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from operator import itemgetter
from typing import NamedTuple

from proberlib.probe.allocators.blocks import ALIGNED, LARGE, SMALLEST_POOL
from proberlib.probe.memory import require
from proberlib.probe.spans import Span

HEADER = 16
MIN_CHUNK = 32
# No chunk is as large as the whole address space.
_MAX_CHUNK = 1 << 47
# malloc throws in a remainder that is too small to keep: up to 16 bytes, and from memalign up to 32.
MAX_PADDING = 32

_MAX_LAYOUTS = 64


class Window(NamedTuple):
    """The chunks that start in one stretch of the heap."""

    sizes: dict[int, int]
    """A free chunk is counted too, and taken off where the next chunk's header tells of it."""
    aligned: dict[int, int]
    pool_blocks: list[int]
    large: list[Span]
    last: Span
    tells_of_free: bool
    """One of its headers says that the chunk before is free."""


def as_words(data: bytes) -> memoryview:
    return memoryview(data).cast("q")


def size_indexes(words: memoryview) -> list[int]:
    """Where each chunk's size is among words that begin with a chunk. It ends before a word that cannot be a size."""
    indexes, index, limit = [], 1, len(words)
    while index < limit:
        header = words[index]
        if not MIN_CHUNK <= header < _MAX_CHUNK or header & 8:
            break
        indexes.append(index)
        index += header >> 3
    return indexes


def with_headers(words: memoryview) -> memoryview:
    """A window ends with two more words, so that it also holds the first bytes of its last block."""
    return words[:-2]


def require_whole(words: memoryview, last_index: int | None) -> None:
    """The chunks must lead to the end of the window."""
    is_whole = last_index is not None and last_index + (words[last_index] >> 3) >= len(with_headers(words))
    require(is_whole, "heap chunks of at least 32 bytes, in multiples of 16")


def chunk_at(start: int, words: memoryview, index: int) -> Span:
    """`start` is the address of the first word."""
    address = start + 8 * (index - 1)
    return Span(address, address + (words[index] & ~7))


def first_aligned(start: int) -> int:
    """The lowest index at which the size of a block that starts at a multiple of ALIGNED can be."""
    return (-start - 8) % ALIGNED // 8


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
    indexes = size_indexes(with_headers(words))
    require_whole(words, indexes[-1] if indexes else None)
    sizes: Counter[int] = Counter()
    for header, count in Counter(map(words.__getitem__, indexes)).items():
        sizes[header & ~7] += count
    first = first_aligned(start)
    aligned = Counter([words[index] & ~7 for index in indexes if index % (ALIGNED // 8) == first])
    after_free = [index for index in indexes if not words[index] & 1]
    roomy = [index for index in indexes if words[index] > SMALLEST_POOL]
    pick = itemgetter(*indexes)
    layout = _Layout(len(words), pick, pick(words), dict(sizes), dict(aligned), after_free, roomy, indexes[-1])
    if len(_layouts) >= _MAX_LAYOUTS:
        _layouts.clear()
    _layouts[start] = layout
    return layout


def summarize(start: int, words: memoryview) -> Window:
    """Raises UnknownLayout."""
    layout = _layout(start, words)
    sizes = Counter(layout.sizes)
    sizes.subtract(words[index - 1] for index in layout.after_free)
    pool_blocks, large = [], []
    for index in layout.roomy:
        size = words[index] & ~7
        address = start + 8 * (index - 1)
        # A pool's block points at its own end. Freeing a block overwrites that word, so only a live one passes.
        if 0 <= address + size + 8 - words[index + 2] <= HEADER + MAX_PADDING:
            pool_blocks.append(address + HEADER)
        elif size >= LARGE:
            large.append(Span(address, address + size))
    last = chunk_at(start, words, layout.last)
    return Window(dict(sizes), layout.aligned, pool_blocks, large, last, bool(layout.after_free))
