"""Reads a process that may never rest. A reading that fails its own checks was torn, and is retried or dropped."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextlib import closing, suppress
from typing import NamedTuple

from proberlib.probe import activity, cycle, gauges, procfs
from proberlib.probe.allocators import glibc
from proberlib.probe.gauges import Unavailable, Value
from proberlib.probe.memory import UNKNOWN_LAYOUT, Memory, Unreadable
from proberlib.probe.readers import connections, zones
from proberlib.probe.sections import Process, denial
from proberlib.probe.snapshot import Detail, Item, ProcessSnapshot
from proberlib.watching.floors import Margin

RESIDENT = "anon_kb"
ZONE = "zones."
# By how much each may rise in a healthy process: once, and for each further connection that it serves.
MARGINS = {
    "connections_used": Margin(2, 2),
    "fds": Margin(4, 3),
    "timers": Margin(2, 2),
    "cycle_used": Margin(),
    "cycle_large": Margin(),
    "cycle_cleanup": Margin(),
    "threads": Margin(),
    "child_processes": Margin(2, 1),
    "shm_bytes": Margin(4096, 256),
    "lua_bytes": Margin(256 << 10, 16 << 10),
    "pool_bytes": Margin(16 << 10, 32 << 10),
    "heap_chunks": Margin(glibc.CACHED_BLOCKS, 100),
    "heap_bytes": Margin(glibc.CACHED_BYTES, 512 << 10),
    "mapped_kb": Margin(1024, 512),
    "mapped_other_kb": Margin(64),
    RESIDENT: Margin(1024, 512),
}
IN_HEAP = ("pool_bytes", "heap_chunks", "heap_bytes")
_ROUGH = {"heap_chunks": "rough_heap_chunks", "heap_bytes": "rough_heap_bytes"}
_TRIES, _TRIES_FOR_NAMES = 8, 100


class Look(NamedTuple):
    values: Mapping[str, Value]
    """By the names of MARGINS, with each zone's bytes under ZONE and its name."""
    limits: Mapping[str, int] = {}
    load: int = 0
    clock: int | None = None


def is_torn(value: Value) -> bool:
    return isinstance(value, Unavailable) and UNKNOWN_LAYOUT in value.reason


def read(pid: int, names: Collection[str], detail: Detail, family: Sequence[int] = ()) -> ProcessSnapshot:
    """Raises procfs.Gone."""
    values: dict[str, Value] = {}
    inventory: dict[Item, int] = {}
    pending = [_ROUGH.get(name, name) for name in names]
    for _ in range(_TRIES if detail == "numbers" else _TRIES_FOR_NAMES):
        process = Process(pid, detail, family=family).read(gauges.sections_of(pending))
        values |= process.values
        # A section that is read again lists its items again.
        inventory = {**inventory, **process.inventory}
        if not (pending := [name for name in pending if is_torn(process.get(name))]):
            break
    return process._replace(values=values, inventory=inventory)


def look_at_process(pid: int, names: Collection[str], *, is_master: bool) -> Look:
    """The count of connections is one word, which cannot tear as the walk of their list does."""
    process = read(pid, [name for name in names if name != "connections_used"], "numbers")
    values = {name: process.get(_ROUGH.get(name, name)) for name in names}
    limits, load, clock = {}, 0, None
    with suppress(PermissionError):
        limits["fds"] = procfs.descriptor_limit(pid)
    if not is_master:
        used: Value
        try:
            with closing(Memory(pid)) as memory:
                located, clock = cycle.locate(memory), activity.clock(memory)
                load = activity.connections_with_timers(memory, located, connections.event_size(memory, located))
            limits["connections_used"] = located.connection_count
            used = located.connection_count - located.free_connection_count
        except (PermissionError, Unreadable) as error:
            used = Unavailable(denial(pid) if isinstance(error, PermissionError) else str(error))
        values |= {"connections_used": used} if "connections_used" in names else {}
    return Look(values, limits, load, clock)


def look_at_server(family: Sequence[int], worker: int, names: Collection[str]) -> tuple[Look, ProcessSnapshot]:
    process = read(worker, names, "inventory", family)
    values = {name: process.get(name) for name in names}
    limits = {}
    if isinstance(values.get("shm_bytes"), int):
        del values["shm_bytes"]
        for zone, used in zones.bytes_by_zone(process).items():
            values[ZONE + zone], limits[ZONE + zone] = used, process.number(f"zones.{zone}.size")
    return Look(values, limits), process


def gauge_of(name: str) -> str:
    return "shm_bytes" if name.startswith(ZONE) else name
