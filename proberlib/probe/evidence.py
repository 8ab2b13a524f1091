"""Names what a process holds now and did not hold before."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import groupby
from typing import NamedTuple

from proberlib.probe import gauges, symbols
from proberlib.probe.snapshot import Item, ProcessSnapshot
from proberlib.text import printable

LOST = "lost (nothing points to them)"
_MAX_LINES_PER_KIND = 5
_MAX_QUOTATIONS = 3


class Leftover(NamedTuple):
    """So many of one kind of thing, which a process holds now and did not hold before.

    Item("amount", GAUGE) stands for the growth of a gauge whose things cannot be listed one by one.
    """

    item: Item
    number: int


class Change(NamedTuple):
    """The same processes at two moments."""

    before: Sequence[ProcessSnapshot]
    after: Sequence[ProcessSnapshot]

    def gained(self, kind: str) -> Counter[Item]:
        return _held(self.after, kind) - _held(self.before, kind)

    def lost(self, kind: str) -> Counter[Item]:
        return _held(self.before, kind) - _held(self.after, kind)


class EvidenceKind(NamedTuple):
    """How a reader's items of one kind become evidence."""

    words: Callable[[Item, int], str]
    leftovers: Callable[[Change], Counter[Item]] | None = None
    """For items that must be grouped or looked up. Otherwise all that were gained count as they are."""
    heading: str = ""
    """For quotations, of which a few share one line."""
    shared: bool = False
    """Every process lists the same ones."""


def left_behind(
    before: Sequence[ProcessSnapshot], after: Sequence[ProcessSnapshot], names: Sequence[str]
) -> list[Leftover]:
    """By kind, and the most numerous first. Sockets and Lua's names are looked up now, so call this soon."""
    leftovers = []
    for section in sorted(gauges.sections_of(names)):
        for name, kind in _kinds_of(section).items():
            change = Change(before, after)
            if kind.shared:
                change = Change(before[:1], after[:1])
            items = kind.leftovers(change) if kind.leftovers else change.gained(name)
            leftovers += [Leftover(*entry) for entry in items.most_common()]
    return leftovers


def _kind_of(fact: Leftover | str) -> str | None:
    if isinstance(fact, Leftover):
        return fact.item.kind
    return None


def in_words(facts: Iterable[Leftover | str]) -> list[str]:
    """A line for each, with long runs of one kind cut short. A string is a quotation, and stays as it is."""
    lines: list[str] = []
    for name, run in groupby(facts, _kind_of):
        if name is None:
            lines += map(str, run)
        else:
            lines += _lines(_all_kinds()[name], [fact for fact in run if isinstance(fact, Leftover)])
    return [printable(line) for line in lines]


def _lines(kind: EvidenceKind, leftovers: list[Leftover]) -> list[str]:
    if kind.heading:
        return [kind.heading + ", ".join(kind.words(*leftover) for leftover in leftovers[:_MAX_QUOTATIONS])]
    lines = [kind.words(*leftover) for leftover in leftovers[:_MAX_LINES_PER_KIND]]
    if rest := leftovers[_MAX_LINES_PER_KIND:]:
        lines.append(f"and {sum(number for _, number in rest)} more in {counted(len(rest), 'group')}")
    return lines


def _held(processes: Sequence[ProcessSnapshot], kind: str) -> Counter[Item]:
    total: Counter[Item] = Counter()
    for process in processes:
        total.update({item: count for item, count in process.inventory.items() if item.kind == kind})
    return total


def _kinds_of(section: str) -> dict[str, EvidenceKind]:
    if section == gauges.COUNTED_BY_RUNNER:
        return {}
    return getattr(gauges.reader_of(section), "KINDS", {})


@cache
def _all_kinds() -> dict[str, EvidenceKind]:
    kinds = {name: kind for section in gauges.sections_of(None) for name, kind in _kinds_of(section).items()}
    return {**kinds, "amount": EvidenceKind(lambda item, number: gauges.WATCHED[item.label].amount.format(number))}


def counted(count: int, noun: str, plural: str = "") -> str:
    if count == 1:
        return f"1 {noun}"
    return f"{count} {plural or noun + 's'}"


def without_numbers(path: str) -> str:
    """Temporary files differ only in their serial number."""
    folder, slash, name = path.rpartition("/")
    return folder + slash + re.sub(r"\d+", "*", name)


def function_name(location: str) -> str | None:
    """Of a handler's `FILE+OFFSET`. None if the file is stripped."""
    path, _, offset = location.rpartition("+")
    return symbols.function_at(path, int(offset, 16)) if path else None


def handler_in_words(location: str) -> str:
    name, place = function_name(location), os.path.basename(location)
    return f"{name} ({place.rpartition('+')[0]})" if name else place
