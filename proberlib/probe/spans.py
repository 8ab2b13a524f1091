"""Ranges of addresses, and which of their pages a process has touched."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from operator import attrgetter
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


def joined(spans: Iterable[Span]) -> list[Span]:
    """In order, with those that touch or overlap made one."""
    found: list[Span] = []
    for span in sorted(spans):
        if found and span.start <= found[-1].end:
            found[-1] = Span(found[-1].start, max(found[-1].end, span.end))
        else:
            found.append(span)
    return found


def without(spans: Iterable[Span], holes: Iterable[Span]) -> Iterator[Span]:
    ordered = joined(holes)
    for start, end in spans:
        index = bisect_right(ordered, start, key=attrgetter("end"))
        while index < len(ordered) and ordered[index].start < end:
            if start < ordered[index].start:
                yield Span(start, ordered[index].start)
            start = ordered[index].end
            index += 1
        if start < end:
            yield Span(start, end)


def private_anonymous(memory: Memory) -> list[Span]:
    return [Span(m.start, m.end) for m in memory.mappings if m.is_anonymous and m.permissions == "rw-p"]


def touched(memory: Memory, spans: Iterable[Span]) -> Iterator[Span]:
    """The runs of pages that were ever used. Reading the others would make the kernel map them."""
    for start, end in spans:
        for run in _TOUCHED.finditer(memory.page_states(start, min(end, start + _MAX_SPAN))):
            yield Span(start + run.start() * PAGE_SIZE, start + run.end() * PAGE_SIZE)
