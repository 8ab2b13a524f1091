"""Names what a process holds now and did not hold before."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

from proberlib.probe import gauges, sockets, symbols
from proberlib.probe.snapshot import Item, ProcessSnapshot
from proberlib.text import printable

_KINDS_BY_SECTION = {
    "fds": ("fd",),
    "fd_kinds": ("fd",),
    "timers": ("timer",),
    "connections": ("connection",),
    "pool": ("cleanup", "pool text"),
    "heap": ("heap", "heap text"),
    "zones": ("slab",),
}
_TEXT_HEADINGS = {"pool text": "new in the cycle pool: ", "heap text": "the blocks hold: "}
# For a gauge whose things cannot be listed one by one, Item("amount", GAUGE) stands for its growth.
AMOUNTS = {
    "cycle_used": "{} bytes of the cycle pool, which is freed only at a reload",
    "cycle_large": "{} large allocations from the cycle pool, which is freed only at a reload",
    "heap_bytes": "{} more bytes in as many heap blocks, as when a buffer keeps growing",
    "mapped_kb": "{} kB of anonymous mappings",
    "threads": "{} threads",
}
_MAX_LINES_PER_KIND = 5
_MAX_SAMPLES = 3
_MALLOC_STEP = 16


class Leftover(NamedTuple):
    """So many of one kind of thing, which a process holds now and did not hold before."""

    item: Item
    number: int


def left_behind(
    before: Sequence[ProcessSnapshot], after: Sequence[ProcessSnapshot], names: Sequence[str]
) -> list[Leftover]:
    """By kind, and the most numerous first. Sockets are looked up now, so call this soon."""
    sections = gauges.sections_of(names)
    kinds = dict.fromkeys(kind for section in sorted(sections) for kind in _KINDS_BY_SECTION.get(section, ()))
    earlier, later = _inventory(before), _inventory(after)
    gained = later - earlier
    leftovers = []
    for kind in kinds:
        items = Counter({item: count for item, count in gained.items() if item.kind == kind})
        if kind == "fd":
            # A socket or pipe that merely took another's place has a new inode, but is no gain.
            closed = Counter({item: count for item, count in (earlier - later).items() if item.kind == kind})
            items = _grouped_descriptors(items, after) - _grouped_descriptors(closed, ())
        elif kind == "heap":
            items = _without_padding(items)
        elif kind == "heap text":
            # Text also changes in blocks that merely live on, so only sizes that multiplied count.
            items = +Counter({item: gained[Item("heap", item.label)] for item in items})
        leftovers += [Leftover(*entry) for entry in items.most_common()]
    return leftovers


def in_words(facts: Iterable[Leftover | str]) -> list[str]:
    """A line for each, with long runs of one kind cut short. A string is a quotation, and stays as it is."""
    lines: list[str] = []
    for kind, run in groupby(facts, lambda fact: fact.item.kind if isinstance(fact, Leftover) else None):
        group = list(run)
        leftovers = [fact for fact in group if isinstance(fact, Leftover)]
        if kind is None:
            lines += map(str, group)
        elif kind in _TEXT_HEADINGS:
            lines.append(_TEXT_HEADINGS[kind] + ", ".join(f'"{item.note}"' for item, _ in leftovers[:_MAX_SAMPLES]))
        else:
            lines += [_sentence(*leftover) for leftover in leftovers[:_MAX_LINES_PER_KIND]]
            if rest := leftovers[_MAX_LINES_PER_KIND:]:
                lines.append(f"and {sum(number for _, number in rest)} more in {_counted(len(rest), 'group')}")
    return [printable(line) for line in lines]


def _inventory(processes: Sequence[ProcessSnapshot]) -> Counter[Item]:
    total: Counter[Item] = Counter()
    for index, process in enumerate(processes):
        # Every process lists the same zones.
        total.update({item: n for item, n in process.inventory.items() if item.kind != "slab" or index == 0})
    return total


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _sentence(item: Item, count: int) -> str:
    match item:
        case Item("amount", gauge, _):
            return AMOUNTS[gauge].format(count)
        case Item("fd", target, _):
            return f"{_counted(count, 'descriptor')}: {target}"
        case Item("heap", size, _):
            return f"{_counted(count, 'block')} of {size} bytes"
        case Item("slab", zone, "page"):
            return f'{_counted(count, "whole page")} in zone "{zone}"'
        case Item("slab", zone, "sessions"):
            return f'{count} bytes in zone "{zone}", which is nginx\'s own cache of TLS sessions'
        case Item("slab", zone, size):
            return f'{_counted(count, "slot")} of {size} bytes in zone "{zone}"'
        case Item("connection", request, handler):
            reader = f"read by {_function(handler)}" if handler else "with no read handler"
            return f"{_counted(count, 'connection')} {reader}" + (f', in request "{request}"' if request else "")
        case Item("cleanup", _, handler):
            return f"{_counted(count, 'cleanup handler')}: {_function(handler)}"
        case _:
            return f"{_counted(count, 'timer')} with handler {_function(item.note)}"


def function_name(location: str) -> str | None:
    """Of a handler's `FILE+OFFSET`. None if the file is stripped."""
    path, _, offset = location.rpartition("+")
    return symbols.function_at(path, int(offset, 16)) if path else None


def _function(location: str) -> str:
    name, place = function_name(location), os.path.basename(location)
    return f"{name} ({place.rpartition('+')[0]})" if name else place


def _without_padding(blocks: Counter[Item]) -> Counter[Item]:
    """malloc throws in a remainder that is too small to keep, so a few blocks of any one leak are a size up."""
    merged = blocks.copy()
    for block in sorted(blocks, key=lambda block: int(block.label)):
        padded = Item("heap", str(int(block.label) + _MALLOC_STEP))
        if 0 < 2 * merged[padded] <= merged[block]:
            merged[block] += merged.pop(padded)
    return merged


def _grouped_descriptors(items: Counter[Item], processes: Sequence[ProcessSnapshot]) -> Counter[Item]:
    has_sockets = any(item.label.startswith("socket:") for item in items)
    table = sockets.tcp_sockets(processes[0].pid) if has_sockets and processes else {}
    listening = {entry.port for entry in table.values() if entry.state == "LISTEN"}
    patterns = Counter(_without_numbers(item.label) for item in items)

    grouped: Counter[Item] = Counter()
    for item, count in items.items():
        label = item.label
        if entry := table.get(label):
            inbound = f"from {entry.peer_host} to port {entry.port}"
            outbound = f"to {entry.peer_host}:{entry.peer_port}"
            label = f"TCP socket {inbound if entry.port in listening else outbound}, {entry.state}"
        elif label.startswith("socket:"):
            label = "socket with no TCP peer (never connected, reset, UDP or unix)"
        elif not label.startswith("/"):
            label = re.sub(r"^anon_inode:\[?|:\[\d+\]$|\]$", "", label)
        elif patterns[_without_numbers(label)] > _MAX_SAMPLES:
            label = _without_numbers(label)
        grouped[Item("fd", label)] += count
    return grouped


def _without_numbers(path: str) -> str:
    """Temporary files differ only in their serial number."""
    folder, slash, name = path.rpartition("/")
    return folder + slash + re.sub(r"\d+", "*", name)
