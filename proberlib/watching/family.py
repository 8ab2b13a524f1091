"""Follows a master's processes as they come and go: reloads, crashes, and old workers that stay."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import NamedTuple

from proberlib.hunting.measure import incidents
from proberlib.oracles.pending import LATE_TIMER_SECONDS, RETIRE_SECONDS, time_to_last_timer
from proberlib.probe import activity, cycle, procfs, sockets
from proberlib.probe.evidence import counted
from proberlib.probe.memory import Memory, Unreadable
from proberlib.probe.outside import members_of
from proberlib.probe.sections import Process
from proberlib.probe.snapshot import Role, Snapshot
from proberlib.verdict.findings import Incident, Occurrence
from proberlib.watching import readings

_UNREADABLE = (procfs.Gone, PermissionError, Unreadable)


class _Retiring(NamedTuple):
    since: float
    due: float
    """By when it should have left, if it has no client."""


class Family:
    def __init__(self, master: int) -> None:
        self.master = master
        self.roles: dict[int, Role] = {}
        self.reloads = 0
        self._endings: Counter[str] = Counter()
        self._status_at: dict[int, int] = {}
        self._retiring: dict[int, _Retiring] = {}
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
            with suppress(*_UNREADABLE), closing(Memory(self.master)) as memory:
                self._ask_master(memory, roles)
        self.roles = roles
        self._retiring = {
            pid: self._retiring.get(pid) or _began_to_retire(pid, seconds)
            for pid, role in roles.items()
            if role == "retiring"
        }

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
        stuck = [pid for pid, old in self._retiring.items() if seconds >= old.due and _clients(pid) == 0]
        with suppress(procfs.Gone):
            if held := [readings.read(pid, ["timers", "connections_used"], "inventory") for pid in stuck]:
                waited = seconds - self._retiring[stuck[0]].since
                said = f"worker {stuck[0]} has no client, but has been shutting down for at least {waited:.0f} s"
                yield incidents.retiring_workers(Snapshot(held), said)

    def notes(self) -> Iterator[str]:
        for pid in self._retiring:
            if clients := _clients(pid):
                yield (
                    f"Old worker {pid} still waits for {counted(clients, 'open connection')}; "
                    "worker_shutdown_timeout would bound that."
                )


def _began_to_retire(pid: int, seconds: float) -> _Retiring:
    with suppress(procfs.Gone):
        timers = time_to_last_timer([readings.read(pid, ["timers"], "inventory")], LATE_TIMER_SECONDS)
        return _Retiring(seconds, seconds + max(RETIRE_SECONDS, timers + 1))
    return _Retiring(seconds, seconds + RETIRE_SECONDS)


def _clients(pid: int) -> int | None:
    with suppress(*_UNREADABLE):
        return sum(held.state == "ESTABLISHED" for held in sockets.held_by(pid))
    return None
