"""Reads and marks many addresses of a process at once, in bounded memory.

Addresses are sparse, so each region of 32 MB gets a number when we first meet it. An address's *place* is its offset
within the regions laid end to end, and it indexes our tables. No list of the heap's mappings is needed, so the heap may
grow while it is read.
"""

from __future__ import annotations

import mmap
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from proberlib.probe.checkpoints import checkpoint
from proberlib.probe.memory import Memory, Unreadable, require
from proberlib.probe.spans import Span

Words: TypeAlias = NDArray[np.int64]
Mask: TypeAlias = NDArray[np.bool_]

_ALIGNED_ADDRESS = (1 << 47) - 8
_REGION_BITS, _PAGE_BITS, _MARK_BITS = 25, 12, 4
_IN_REGION = (1 << _REGION_BITS) - 1
_PAGE, _PAGE_WORDS = 1 << _PAGE_BITS, 512
_PAGES_PER_REGION = 1 << _REGION_BITS - _PAGE_BITS
_MOST_REGIONS = 4096
# A heap up to the first size is copied at once, which leaves a busy worker little time to change it.
_WHOLE_BYTES, _SPARE_BYTES, _CACHE_BYTES = 64 << 20, 1 << 20, 24 << 20
_PAGES_PER_READ = 64
_LONGEST_RECORD = 16
_FEW_RECORDS = 512
_PIECE = 1 << 17
_POSITION_BITS = 24
_BIT = np.array([1 << bit for bit in range(8)], np.uint8)


def pieces(counts: Words) -> Iterator[tuple[Words, Words]]:
    """For lists of these lengths, each element's list and its index in that list, a bounded number at a time."""
    ends = counts.cumsum()
    starts = ends - counts
    total = int(ends[-1]) if len(ends) else 0
    for first in range(0, total, _PIECE):
        checkpoint()
        end = min(first + _PIECE, total)
        lengths = counts
        if total > _PIECE:
            lengths = ends.clip(first, end) - starts.clip(first, end)
        rows = np.arange(len(counts)).repeat(lengths)
        yield rows, np.arange(first, end) - starts[rows]


class Places:
    def __init__(self) -> None:
        # Only the few pages of this table that are used become resident. Place 0 stands for a region not yet met.
        self._starts = np.frombuffer(mmap.mmap(-1, 8 << 47 - _REGION_BITS, flags=mmap.MAP_PRIVATE), np.int64)
        self.size = 1 << _REGION_BITS

    def of(self, addresses: Words) -> Words:
        regions = addresses >> _REGION_BITS
        starts = self._starts.take(regions)
        if np.count_nonzero(starts) < starts.size:
            for region in sorted(set(regions[starts == 0].tolist())):
                self._starts[region] = self.size
                self.size += 1 << _REGION_BITS
            require(self.size >> _REGION_BITS <= _MOST_REGIONS, "Lua's objects to lie in its heap")
            starts = self._starts.take(regions)
        starts += addresses & _IN_REGION
        return starts

    def of_one(self, address: int) -> int:
        return self._starts.item(address >> _REGION_BITS) + (address & _IN_REGION)


