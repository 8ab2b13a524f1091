"""Reads a process that may never rest. A reading that fails its own checks was torn, and is retried or dropped."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextlib import closing, suppress
from typing import NamedTuple

from proberlib.probe import activity, cycle, gauges, procfs
from proberlib.probe.gauges import Unavailable, UnavailableKind, Value
from proberlib.probe.memory import Memory, Unreadable
from proberlib.probe.readers import connections, zones
from proberlib.probe.sections import Process, denial
from proberlib.probe.snapshot import Detail, Item, ProcessSnapshot

RESIDENT = "anon_kb"
ZONE = "zones."
# In the order of a watch's table.
READ = {
    name: gauge for name, gauge in {**gauges.WATCHED, RESIDENT: gauges.find(RESIDENT)}.items() if gauge and gauge.margin
}
_TRIES, _TRIES_FOR_NAMES = 8, 100


class Look(NamedTuple):
    values: Mapping[str, Value]
    """By the names of READ, with each zone's bytes under ZONE and its name."""
    limits: Mapping[str, int] = {}
    load: int = 0
    clock: int | None = None


def is_torn(value: Value) -> bool:
    return isinstance(value, Unavailable) and value.kind is UnavailableKind.UNKNOWN_LAYOUT


def _stand_in(name: str) -> str:
    return READ[name].rough or name


def read(pid: int, names: Collection[str], detail: Detail, family: Sequence[int] = ()) -> ProcessSnapshot:
    """Raises procfs.Gone."""
    values: dict[str, Value] = {}
    inventory: dict[Item, int] = {}
    pending = [_stand_in(name) for name in names]
    tries = _TRIES if detail == "numbers" else _TRIES_FOR_NAMES
    for _ in range(tries):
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
    values = {name: process.get(_stand_in(name)) for name in names}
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
        except PermissionError:
            used = Unavailable(denial(pid), UnavailableKind.DENIED)
        except Unreadable as error:
            used = Unavailable(str(error), error.kind)
        if "connections_used" in names:
            values["connections_used"] = used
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
