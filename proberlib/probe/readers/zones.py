"""Shared-memory zones and their slab accounting."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from proberlib.probe import gauges
from proberlib.probe.evidence import EvidenceKind, counted
from proberlib.probe.gauges import Unavailable, UnavailableKind, Value
from proberlib.probe.memory import PAGE_SIZE, Memory, Unreadable, require
from proberlib.probe.sections import Process, Reading
from proberlib.probe.snapshot import Item, ProcessSnapshot

_MIN_SHIFT = 3
_SLOT_SIZES = [1 << shift for shift in range(_MIN_SHIFT, PAGE_SIZE.bit_length() - 1)]
_PAGE_DESCRIPTOR = 24
_SLAB_KEYS = ("slab_pages_free", "slab_reqs", "slab_fails", "slab_used")
_SESSION_CACHE_INIT = "ngx_ssl_session_cache_init"
_SESSION_CACHE = "nginx's own TLS session cache is meant to grow with every handshake"
_EVICTING_MODULES = [f"ngx_http_{name}_module" for name in ("proxy", "fastcgi", "uwsgi", "scgi", "limit_req")]
_EVICTING = "nginx fills such a zone on purpose, and then drops its oldest entries"
_NO_SLAB = "its module lays it out by itself, with no slab allocator"


class Slab(NamedTuple):
    pages_free: int
    requests: int
    failures: int
    slots_used: dict[int, int]
    whole_pages: int
    """Pages taken by allocations too large for a slot."""

    @property
    def accounting(self) -> tuple[int, ...]:
        """In the order of _SLAB_KEYS."""
        return self.pages_free, self.requests, self.failures, sum(self.slots_used.values())

    @property
    def bytes_used(self) -> int:
        return sum(size * used for size, used in self.slots_used.items()) + self.whole_pages * PAGE_SIZE


def read(process: Process) -> Reading:
    memory = process.memory
    values: dict[str, Value] = {}
    items: dict[Item, int] = {}
    in_use: int | Unavailable = 0
    for name, address, size, initializer, tag in all_zones(memory, process.cycle.zone_list):
        accounting: tuple[Value, ...]
        try:
            slab = read_slab(memory, address, size)
        except Unreadable as error:
            in_use = Unavailable(f'zone "{name}": {error}', error.kind)
            accounting = (in_use,) * len(_SLAB_KEYS)
        else:
            accounting = slab.accounting if slab else (Unavailable(_NO_SLAB),) * len(_SLAB_KEYS)
            if slab and not isinstance(in_use, Unavailable):
                in_use += slab.bytes_used
            items |= _inventory(name, slab, holds_sessions=initializer == memory.nginx.get(_SESSION_CACHE_INIT))
            if tag in map(memory.nginx.get, _EVICTING_MODULES):
                items[Item("evicting zone", name)] = 1
        zone: dict[str, Value] = {"size": size, **dict(zip(_SLAB_KEYS, accounting, strict=True))}
        if not values:
            values = {f"zone.{key}": value for key, value in {"present": True, "name": name, **zone}.items()}
        values |= {f"zones.{name}.{key}": value for key, value in zone.items()}

    if not values:
        absent = Unavailable("this configuration has no shared-memory zone", UnavailableKind.NO_ZONE)
        values = {gauge.path: absent for gauge in gauges.CLASSIC if gauge.section == "zones"}
        values["zone.present"] = False
    return Reading({**values, "shm_bytes": in_use}, items)


def _inventory(name: str, slab: Slab | None, *, holds_sessions: bool) -> dict[Item, int]:
    if slab is None:
        return {Item("slab", name, "no slab"): 1}
    if holds_sessions:
        return {Item("slab", name, "sessions"): slab.bytes_used}
    slots = {Item("slab", name, str(slot)): used for slot, used in slab.slots_used.items()}
    return {**slots, Item("slab", name, "page"): slab.whole_pages}


def set_apart(process: ProcessSnapshot) -> dict[str, tuple[int, str]]:
    """From an inventory: each zone that says nothing of leaks, with its part of `shm_bytes` and the reason."""
    zones = {}
    for item, count in process.inventory.items():
        if item.kind == "slab" and item.note == "sessions":
            zones[item.label] = (count, _SESSION_CACHE)
        elif item.kind == "slab" and item.note == "no slab":
            zones[item.label] = (0, _NO_SLAB)
    return zones


def meant_to_fill(process: ProcessSnapshot) -> dict[str, str]:
    """From an inventory: the zones that real traffic fills in a healthy server, each with the reason."""
    evicting = {item.label: _EVICTING for item in process.inventory if item.kind == "evicting zone"}
    return evicting | {zone: reason for zone, (_, reason) in set_apart(process).items()}


def bytes_by_zone(process: ProcessSnapshot) -> Counter[str]:
    """From an inventory."""
    sizes = {"page": PAGE_SIZE, "sessions": 1, "no slab": 0}
    used: Counter[str] = Counter()
    for item, count in process.inventory.items():
        if item.kind == "slab":
            used[item.label] += count * (sizes[item.note] if item.note in sizes else int(item.note))
    return used


def all_zones(memory: Memory, zone_list: int) -> Iterator[tuple[str, int, int, int, int]]:
    """The name, address, size, initializer and tag of each. The tag is its module's address."""
    for zone in memory.elements(zone_list):
        _, address, size, name_length, name, _, _, initializer, tag = memory.words(zone, 9)
        require(name_length <= 4096, "a plausible zone name")
        yield memory.read(name, name_length).decode(errors="replace"), address, size, initializer, tag


