"""Snapshots of a whole nginx, read from outside while each process sleeps between events.

We never stop a process. We note its count of context switches (its rest mark) before and after reading it, and read it
again if that count has moved. If the mark is still that of an earlier snapshot, the earlier readings are used again.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from proberlib.probe import gauges, procfs
from proberlib.probe.allocators import still_windows
from proberlib.probe.gauges import Unavailable, Value
from proberlib.probe.generation import GenerationCounter
from proberlib.probe.memory import Memory
from proberlib.probe.sections import Process, Reading
from proberlib.probe.snapshot import Detail, NoSnapshot, ProcessSnapshot, Snapshot
from proberlib.waiting import wait_until

SETTLE_SECONDS = 3.0
_RETRY_SECONDS = 0.0002
_SERVER_SECTIONS = {gauge.section for gauge in gauges.ALL if gauge.scope == "server"}
# These may change while the process sleeps.
_RESTLESS_SECTIONS = {"identity", "smaps", "resident"}
_MAX_REMEMBERED = 256
_UNCOUNTED = "nginx keeps no count of its reloads; they are counted only for a server that proberlib started"


def is_nginx(pid: int) -> bool:
    """By its title or, for one with none (no master process, or under valgrind), by its binary."""
    if procfs.role_by_title(pid) or _name(pid).startswith((b"nginx", b"angie")):
        return True
    return not isinstance(Process(pid, "numbers").read({"flavor"}).get("flavor"), Unavailable)


def master_of(pid: int) -> int:
    """The master of a worker, or `pid` itself if that is a master or a lone process."""
    if Process(pid, "numbers").read(()).role == "master":
        return pid
    parent = procfs.status(pid).ppid
    if parent and _name(parent) == _name(pid):
        return parent
    return pid


def members_of(master: int) -> list[int]:
    """Piped loggers are a master's children too, but no part of the server."""
    members = []
    for child in procfs.children(master):
        with suppress(procfs.Gone):
            if _name(child) == _name(master):
                members.append(child)
    return members


def _name(pid: int) -> bytes:
    return procfs.read(pid, "comm")


def _fingerprint(process: ProcessSnapshot) -> dict[str, str]:
    """Its values in a form that can be compared. Pss is left out, since other programs move it."""
    return {path: repr(value) for path, value in process.values.items() if path != "smaps.pss"}


class _Kept(NamedTuple):
    """What was read of a process. It holds for as long as the rest mark stays the same."""

    mark: int | None = None
    readings: Mapping[str, Reading] = {}
    memory: Memory | None = None
    guesses: still_windows.StillWindows | None = None
    """What the readings took on trust. They then hold only within that series."""


