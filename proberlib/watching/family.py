"""Follows a master's processes as they come and go: reloads, crashes, and old workers."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress

from proberlib.probe import activity, cycle, procfs
from proberlib.probe.evidence import counted
from proberlib.probe.memory import Memory, Unreadable
from proberlib.probe.outside import members_of
from proberlib.probe.sections import Process
from proberlib.probe.snapshot import Role
from proberlib.verdict.findings import Incident, Occurrence
from proberlib.watching.old_workers import OldWorkers


class Family:
    def __init__(self, master: int) -> None:
        self.master = master
        self.roles: dict[int, Role] = {}
        self.reloads = 0
        self.old_workers = OldWorkers()
        self._endings: Counter[str] = Counter()
        self._status_at: dict[int, int] = {}
        self._cycle: int | None = None

    @property
    def workers(self) -> list[int]:
        return [pid for pid, role in self.roles.items() if role == "worker"]

    def update(self, seconds: float) -> None:
        """Raises procfs.Gone once the master is."""
        has_master = (self.roles.get(self.master) or Process(self.master, "numbers").read(()).role) == "master"
        procfs.status(self.master)
        roles: dict[int, Role] = {self.master: "master" if has_master else "worker"}
        children = members_of(self.master) if has_master else []
        for pid in children:
            with suppress(procfs.Gone):
                # One that has just been forked still looks like a master.
                if (role := procfs.role_by_title(pid) or Process(pid, "numbers").read(()).role) != "master":
                    roles[pid] = role
        if has_master and (roles != self.roles or self._status_at.keys() - roles.keys()):
            with suppress(procfs.Gone, PermissionError, Unreadable), closing(Memory(self.master)) as memory:
                self._ask_master(memory, roles)
        self.roles = roles
        self.old_workers.update([pid for pid, role in roles.items() if role == "retiring"], seconds, self.reloads)

    def _ask_master(self, master: Memory, roles: dict[int, Role]) -> None:
        # Only a master at rest has noted the status of every child that it has reaped.
        is_noted = procfs.status(self.master).awaits_signals
        for pid in self._status_at.keys() - roles.keys():
            if is_noted and not os.path.exists(f"/proc/{pid}"):
                self._endings.update(filter(None, [activity.bad_ending(master, self._status_at.pop(pid))]))
        for pid in roles.keys() - self._status_at.keys() - {self.master}:
            with suppress(procfs.Gone):
                if address := activity.status_address(master, procfs.own_pid(pid)):
                    self._status_at[pid] = address
        now = cycle.pool_of(master)
        if self._cycle not in (None, now):
            self.reloads += 1
        self._cycle = now

    def incidents(self, seconds: float) -> Iterator[Occurrence]:
        if self._endings:
            lines = [f"at least {counted(count, 'worker')} {ending}" for ending, count in self._endings.items()]
            yield Occurrence(Incident.CRASH, self._endings.total(), lines)
        yield from self.old_workers.incidents(seconds)
