"""Names what a process holds now and did not hold before."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence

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
_MAX_LINES_PER_KIND = 5
_MAX_SAMPLES = 3
_MALLOC_STEP = 16


def explain(before: Sequence[ProcessSnapshot], after: Sequence[ProcessSnapshot], names: Sequence[str]) -> list[str]:
    """One line per group of things, the most numerous first. Sockets are looked up now, so call this soon."""
    sections = gauges.sections_of(names)
    kinds = dict.fromkeys(kind for section in sorted(sections) for kind in _KINDS_BY_SECTION.get(section, ()))
    earlier, later = _inventory(before), _inventory(after)
    gained = later - earlier
    lines = []
    for kind in kinds:
        items = Counter({item: count for item, count in gained.items() if item.kind == kind})
        if kind == "fd":
            # A socket or pipe that merely took another's place has a new inode, but is no gain.
            closed = Counter({item: count for item, count in (earlier - later).items() if item.kind == kind})
            items = _grouped_descriptors(items, after) - _grouped_descriptors(closed, ())
        if kind == "heap":
            items = _without_padding(items)
        if kind.endswith(" text"):
            lines += _samples(kind, items, gained)
            continue
        lines += [_sentence(item, count) for item, count in items.most_common(_MAX_LINES_PER_KIND)]
        if rest := items.most_common()[_MAX_LINES_PER_KIND:]:
            lines.append(f"and {sum(count for _, count in rest)} more in {_counted(len(rest), 'group')}")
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


def _function(location: str) -> str:
    path, _, offset = location.rpartition("+")
    if not path:
        return location
    name, file = symbols.function_at(path, int(offset, 16)), os.path.basename(path)
    return f"{name} ({file})" if name else f"{file}+{offset}"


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


def _samples(kind: str, texts: Iterable[Item], gained: Counter[Item]) -> list[str]:
    # Text also changes in blocks that merely live on, so only sizes that multiplied count.
    ranked = sorted(texts, key=lambda item: -gained[Item("heap", item.label)])
    leaked = [item.note for item in ranked if kind == "pool text" or gained[Item("heap", item.label)]]
    quoted = ", ".join(f'"{text}"' for text in leaked[:_MAX_SAMPLES])
    return [f"{'new in the cycle pool' if kind == 'pool text' else 'the blocks hold'}: {quoted}"] if leaked else []
