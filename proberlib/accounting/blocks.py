"""Every block of a heap in one table, which tells for many addresses at once what they point into.

A heap may have tens of millions of blocks, so a block is just a number, and the table keeps only where each starts.
So that this fits in 32 bits, the regions are thought of as lying end to end, and places count in steps of 16 bytes.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from enum import IntEnum
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from proberlib.accounting.pages import Numbers, ProcessPages, as_words, numbers
from proberlib.accounting.regions import Region, RegionKind
from proberlib.probe.allocators import glibc, many_chunks
from proberlib.probe.allocators.chunks import HEADER, MIN_CHUNK
from proberlib.probe.memory import PAGE_SIZE
from proberlib.probe.spans import Span

_WINDOW = 256 << 10
_BATCH = 1 << 18
# The end of a thread's heap that is full is marked by two chunks with no room in them.
_END_MARKS = 32


class BlockState(IntEnum):
    """The first values of `owners`. Any later one stands for a holder."""

    UNREACHED = 0
    FREE = 1
    TOP = 2
    """The unused end of a heap."""
    CACHED = 3
    """Freed, but still marked as in use, since malloc keeps it at hand."""
    IN_FLUX = 4
    """It changed while it was read."""


class BlockTable:
    def __init__(self, pages: ProcessPages, regions: Sequence[Region]) -> None:
        self.regions = regions
        self._region_starts = numbers(region.start for region in regions)
        self._region_ends = numbers(region.end for region in regions)
        self._has_headers = np.array([region.kind is not RegionKind.PLAIN_MAPPING for region in regions])
        self._first_places = numbers(accumulate((region.span.size // HEADER for region in regions), initial=0))
        last_place = int(self._first_places[-1])

        # There is room for the most blocks that the regions could hold. Only what is filled takes memory.
        room = 1 + sum(one.span.size // MIN_CHUNK + 1 if one.kind is RegionKind.CHUNKS else 1 for one in regions)
        places: NDArray[np.integer[Any]] = np.empty(room, np.uint32 if last_place < 1 << 32 else np.int64)
        owners = np.zeros(room, np.uint16)
        count = 0
        for region, first_place in zip(regions, self._first_places, strict=False):
            for starts, states in walk(pages, region):
                places[count : count + len(starts)] = first_place + (starts - region.start) // HEADER
                owners[count : count + len(starts)] = states
                count += len(starts)
        places[count] = last_place
        self._places = places[: count + 1]
        self.owners = owners[:count]

    def __len__(self) -> int:
        return len(self.owners)

    @property
    def bytes_taken(self) -> int:
        return self._places.nbytes + self.owners.nbytes

    def batches(self) -> Iterator[Numbers]:
        """All blocks, a few at a time, so that what is worked out for them takes little memory."""
        for first in range(0, len(self), _BATCH):
            yield np.arange(first, min(first + _BATCH, len(self)))

    def sizes(self, blocks: Numbers) -> Numbers:
        """With their headers."""
        return (self._places[blocks + 1] - self._places[blocks]).astype(np.int64) * HEADER

    def starts(self, blocks: Numbers) -> Numbers:
        """The addresses of their headers."""
        places = self._places[blocks].astype(np.int64)
        regions = np.searchsorted(self._first_places, places, "right") - 1
        return self._region_starts[regions] + (places - self._first_places[regions]) * HEADER

    def are_mappings(self, blocks: Numbers) -> NDArray[np.bool_]:
        return ~self._has_headers[np.searchsorted(self._first_places, self._places[blocks], "right") - 1]

    def in_regions(self, words: Numbers) -> Numbers:
        """Which of the words, by their index, are addresses within a region."""
        near = np.flatnonzero((words >= self._region_starts[0]) & (words < self._region_ends[-1]))
        regions = np.searchsorted(self._region_starts, words[near], "right") - 1
        return near[words[near] < self._region_ends[regions]]

    def containing(self, addresses: Numbers) -> Numbers:
        """The block in which each lies. They must all lie in regions."""
        regions = np.searchsorted(self._region_starts, addresses, "right") - 1
        places = self._first_places[regions] + (addresses - self._region_starts[regions]) // HEADER
        # In order, the searches stay within the processor's cache.
        order = np.argsort(places)
        blocks = np.empty(len(places), np.int64)
        blocks[order] = np.searchsorted(self._places, places[order].astype(self._places.dtype), "right") - 1
        return blocks

    def pointed_at(self, words: Numbers) -> tuple[Numbers, Numbers]:
        """The indexes of the words that point into a block, and those blocks.

        Only malloc itself points at a header. It leaves such pointers behind in the blocks that it hands out.
        """
        indexes = self.in_regions(words)
        blocks = self.containing(words[indexes])
        is_inside = (words[indexes] >= self.starts(blocks) + HEADER) | self.are_mappings(blocks)
        return indexes[is_inside], blocks[is_inside]

    def starting_in(self, span: Span) -> Numbers:
        """The blocks whose headers lie in a part of one region."""
        first, last = self.containing(numbers([span.start, span.end - 1]))
        blocks = np.arange(first, last + 1)
        return blocks[self.starts(blocks) >= span.start]


def walk(pages: ProcessPages, region: Region) -> Iterator[tuple[Numbers, Numbers]]:
    """The address and the BlockState of each block, a few at a time. Together they fill the region."""
    if region.kind is not RegionKind.CHUNKS:
        yield numbers([region.start]), numbers([BlockState.UNREACHED])
        return
    address = region.start
    while address < region.end:
        # A header lies on a page that was used, unless a busy worker has cut that chunk since.
        run = next(pages.used_in(Span(address, region.end)), Span(region.end, region.end))
        end = run.end if run.start == address else address + HEADER
        words = as_words(pages.memory.read_up_to(address, min(_WINDOW, end - address)))
        starts, sizes = _whole_chunks(address, words, region.end)
        if not len(starts):
            yield numbers([address]), numbers([_state_of_the_rest(words, region.end - address)])
            address = _next_chunks(pages, Span(address + MIN_CHUNK, region.end))
            continue
        address = int(starts[-1] + sizes[-1])
        # The lowest bit of a chunk's size says whether the chunk before it is in use.
        following = pages.memory.read_up_to(address + 8, 8) if address < region.end else b""
        next_headers = np.append(words[(starts[1:] - starts[0]) // 8 + 1], as_words(following or bytes(8)))
        states = np.where(next_headers & 1, BlockState.UNREACHED, BlockState.FREE)
        if not following:
            states[-1] = BlockState.TOP
        yield starts, states


def _whole_chunks(address: int, words: Numbers, end: int) -> tuple[Numbers, Numbers]:
    """The starts and sizes of the chunks that follow each other in `words`, up to the first that cannot be one."""
    found = many_chunks.size_indexes(words)
    starts, sizes = address + 8 * (found - 1), words[found] & ~7
    # A busy worker may have grown its heap since. Its last chunk then still ends with a page, and at a likely place.
    if len(found) and (beyond := int(starts[-1]) + int(sizes[-1]) - end) > 0:
        if beyond % PAGE_SIZE or beyond > 1 << 32:
            return starts[:-1], sizes[:-1]
        sizes[-1] -= beyond
    return starts, sizes


def _state_of_the_rest(words: Numbers, size: int) -> BlockState:
    """What cannot be read any more was given back to the kernel."""
    return BlockState.TOP if size <= _END_MARKS or not len(words) else BlockState.IN_FLUX


def _next_chunks(pages: ProcessPages, span: Span) -> int:
    """A busy worker has joined the chunk that we had come to with others. This finds the next place to go on from."""
    for address, words in pages.read(span):
        headers = words[1::2]
        could_be = (headers >= MIN_CHUNK) & (headers <= span.size) & (headers & 0xA == 0)
        for index in np.flatnonzero(could_be).tolist():
            if glibc.begins_chunks(pages.memory, address + HEADER * index, span.end):
                return int(address + HEADER * index)
    return span.end
