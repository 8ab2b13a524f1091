"""Finds the freed blocks that glibc keeps at hand. Their headers say "in use", so they would pass for lost.

Both sorts are kept in lists, linked by their first word. Since glibc 2.32 that word is mixed with its own address.
"""

from __future__ import annotations

import sys
from array import array
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from proberlib.accounting.blocks import BlockTable
from proberlib.accounting.pages import Numbers, ProcessPages, as_words, numbers
from proberlib.accounting.regions import RegionKind
from proberlib.accounting.variables import file_name, static_variables
from proberlib.probe.allocators.chunks import HEADER
from proberlib.probe.memory import PAGE_SIZE, Unreadable

_LARGEST_IN_THREAD_CACHE = 1040
_LARGEST_IN_FAST_BIN = 176
_MIXED_SHIFT = 12
_HIGHEST_ADDRESS = 1 << 47


class FreedBlocks:
    def __init__(self, pages: ProcessPages, table: BlockTable) -> None:
        self._memory, self._table = pages.memory, table
        parts = [numbers([])]
        for path, span in static_variables(pages.memory):
            if file_name(path).startswith(("libc.so", "libc-2.")):
                parts += [words for _, words in pages.read(span)]
        heaps = [region for region in table.regions if region.kind is RegionKind.CHUNKS]
        for heap in heaps:
            # A thread's arena lies before the first chunk of its heap.
            parts.append(as_words(self._memory.read_up_to(heap.start & -PAGE_SIZE, heap.start % PAGE_SIZE)))
        self._own_words = np.concatenate(parts)
        """malloc's variables are among these."""
        self._random_keys = np.sort(self._own_words[(self._own_words < 0) | (self._own_words > _HIGHEST_ADDRESS)])
        self._address_keys = numbers(heap.start + HEADER for heap in heaps)

    def in_thread_caches(
        self, addresses: Numbers, sizes: Numbers, first: Numbers, second: Numbers
    ) -> NDArray[np.bool_]:
        """Of blocks with these addresses, sizes and first two words.

        The second word of each is a key, which malloc clears as it hands the block out. That is a random number
        or, before glibc 2.34, the address of the heap's first block.
        """
        keys = self._random_keys
        # `np.isin` is no faster, and would load `numpy.ma`, which takes longer than to search a small heap.
        has_random_key = np.searchsorted(keys, second, "left") < np.searchsorted(keys, second, "right")
        is_cached = (sizes <= _LARGEST_IN_THREAD_CACHE) & (has_random_key | np.isin(second, self._address_keys))
        found = np.flatnonzero(is_cached & has_random_key)
        following = first[found] ^ addresses[found] >> _MIXED_SHIFT
        is_linked = following == 0
        is_linked[self._table.in_regions(following)] = True
        is_cached[found] = is_linked
        return is_cached

    def in_fast_bins(self) -> Numbers:
        """Each of these lists starts in an arena. Unlike any other pointer to a block in use, it names the header."""
        found = [numbers([])]
        for head in self._small_blocks_at(self._own_words).tolist():
            found.append(self._small_blocks_at(self._headers_from(int(self._table.starts(numbers([head]))[0]))))
        return np.concatenate(found)

    def _small_blocks_at(self, words: Numbers) -> Numbers:
        headers = words[self._table.in_regions(words)]
        blocks = self._table.containing(headers)
        is_small = (self._table.starts(blocks) == headers) & (self._table.sizes(blocks) <= _LARGEST_IN_FAST_BIN)
        return blocks[np.flatnonzero(is_small)]

    def _headers_from(self, header: int) -> Numbers:
        """All in one list have the same size. It ends early where a busy worker has taken a block."""
        headers = array("q")
        with suppress(Unreadable):
            size = self._size_at(header)
            while len(headers) < len(self._table) and self._size_at(header) == size:
                headers.append(header)
                following = self._memory.word(header + HEADER)
                # Mixing changes the top of an address little, so only what lies at the other end can tell.
                mixed = following ^ (header + HEADER) >> _MIXED_SHIFT
                header = mixed if self._size_at(mixed) == size else following
        return np.array(headers, np.int64)

    def _size_at(self, header: int) -> int:
        return int.from_bytes(self._memory.read_up_to(header + 8, 8), sys.byteorder) & ~7
