"""Reads a process that may never rest. A reading that fails its own checks was torn, and is retried or dropped."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import closing, suppress
from typing import NamedTuple

from proberlib.probe import activity, cycle, file_caches, gauges, procfs, tls_sessions
from proberlib.probe.allocators import luajit
from proberlib.probe.checkpoints import at_each_checkpoint
from proberlib.probe.file_caches import FileCache
from proberlib.probe.gauges import Unavailable, UnavailableKind, Value
from proberlib.probe.memory import Memory, Unreadable
from proberlib.probe.readers import connections, zones
from proberlib.probe.sections import Process, unavailable
from proberlib.probe.snapshot import Detail, Item, ProcessSnapshot
from proberlib.waiting import wait_until

RESIDENT = "anon_kb"
ZONE = "zones."
# In the order of a watch's table.
READ = {
    name: gauge for name, gauge in {**gauges.WATCHED, RESIDENT: gauges.find(RESIDENT)}.items() if gauge and gauge.margin
}
_TRIES, _TRIES_FOR_NAMES = 8, 100
# The walk of another allocator's heap fails at its start, well within so many reads.
_READS_OF_A_TRIAL_WALK = 200
_SECONDS_FOR_A_TRIAL_WALK = 1


class Look(NamedTuple):
    """One reading of some gauges of one process."""

    values: Mapping[str, Value]
    """By the names of READ, with each zone's bytes under ZONE and its name."""
    limits: Mapping[str, int] = {}
    load: int | None = None
    """It is read together with the connections."""
    process: ProcessSnapshot | None = None
    caches: Sequence[FileCache] = ()
    """What these hold has been taken off the values and the inventory."""
    set_aside: int = 0
    """How many descriptors have been taken off. They still count towards the limit."""
    tls_sessions: int = 0
    """Those in the heap. They are counted with the heap, and with resident memory."""

    @property
    def is_whole(self) -> bool:
        return not any(map(is_torn, self.values.values()))


def is_torn(value: Value) -> bool:
    return isinstance(value, Unavailable) and value.kind is UnavailableKind.UNKNOWN_LAYOUT


def gauge_of(name: str) -> str:
    return "shm_bytes" if name.startswith(ZONE) else name


def read_together(names: Sequence[str]) -> list[list[str]]:
    """The gauges in groups that one piece of work reads."""
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault("heap" if READ[name].in_heap else READ[name].section, []).append(name)
    return list(groups.values())


def _without_tunables(name: str) -> str:
    return READ[name].rough or name


def read(
    pid: int, names: Collection[str], detail: Detail, family: Sequence[int] = (), memory: Memory | None = None
) -> ProcessSnapshot:
    """Raises procfs.Gone."""
    values: dict[str, Value] = {}
    inventory: dict[Item, int] = {}
    pending = [_without_tunables(name) for name in names]
    tries = _TRIES if detail == "numbers" else _TRIES_FOR_NAMES
    for _ in range(tries):
        sections = {gauge.section for gauge in map(gauges.find, pending) if gauge}
        process = Process(pid, detail, family=family, memory=memory).read(sections)
        values |= process.values
        # A section that is read again lists its items again.
        inventory = {**inventory, **process.inventory}
        if not (pending := [name for name in pending if is_torn(process.get(name))]):
            break
        # Its list of mappings may be what has changed.
        memory = None
    return process._replace(values=values, inventory=inventory)


