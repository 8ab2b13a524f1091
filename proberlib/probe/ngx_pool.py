"""The layout of ngx_pool_t, which is the same in every version. OpenResty's no-pool patch has another."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from proberlib.probe.memory import PAGE_SIZE, Memory, require
from proberlib.probe.spans import Span

# A pool's first allocation lies this far into it.
HEADER = 80
# The offset of `max`, which follows the four words that describe the first block.
MAX = 32
_LATER_HEADER = 32
_FIRST_LARGE, _FIRST_CLEANUP = 56, 64


class PoolBlock(NamedTuple):
    whole: Span
    filled: Span


def unchecked_blocks(memory: Memory, pool: int) -> Iterator[PoolBlock]:
    """The oldest first."""
    for block, (last, end, _) in memory.chain(pool, 3, next_index=2):
        start = block + (HEADER if block == pool else _LATER_HEADER)
        yield PoolBlock(Span(block, end), Span(start, last))


def blocks(memory: Memory, pool: int) -> list[PoolBlock]:
    """Raises Unreadable for anything but the first block of a pool."""
    _, end, _, _, largest_small, current = memory.words(pool, 6)
    size = end - pool
    require(largest_small == min(size - HEADER, PAGE_SIZE - 1), "the pool's max to follow from its size")
    found = {}
    for block in unchecked_blocks(memory, pool):
        whole, filled = block
        is_sound = whole.size == size and filled.start <= filled.end <= whole.end
        require(is_sound, "pool blocks of one size, filled within bounds")
        found[whole.start] = block
    require(current in found, "the pool's current block to be one of its blocks")
    return list(found.values())


def large_allocations(memory: Memory, pool: int) -> list[int]:
    """The addresses of those that were too large for its blocks. Only the allocator knows their sizes."""
    links = memory.chain(memory.word(pool + _FIRST_LARGE), 2, next_index=0)
    return [allocation for _, (_, allocation) in links if allocation]


def first_cleanup(memory: Memory, pool: int) -> int:
    return memory.word(pool + _FIRST_CLEANUP)


def cleanups(memory: Memory, pool: int) -> Iterator[tuple[int, int]]:
    """The handler and the data of each."""
    for _, (handler, data, _) in memory.chain(first_cleanup(memory, pool), 3, next_index=2):
        yield handler, data
