"""Ranges of addresses, and which of their pages a process has touched."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from proberlib.probe.memory import PAGE_SIZE, Memory

# The states of a page that is present or swapped.
_TOUCHED = re.compile(rb"[\x40-\xff]+")
# A larger range is address space that was merely reserved, and its page map would take seconds to read.
_MAX_SPAN = 4 << 30


class Span(NamedTuple):
    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start


def without(spans: Iterable[Span], holes: Iterable[Span]) -> Iterator[Span]:
    ordered = sorted(holes)
    for start, end in spans:
        for hole in ordered:
            if hole.start < end and start < hole.end:
                if start < hole.start:
                    yield Span(start, hole.start)
                start = hole.end
        if start < end:
            yield Span(start, end)


def private_anonymous(memory: Memory) -> list[Span]:
    return [Span(m.start, m.end) for m in memory.mappings if m.is_anonymous and m.permissions == "rw-p"]


def touched(memory: Memory, spans: Iterable[Span]) -> Iterator[Span]:
    """The runs of pages that were ever used. Reading the others would make the kernel map them."""
    for start, end in spans:
        for run in _TOUCHED.finditer(memory.page_states(start, min(end, start + _MAX_SPAN))):
            yield Span(start + run.start() * PAGE_SIZE, start + run.end() * PAGE_SIZE)