def read_slab(memory: Memory, address: int, size: int) -> Slab | None:
    """None for a zone that shows no sign of a slab pool, such as one of Angie's `status_zone`."""
    words = memory.words(address, 16)
    # What comes before min_size and min_shift depends on the kind of lock that nginx was built with.
    pairs = list(pairwise(words[:5]))
    if (1 << _MIN_SHIFT, _MIN_SHIFT) not in pairs and address + size not in words[10:13]:
        return None
    require((1 << _MIN_SHIFT, _MIN_SHIFT) in pairs, "a slab pool at the start of the zone")
    at = pairs.index((1 << _MIN_SHIFT, _MIN_SHIFT))
    pages, last, _, free_run, _, stats, pages_free, _, end = words[at + 2 : at + 11]
    require(end == address + size, "the slab pool to end with its zone")
    require(stats + 32 * len(_SLOT_SIZES) == pages, "one slab statistic for each slot size")

    page_count = (last - pages) // _PAGE_DESCRIPTOR
    free_list, in_runs = address + 8 * (at + 4), 0
    while free_run != free_list:
        run_length, free_run = memory.words(free_run, 2)
        in_runs += run_length
        require(run_length > 0 and in_runs <= page_count <= size // PAGE_SIZE, "free runs within the zone")
    require(in_runs == pages_free, "the free runs to add up to the free page count")

    table = memory.words(stats, 4 * len(_SLOT_SIZES))
    slot_pages = sum(total // _slots_per_page(slot) for slot, total in zip(_SLOT_SIZES, table[::4], strict=True))
    slots_used = dict(zip(_SLOT_SIZES, table[1::4], strict=True))
    whole_pages = page_count - pages_free - slot_pages
    # nginx counts no request for whole pages, but those that are held can be seen.
    requests = sum(table[2::4])
    if whole_pages:
        requests += _large_allocations(memory, pages, page_count)
    return Slab(pages_free, requests, sum(table[3::4]), slots_used, whole_pages)


def _large_allocations(memory: Memory, pages: int, page_count: int) -> int:
    """The first page of each has the top bit and a length in its first word, and nothing in its third."""
    words = memoryview(memory.read(pages, page_count * _PAGE_DESCRIPTOR)).cast("Q")
    return sum(slab >> 32 == 1 << 31 and not link for slab, link in zip(words[::3], words[2::3], strict=True))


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


KINDS = {"slab": EvidenceKind(_words, shared=True)}