class OutsideReader:
    def __init__(
        self,
        master: Callable[[], int],
        settle_seconds: float = SETTLE_SECONDS,
        generations: GenerationCounter | None = None,
        all_masters: Callable[[], Collection[int]] = tuple,
    ) -> None:
        """`all_masters` matters during a binary upgrade, when the workers of two masters serve."""
        self._all_masters = all_masters
        self._master = master
        self._settle_seconds = settle_seconds
        self._generations = generations
        self._kept: dict[tuple[int, Detail], _Kept] = {}

    def snapshot(
        self, names: Sequence[str] | None = None, detail: Detail = "numbers", worker: int | None = None
    ) -> Snapshot:
        sections = gauges.sections_of(names)

        def attempt() -> Snapshot | None:
            master = self._master()
            try:
                if worker is not None and worker not in procfs.children(master) and procfs.is_alive(worker):
                    master = master_of(worker)
                masters = dict.fromkeys([master, *self._all_masters()])
                families = [self._read_family(pid, sections, detail) for pid in masters]
                if all(families):
                    return Snapshot(process for family in families for process in family)
            except procfs.Gone:
                if not procfs.is_alive(master):
                    raise NoSnapshot(f"nginx (pid {master}) is not running") from None
            return None

        snapshot = wait_until(attempt, self._settle_seconds, _RETRY_SECONDS)
        if snapshot is None:
            raise NoSnapshot(f"nginx's workers kept exiting for {self._settle_seconds:g} s")
        return snapshot

    def _read_family(self, master: int, sections: set[str], detail: Detail) -> list[ProcessSnapshot]:
        """Empty if a worker came or went meanwhile."""
        deadline = time.monotonic() + self._settle_seconds
        own_sections = sections - _SERVER_SECTIONS
        # The master first: once it rests, it has replaced any worker whose death it was told of.
        processes = [self._read_settled(master, [master], own_sections, detail, deadline)]
        has_master = processes[0].role == "master"
        children = procfs.children(master)
        if has_master:
            for child in members_of(master):
                process = self._read_settled(child, [child], own_sections, detail, deadline)
                # A binary upgrade's new master is another server.
                if process.role != "master":
                    processes.append(process)

        workers = [process.pid for process in processes if process.role == "worker"]
        shared = ProcessSnapshot(master, "master", {})
        if workers and sections != own_sections:
            family = [process.pid for process in processes]
            # Any worker may write to a zone, so all of them must rest at once.
            shared = self._read_settled(workers[0], workers, sections - own_sections, detail, deadline, family)
        processes = [self._complete(process, master, sections, shared) for process in processes]
        if has_master and children != procfs.children(master):
            return []
        return processes

    def _complete(
        self, process: ProcessSnapshot, master: int, sections: set[str], shared: ProcessSnapshot
    ) -> ProcessSnapshot:
        values: dict[str, Value] = {**process.values, **shared.values}
        if gauges.COUNTED_BY_RUNNER in sections:
            values["config_generation"] = Unavailable(_UNCOUNTED)
            if self._generations:
                values["config_generation"] = self._generations.generation_of(process.pid, master)
        return process._replace(values=values, inventory={**process.inventory, **shared.inventory})

    def _read_settled(
        self,
        pid: int,
        at_rest: list[int],
        sections: Collection[str],
        detail: Detail,
        deadline: float,
        family: Sequence[int] = (),
    ) -> ProcessSnapshot:
        disturbed: dict[str, str] | None = None

        def attempt() -> ProcessSnapshot | None:
            nonlocal disturbed
            before = [procfs.rest_mark(other) for other in at_rest]
            if None in before:
                return None
            kept = self._kept.get((pid, detail), _Kept())
            if kept.mark != before[at_rest.index(pid)] or kept.guesses not in (None, still_windows.guesses_at(pid)):
                kept = _Kept()
            known = dict(kept.readings)
            look = Process(pid, detail, family=family, earlier=kept.memory)
            process = look.read(sections, known)
            after = [procfs.rest_mark(other) for other in at_rest]
            if before == after:
                if not family:
                    lasting = {section: known[section] for section in known.keys() - _RESTLESS_SECTIONS}
                    guesses = still_windows.guesses_at(pid)
                    self._remember(process, detail, _Kept(before[0], lasting, look.opened, guesses))
                return process
            if None in after:
                return None
            # Something ran meanwhile, so this reading may be torn. But `timer_resolution`, or a fast timer, wakes a
            # worker during every reading. Those wakings change nothing, which shows when two readings agree.
            earlier, disturbed = disturbed, _fingerprint(process)
            return process if earlier == disturbed else None

        busy = f"nginx (pid {pid}) never came to rest in {self._settle_seconds:g} s; it is stuck or under steady load"
        process = wait_until(attempt, deadline - time.monotonic(), _RETRY_SECONDS)
        return process or Process(pid, detail, busy, family).read(sections)

    def _remember(self, process: ProcessSnapshot, detail: Detail, kept: _Kept) -> None:
        """Keep the readings for as long as the process sleeps. A master sleeps nearly always."""
        if len(self._kept) >= _MAX_REMEMBERED:
            self._kept.clear()
        # The mark tells only of the main thread.
        if process.get("threads") == 1:
            self._kept[process.pid, detail] = kept
