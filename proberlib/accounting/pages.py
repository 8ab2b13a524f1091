"""Which pages of a process are resident, and a way to read only those that it has used.

Reading any other page would make the kernel map it, and so change what is being measured.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from proberlib.probe import procfs
from proberlib.probe.memory import PAGE_SIZE, Memory
from proberlib.probe.spans import Span

Numbers = NDArray[np.int64]

PIECE = 1 << 20
_PRESENT, _SWAPPED = 0x80, 0x40
# A larger mapping is address space that was merely reserved, such as ASan's, and its page map would take minutes.
_MAX_MAPPING = 256 << 30
_PAGE_MAP_STEP = 1 << 30
# The kernel has one mapping of its own up here.
_KERNEL = 1 << 63
# A busy process moves about this many pages between the reading of the kernel's count and that of the page map.
_DRIFT_PAGES = 64


def as_words(data: bytes) -> Numbers:
    return np.frombuffer(data, np.int64, len(data) // 8)


def numbers(values: Iterable[int]) -> Numbers:
    return np.fromiter(values, np.int64)


class ProcessPages:
    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.counts = memory.residence()
        self.unplaced = 0
        """The resident bytes of mappings that are too large to look into."""
        self._used: list[Span] = []
        resident: list[Span] = []
        for mapping in memory.mappings:
            counted = self.counts.get(mapping.start)
            if mapping.start >= _KERNEL or (counted and not (counted.resident or counted.swapped)):
                continue
            if mapping.end - mapping.start > _MAX_MAPPING:
                self.unplaced += counted.resident if counted else 0
                continue
            states = self._states(mapping)
            self._used += _runs(mapping.start, states & (_PRESENT | _SWAPPED) != 0)
            is_present = states & _PRESENT != 0
            if counted and mapping.is_anonymous and mapping.permissions == "rw-p":
                self._drop_zero_pages(mapping.start, is_present, counted.resident // PAGE_SIZE)
            resident += _runs(mapping.start, is_present)

        # The resident bytes below an address, as a line that rises through each run and is flat between them.
        self._edges = np.array([(0, 0), *resident], np.float64).ravel()
        self._below = np.repeat(np.cumsum([0, 0, *(run.size for run in resident)], dtype=np.float64), 2)[1:-1]
        self.resident = int(self._below[-1]) + self.unplaced

    def _states(self, mapping: procfs.Mapping) -> NDArray[np.uint8]:
        starts = range(mapping.start, mapping.end, _PAGE_MAP_STEP)
        parts = [self.memory.page_states(start, min(start + _PAGE_MAP_STEP, mapping.end)) for start in starts]
        return np.frombuffer(b"".join(parts), np.uint8)

    def _drop_zero_pages(self, start: int, is_present: NDArray[np.bool_], counted: int) -> None:
        """A page that was read but never written shows in the page map, though it takes no memory."""
        excess = int(is_present.sum()) - counted
        if excess <= _DRIFT_PAGES:
            return
        for address, words in self.read(Span(start, start + len(is_present) * PAGE_SIZE)):
            blank = np.flatnonzero(~words.reshape(-1, PAGE_SIZE // 8).any(axis=1))[:excess]
            is_present[(address - start) // PAGE_SIZE + blank] = False
            excess -= len(blank)
            if not excess:
                return

    def resident_between(self, starts: Numbers, ends: Numbers) -> Numbers:
        below_ends = np.interp(ends, self._edges, self._below)
        return (below_ends - np.interp(starts, self._edges, self._below)).astype(np.int64)

    def resident_in(self, spans: Iterable[Span]) -> int:
        bounds = np.array([span for span in spans if span.end < _KERNEL], np.int64).reshape(-1, 2)
        return int(self.resident_between(bounds[:, 0], bounds[:, 1]).sum())

    def used_in(self, span: Span) -> Iterator[Span]:
        index = bisect_right(self._used, span.start, key=attrgetter("end"))
        while index < len(self._used) and self._used[index].start < span.end:
            yield Span(max(self._used[index].start, span.start), min(self._used[index].end, span.end))
            index += 1

    def read(self, span: Span) -> Iterator[tuple[int, Numbers]]:
        """The address and the words of each piece. What a busy process has unmapped since is left out."""
        for start, end in self.used_in(span):
            for address in range(start, end, PIECE):
                if data := self.memory.read_up_to(address, min(PIECE, end - address)):
                    yield address, as_words(data)


def _runs(start: int, is_set: NDArray[np.bool_]) -> list[Span]:
    edges = start + PAGE_SIZE * np.flatnonzero(np.diff(is_set, prepend=False, append=False))
    return [Span(*pair) for pair in edges.reshape(-1, 2).tolist()]
