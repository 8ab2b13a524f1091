"""Shared-memory zones and their slab accounting."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from proberlib.probe import gauges, symbols
from proberlib.probe.evidence import Kind, counted
from proberlib.probe.gauges import Unavailable, Value
from proberlib.probe.memory import PAGE_SIZE, Memory, Unreadable, require
from proberlib.probe.sections import Process, Reading
from proberlib.probe.snapshot import Item, ProcessSnapshot

_MIN_SHIFT = 3
_SLOT_SIZES = [1 << shift for shift in range(_MIN_SHIFT, PAGE_SIZE.bit_length() - 1)]
_PAGE_DESCRIPTOR = 24
_SLAB_KEYS = ("slab_pages_free", "slab_reqs", "slab_fails", "slab_used")
_SESSION_CACHE_INIT = "ngx_ssl_session_cache_init"


class _Slab(NamedTuple):
    pages_free: int
    requests: int
    failures: int
    slots_used: dict[int, int]
    whole_pages: int
    """Pages taken by allocations too large for a slot."""

    @property
    def bytes_used(self) -> int:
        return sum(size * used for size, used in self.slots_used.items()) + self.whole_pages * PAGE_SIZE


def read(process: Process) -> Reading:
    memory, detail = process.memory, process.detail
    values: dict[str, Value] = {}
    items: dict[Item, int] = {}
    in_use: int | Unavailable = 0
    zones = list(_zones(memory, process.cycle.zone_list))
    for name, address, size, initializer in zones:
        accounting: tuple[Value, ...]
        try:
            slab = _read_slab(memory, address, size)
        except Unreadable as error:
            in_use = Unavailable(f'zone "{name}": {error}')
            accounting = (in_use,) * len(_SLAB_KEYS)
        else:
            accounting = (slab.pages_free, slab.requests, slab.failures, sum(slab.slots_used.values()))
            if not isinstance(in_use, Unavailable):
                in_use += slab.bytes_used
            if detail != "numbers":
                items |= _inventory(name, slab, holds_sessions=initializer == _session_cache_initializer(memory))
        zone: dict[str, Value] = {"size": size, **dict(zip(_SLAB_KEYS, accounting, strict=True))}
        if not values:
            values = {f"zone.{key}": value for key, value in {"present": True, "name": name, **zone}.items()}
        values |= {f"zones.{name}.{key}": value for key, value in zone.items()}

    if not zones:
        absent = Unavailable("this configuration has no shared-memory zone")
        values = {gauge.path: absent for gauge in gauges.CLASSIC if gauge.section == "zones"}
        values["zone.present"] = False
    return Reading({**values, "shm_bytes": in_use}, items)


def _inventory(name: str, slab: _Slab, *, holds_sessions: bool) -> dict[Item, int]:
    if holds_sessions:
        return {Item("slab", name, "sessions"): slab.bytes_used}
    slots = {Item("slab", name, str(slot)): used for slot, used in slab.slots_used.items()}
    return {**slots, Item("slab", name, "page"): slab.whole_pages}


def tls_session_bytes(process: ProcessSnapshot) -> dict[str, int]:
    """From an inventory: the part of `shm_bytes` that is in each zone of `ssl_session_cache`."""
    return {item.label: n for item, n in process.inventory.items() if (item.kind, item.note) == ("slab", "sessions")}


def _session_cache_initializer(memory: Memory) -> int | None:
    path, start = memory.executable
    offset = symbols.exported(path, (_SESSION_CACHE_INIT,)).get(_SESSION_CACHE_INIT)
    return None if offset is None else start + offset


def _zones(memory: Memory, zone_list: int) -> Iterator[tuple[str, int, int, int]]:
    element_size = memory.word(zone_list + 32)
    require(64 <= element_size <= 256, "a plausible size of ngx_shm_zone_t")
    for _, (elements, count, _) in memory.chain(zone_list + 8, 3, next_index=2):
        require(count <= 4096, "a plausible number of zones")
        for index in range(count):
            _, address, size, name_length, name, _, _, initializer = memory.words(elements + index * element_size, 8)
            require(name_length <= 4096, "a plausible zone name")
            yield memory.read(name, name_length).decode(errors="replace"), address, size, initializer


def _read_slab(memory: Memory, address: int, size: int) -> _Slab:
    words = memory.words(address, 16)
    # What comes before min_size and min_shift depends on the kind of lock that nginx was built with.
    pairs = list(pairwise(words[:5]))
    require((1 << _MIN_SHIFT, _MIN_SHIFT) in pairs, "a slab pool at the start of the zone")
    at = pairs.index((1 << _MIN_SHIFT, _MIN_SHIFT))
    pages, last, _, free_run, _, stats, pages_free, _, end = words[at + 2 : at + 11]
    require(end == address + size, "the slab pool to end with its zone")
    require(stats + 32 * len(_SLOT_SIZES) == pages, "one slab statistic for each slot size")

    page_count = (last - pages) // _PAGE_DESCRIPTOR
    free_list, counted = address + 8 * (at + 4), 0
    while free_run != free_list:
        run_length, free_run = memory.words(free_run, 2)
        counted += run_length
        require(run_length > 0 and counted <= page_count <= size // PAGE_SIZE, "free runs within the zone")
    require(counted == pages_free, "the free runs to add up to the free page count")

    table = memory.words(stats, 4 * len(_SLOT_SIZES))
    slot_pages = sum(total // _slots_per_page(slot) for slot, total in zip(_SLOT_SIZES, table[::4], strict=True))
    slots_used = dict(zip(_SLOT_SIZES, table[1::4], strict=True))
    return _Slab(pages_free, sum(table[2::4]), sum(table[3::4]), slots_used, page_count - pages_free - slot_pages)


def _slots_per_page(slot: int) -> int:
    count = PAGE_SIZE // slot
    # With more slots than a word has bits, the page gives up its first slots to hold their bitmap.
    return count - max(1, count // (8 * slot)) if count > 64 else count


def _words(item: Item, count: int) -> str:
    if item.note == "page":
        return f'{counted(count, "whole page")} in zone "{item.label}"'
    if item.note == "sessions":
        return f'{count} bytes in zone "{item.label}", which is nginx\'s own cache of TLS sessions'
    return f'{counted(count, "slot")} of {item.note} bytes in zone "{item.label}"'


KINDS = {"slab": Kind(_words, shared=True)}