class Marks:
    """A set of addresses that are at least 16 bytes apart, at one bit each."""

    def __init__(self, places: Places) -> None:
        self._places = places
        self._bits = np.zeros(0, np.uint8)

    def copy(self) -> Marks:
        other = Marks(self._places)
        other._bits = self._bits.copy()
        return other

    def _numbers(self, addresses: Words) -> Words:
        numbers = self._places.of(addresses) >> _MARK_BITS
        if len(self._bits) < (needed := self._places.size >> _MARK_BITS + 3):
            grown = np.zeros(needed + needed // 4, np.uint8)
            grown[: len(self._bits)] = self._bits
            self._bits = grown
        return numbers

    def _are_set(self, numbers: Words) -> Mask:
        found: Mask = self._bits.take(numbers >> 3) & _BIT.take(numbers & 7) != 0
        return found

    def has(self, addresses: Words) -> Mask:
        return self._are_set(self._numbers(addresses))

    def has_one(self, address: int) -> bool:
        number = self._places.of_one(address) >> _MARK_BITS
        return number >> 3 < len(self._bits) and self._bits.item(number >> 3) >> (number & 7) & 1 == 1

    def add(self, addresses: Words) -> Words:
        """Returns the position at which each address that is new to the set first occurs."""
        numbers = self._numbers(addresses)
        (new,) = (~self._are_set(numbers)).nonzero()
        # Sorting the two as one word is several times as fast as a stable argsort.
        ordered: Words = numbers[new] << _POSITION_BITS | new
        ordered.sort()
        numbers = ordered >> _POSITION_BITS
        is_first = np.ones(len(numbers), bool)
        is_first[1:] = numbers[1:] != numbers[:-1]
        numbers = numbers[is_first]
        np.add.at(self._bits, numbers >> 3, _BIT.take(numbers & 7))
        return np.asarray(ordered[is_first] & (1 << _POSITION_BITS) - 1)


class Pages:
    """A cache of a process's pages, which is emptied when it is full. A page that cannot be read counts as zeros."""

    def __init__(self, memory: Memory, heap: Sequence[Span]) -> None:
        self._memory = memory
        self.places = Places()
        size = sum(span.size for span in heap)
        is_small = size <= _WHOLE_BYTES
        self._room = (size + _SPARE_BYTES if is_small else _CACHE_BYTES) // _PAGE
        # Slot 0 stands for a page that is not in the cache. The spare slot at the end lets any word start a record.
        self._words = np.empty((self._room + 2) * _PAGE_WORDS, np.int64)
        self._bytes = self._words.data.cast("B")
        shape = (len(self._words) - _LONGEST_RECORD, _LONGEST_RECORD)
        self._records = np.ndarray(shape, np.int64, self._words.data, strides=(8, 8))
        self._slots = np.zeros(0, np.int64)
        """For each page, by its place, the index of its first word in the cache."""
        self._view = self._bytes.cast("q")
        self._slot_at: dict[int, int] = {}
        """The same by the page's address, for those that `few` has asked for."""
        self._used = 0
        if is_small and heap:
            self._load(np.concatenate([np.arange(start, end, _PAGE) for start, end in heap]))

    def forget(self) -> None:
        self._slots.fill(0)
        self._slot_at.clear()
        self._used = 0

    def few(self, address: int, count: int) -> list[int]:
        """The words from one address on, without the fixed cost of a call to numpy."""
        offset = address % _PAGE
        if offset + 8 * count > _PAGE:
            return memoryview(self._read(address & _ALIGNED_ADDRESS, 8 * count)).cast("q").tolist()
        first = (self._slot_at.get(address - offset) or self._slot_of_one(address - offset)) + offset // 8
        return self._view[first : first + count].tolist()

    def _slot_of_one(self, address: int) -> int:
        valid = address & _ALIGNED_ADDRESS
        page = self.places.of_one(valid) >> _PAGE_BITS
        if not _PAGES_PER_REGION <= page < len(self._slots):
            page = self._pages(np.array([valid])).item()
        if not (slot := self._slots.item(page)):
            if self._used == self._room:
                self.forget()
            self._used += 1
            slot = self._slots[page] = self._used * _PAGE_WORDS
            self._bytes[8 * slot : 8 * slot + _PAGE] = self._read(valid, _PAGE)
        self._slot_at[address] = slot
        return slot

    def words(self, addresses: Words) -> Words:
        """The word at each address."""
        indices = self._indices(addresses)
        if indices is None:
            return np.concatenate([self.words(half) for half in np.array_split(addresses, 2)])
        return self._words.take(indices)

    def records(self, addresses: Words, count: int) -> Words:
        """Row N of the result is the Nth word from each address."""
        if len(addresses) <= _FEW_RECORDS:
            return self._word_by_word(addresses, count).T
        indices = self._indices(addresses)
        if indices is None:
            return np.concatenate([self.records(half, count) for half in np.array_split(addresses, 2)], axis=1)
        records: Words = self._records[indices, :count]
        (crossing,) = (addresses & _PAGE - 1 > _PAGE - 8 * count).nonzero()
        records[crossing] = self._word_by_word(addresses[crossing], count)
        return records.T

    def _word_by_word(self, addresses: Words, count: int) -> Words:
        return self.words((addresses[:, None] + np.arange(0, 8 * count, 8)).ravel()).reshape(-1, count)

    def _indices(self, addresses: Words) -> Words | None:
        """Where these words are in the cache. None if their pages do not fit into it together."""
        addresses = addresses & _ALIGNED_ADDRESS
        pages = self._pages(addresses)
        slots = self._slots.take(pages)
        if np.count_nonzero(slots) < len(slots):
            missing = _distinct(addresses[slots == 0] & -_PAGE)
            if self._used + len(missing) > self._room:
                missing = _distinct(addresses & -_PAGE)
                if len(missing) > self._room:
                    return None
                self.forget()
            self._load(missing)
            slots = self._slots.take(pages)
        slots += addresses >> 3 & _PAGE_WORDS - 1
        return slots

    def _pages(self, addresses: Words) -> Words:
        pages = self.places.of(addresses) >> _PAGE_BITS
        if (lacking := (self.places.size >> _PAGE_BITS) - len(self._slots)) > 0:
            self._slots = np.concatenate([self._slots, np.zeros(lacking, np.int64)])
        return pages

    def _load(self, addresses: Words) -> None:
        """`addresses` are those of whole pages, in order. Neighbours are read together."""
        first_slot = self._used + 1
        pages = self._pages(addresses)
        self._slots[pages] = np.arange(first_slot, first_slot + len(pages)) * _PAGE_WORDS
        self._used += len(pages)

        starts_a_read = np.ones(len(addresses), bool)
        starts_a_read[1:] = addresses[1:] - addresses[:-1] != _PAGE
        starts_a_read[::_PAGES_PER_READ] = True
        firsts = starts_a_read.nonzero()[0].tolist()
        for address, first, end in zip(addresses[firsts].tolist(), firsts, [*firsts[1:], len(pages)], strict=True):
            data = self._read(address, (end - first) * _PAGE)
            self._bytes[(first_slot + first) * _PAGE : (first_slot + end) * _PAGE] = data

    def _read(self, address: int, size: int) -> bytes:
        try:
            return self._memory.read(address, size)
        except Unreadable:
            if size <= _PAGE:
                return bytes(size)
            return b"".join(self._read(address + done, min(_PAGE, size - done)) for done in range(0, size, _PAGE))


def _distinct(words: Words) -> Words:
    """In order. It is several times as fast as `np.unique`."""
    words.sort()
    is_first = np.ones(len(words), bool)
    is_first[1:] = words[1:] != words[:-1]
    return np.asarray(words[is_first])