class ProcessReader:
    """Reads one process for a watch, without what is known to be no leak."""

    def __init__(self, pid: int, *, is_master: bool) -> None:
        self.pid = pid
        self.family: Sequence[int] = ()
        """The pids of the whole server, for the gauges that describe all of it."""
        self.memory: Memory | None = None
        """Set while the quick readings of one look share it."""
        self._is_master = is_master
        self._cache_addresses: list[int] | None = None
        self._session_counts: list[int] | None = None

    def look(self, names: Sequence[str], detail: Detail) -> Look:
        """`names` is one group of `read_together`. Raises procfs.Gone."""
        with procfs.noticing_exit(self.pid):
            if self.memory:
                return self._look(names, detail, self.memory)
            try:
                memory = Memory(self.pid)
            except PermissionError:
                return self._look(names, detail, None)
            with closing(memory):
                return self._look(names, detail, memory)

    def _look(self, names: Sequence[str], detail: Detail, memory: Memory | None) -> Look:
        try:
            if names == ["connections_used"] and memory:
                return self._connections(detail, memory)
            if names == ["fds"]:
                return self._descriptors(detail, memory)
            if names == ["shm_bytes"]:
                return self._zones(memory)
            if names == [RESIDENT]:
                return self._resident(memory)
            if READ[names[0]].in_heap:
                return self._heap(names, detail, memory)
        except (PermissionError, Unreadable) as error:
            return Look(dict.fromkeys(names, unavailable(error, self.pid)))
        process = read(self.pid, names, detail, self.family, memory)
        return Look({name: process.get(name) for name in names}, process=process)

    def _connections(self, detail: Detail, memory: Memory) -> Look:
        """The count of connections is one word, which cannot tear as the walk of their list does."""
        located = cycle.locate(memory)
        load = activity.connections_with_timers(memory, located, connections.event_size(memory, located))
        process = None if detail == "numbers" else read(self.pid, ["connections_used"], detail, memory=memory)
        used = located.connection_count - located.free_connection_count
        return Look({"connections_used": used}, {"connections_used": located.connection_count}, load, process)

    def _descriptors(self, detail: Detail, memory: Memory | None) -> Look:
        process = None if detail == "numbers" else read(self.pid, ["fds"], detail, memory=memory)
        caches = self._file_caches(memory)
        explained = sum(cache.descriptors for cache in caches)
        if self._is_master:
            # It has a pair of sockets for each child, old workers included. One may come or go while we count.
            children = len(procfs.children(self.pid))
            count = len(procfs.descriptors(self.pid))
            explained += 2 * min(children, len(procfs.children(self.pid)))
        else:
            count = len(procfs.descriptors(self.pid))
        if process:
            cached = [file.descriptor for cache in caches for file in cache.seen if file.descriptor is not None]
            process = _without(process, Counter(Item("fd", procfs.descriptor_target(self.pid, fd)) for fd in cached))
        limits = {}
        with suppress(PermissionError):
            limits["fds"] = procfs.descriptor_limit(self.pid)
        return Look({"fds": count - explained}, limits, process=process, caches=caches, set_aside=explained)

    def _heap(self, names: Sequence[str], detail: Detail, memory: Memory | None) -> Look:
        caches = self._file_caches(memory)
        explained = {
            "heap_chunks": sum(cache.heap_chunks for cache in caches),
            "heap_bytes": sum(cache.heap_bytes for cache in caches),
        }
        process = read(self.pid, names, detail, memory=memory)
        values: dict[str, Value] = {}
        for name in names:
            value = process.get(_without_tunables(name))
            values[name] = value - explained.get(name, 0) if isinstance(value, int) else value
        if detail != "numbers":
            sizes = (size for cache in caches for file in cache.seen for size in file.chunks)
            process = _without(process, Counter(Item("heap", str(size)) for size in sizes))
        return Look(values, process=process, caches=caches, tls_sessions=self._tls_sessions(memory))

    def _file_caches(self, memory: Memory | None) -> list[FileCache]:
        if self._is_master or not memory:
            return []
        if self._cache_addresses is None:
            try:
                self._cache_addresses = file_caches.find(memory)
            except Unreadable:
                # Descriptors can be counted in a build whose memory we do not understand.
                return []
        return [file_caches.read(memory, address) for address in self._cache_addresses]

    def _tls_sessions(self, memory: Memory | None) -> int:
        with suppress(Unreadable):
            if memory and not self._is_master:
                if self._session_counts is None:
                    self._session_counts = tls_sessions.find(memory)
                return sum(map(memory.word, self._session_counts))
        return 0

    def _resident(self, memory: Memory | None) -> Look:
        """Lua's heap has a gauge of its own. Here its garbage would look like a leak."""
        lua_size = 0
        if memory and luajit.is_loaded(memory):
            with suppress(luajit.UnknownLua):
                lua_size = sum(span.size for span in luajit.heap_spans(memory))
        return Look(
            {RESIDENT: procfs.anonymous_kb(self.pid) - (lua_size >> 10)}, tls_sessions=self._tls_sessions(memory)
        )

    def _zones(self, memory: Memory | None) -> Look:
        process = read(self.pid, ["shm_bytes"], "inventory", self.family, memory)
        if not isinstance(total := process.get("shm_bytes"), int):
            return Look({"shm_bytes": total}, process=process)
        values, limits = {}, {}
        for zone, used in zones.bytes_by_zone(process).items():
            values[ZONE + zone], limits[ZONE + zone] = used, process.number(f"zones.{zone}.size")
        return Look(values, limits, process=process)


def _without(process: ProcessSnapshot, items: Counter[Item]) -> ProcessSnapshot:
    return process._replace(inventory=Counter(process.inventory) - items)


class _WalkGoesOn(Exception):
    pass


def why_heap_cannot_be_walked(master: int) -> Unavailable | None:
    """The master has the workers' allocator, and mostly sleeps. None if it can, or if we may not read it at all."""
    outcome: Value = None

    def try_at_rest() -> bool:
        nonlocal outcome
        reads, mark = itertools.count(), procfs.rest_mark(master)

        def stop_early() -> None:
            if next(reads) > _READS_OF_A_TRIAL_WALK:
                raise _WalkGoesOn

        try:
            with at_each_checkpoint(stop_early):
                value = Process(master, "numbers").read({"heap"}).get("rough_heap_chunks")
        except _WalkGoesOn:
            return True
        if is_torn(value) and (mark is None or mark != procfs.rest_mark(master)):
            return False
        outcome = value
        return True

    wait_until(try_at_rest, _SECONDS_FOR_A_TRIAL_WALK, interval=0.02)
    if not isinstance(outcome, Unavailable) or outcome.kind in (UnavailableKind.DENIED, UnavailableKind.NO_SYMBOLS):
        return None
    if is_torn(outcome):
        return Unavailable("nginx's heap is not glibc's (tcmalloc brings its own)", UnavailableKind.FOREIGN_ALLOCATOR)
    return outcome
