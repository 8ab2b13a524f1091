"""Reads a heap's blocks for the pointers in them. Any aligned word that falls within a block counts as one."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from proberlib.accounting.blocks import BlockState, BlockTable
from proberlib.accounting.caches import FreedBlocks
from proberlib.accounting.graph import Links
from proberlib.accounting.pages import PIECE, Numbers, ProcessPages, numbers
from proberlib.accounting.regions import Region, RegionKind
from proberlib.probe.allocators.blocks import SMALLEST_POOL
from proberlib.probe.allocators.chunks import HEADER, MAX_PADDING
from proberlib.probe.memory import PAGE_SIZE, Unreadable
from proberlib.probe.readers import timers
from proberlib.probe.spans import Span

# Our tables may take this much, or this share of what they describe if that is more.
MOST_BYTES, MOST_SHARE = 200 << 20, 0.2
_FREED = [BlockState.FREE, BlockState.TOP, BlockState.CACHED]


class HeapScan:
    def __init__(self, pages: ProcessPages, table: BlockTable) -> None:
        self._pages, self._table = pages, table
        self.timer_nodes = numbers([])
        with suppress(Unreadable):
            self.timer_nodes = numbers(sorted(timers.timer_nodes(pages.memory)))
        self.is_pool = np.zeros(len(table), np.bool_)
        """Which blocks belong to an nginx pool."""
        self._sums: dict[int, Numbers] = {}
        """For each piece that was read, the sum of the words in each of its pages."""

        most = max(MOST_BYTES, int(MOST_SHARE * pages.resident_in(region.span for region in table.regions)))
        self.links: Links | None = Links(len(table), (most + PIECE) // 4)
        """None if there are more pointers than we may keep."""
        self.freed = FreedBlocks(pages, table)
        for region, address, words in self._pieces():
            self._sums[address] = _page_sums(words)
            if region.kind is RegionKind.CHUNKS:
                self._classify(region, address, words)
            if self.links is not None:
                self.links.add(*self._links_in(region, address, words))
                if self.links.bytes_taken + table.bytes_taken > most:
                    self.links = None

    def _pieces(self) -> Iterator[tuple[Region, int, Numbers]]:
        for region in self._table.regions:
            for address, words in self._pages.read(region.span):
                yield region, address, words

    def _classify(self, region: Region, address: int, words: Numbers) -> None:
        """The first two words of a block tell whether it is cached or a pool's."""
        table = self._table
        blocks = table.starting_in(Span(max(address - HEADER, region.start), address + 8 * len(words)))
        starts = table.starts(blocks) + HEADER
        is_in_use = (table.owners[blocks] == BlockState.UNREACHED) & (starts < address + 8 * len(words))
        blocks, starts = blocks[is_in_use], starts[is_in_use]
        sizes, indexes = table.sizes(blocks), (starts - address) // 8
        first, second = words[indexes], words[indexes + 1]
        table.owners[blocks[self.freed.in_thread_caches(starts, sizes, first, second)]] = BlockState.CACHED
        # A pool's block begins with pointers to its first free byte and to its own end.
        has_own_end = np.abs(starts + sizes - second) <= 2 * HEADER + MAX_PADDING
        self.is_pool[blocks[has_own_end & (sizes > SMALLEST_POOL) & (starts < first) & (first <= second)]] = True

    def _links_in(self, region: Region, address: int, words: Numbers) -> tuple[Numbers, Numbers, NDArray[np.bool_]]:
        """The source and the target of each pointer, and whether it is doubtful.

        An old pointer leads into the middle of whatever block now lies there, and two places often keep one. A string
        that is written over a pointer often ends in its lowest bytes, so what is left still looks like a pointer. And
        the last word of a block is often padding that malloc added, which the program never writes.
        """
        indexes, targets = self.pointed_at(words)
        sources = self._holding(region, address + 8 * indexes)
        is_live = ~np.isin(self._table.owners[sources], _FREED)
        indexes, sources, targets = indexes[is_live], sources[is_live], targets[is_live]
        before = words[indexes - 1].view(np.uint8).reshape(-1, 8)
        follows_text = ((before >= ord(" ")) & (before <= ord("~"))).all(axis=1)
        is_last_word = address + 8 * indexes == self._table.starts(sources) + self._table.sizes(sources)
        leads_into_middle = words[indexes] != self._table.starts(targets) + HEADER
        return sources, targets, (follows_text | is_last_word) & leads_into_middle

    def _holding(self, region: Region, addresses: Numbers) -> Numbers:
        """A block in use also has the first word of the next one's header."""
        return self._table.containing(np.maximum(addresses - 8, region.start))

    def pointed_at(self, words: Numbers) -> tuple[Numbers, Numbers]:
        """The indexes of the words that point into a block with no owner yet, and those blocks.

        All timers are linked in one tree. Those links are left out, or the holder of one would seem to hold them all.
        """
        indexes, blocks = self._table.pointed_at(words)
        counts = self._table.owners[blocks] == BlockState.UNREACHED
        if len(self.timer_nodes):
            places = np.searchsorted(self.timer_nodes, words[indexes]) % len(self.timer_nodes)
            counts &= self.timer_nodes[places] != words[indexes]
        return indexes[counts], blocks[counts]

    def stirred_blocks(self) -> Iterator[Numbers]:
        """Reads the heap again, and gives the blocks that lie in a page which has changed, or that it points to."""
        for region, address, words in self._pieces():
            before, now = self._sums.get(address, numbers([])), _page_sums(words)
            has_changed = np.ones(len(now), np.bool_)
            if len(before) == len(now):
                has_changed = before != now
            indexes = np.flatnonzero(np.repeat(has_changed, PAGE_SIZE // 8)[: len(words)])
            yield self.pointed_at(words[indexes])[1]
            yield self._holding(region, address + 8 * indexes[::2])


def _page_sums(words: Numbers) -> Numbers:
    return np.add.reduceat(words, np.arange(0, len(words), PAGE_SIZE // 8))
