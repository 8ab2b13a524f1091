"""Follows the workers that a reload has told to leave: those that are stuck, and those that pile up."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import closing, suppress
from typing import NamedTuple

from proberlib.hunting.measure import incidents
from proberlib.oracles.pending import LATE_TIMER_SECONDS, RETIRE_SECONDS, time_to_last_timer
from proberlib.probe import activity, cycle, procfs, sockets
from proberlib.probe.evidence import counted
from proberlib.probe.memory import Memory, Unreadable
from proberlib.probe.readers import connections
from proberlib.probe.snapshot import ProcessSnapshot, Snapshot
from proberlib.text import format_duration, format_size
from proberlib.verdict.findings import Incident, Occurrence
from proberlib.watching import budget, floors, readings
from proberlib.watching.floors import History, Moment

_UNREADABLE = (procfs.Gone, PermissionError, Unreadable)
# In seconds of CPU, for a list of an old worker's timers.
_ALLOWANCE = 0.2


class _Retiring(NamedTuple):
    since: float
    due: float
    """By when it should have left, if it has no client."""
    timeout: float
    """Its `worker_shutdown_timeout`, or 0."""


class OldWorkers:
    def __init__(self) -> None:
        self._retiring: dict[int, _Retiring] = {}
        self._left_at_each_reload = History()
        self._left_at_each_reload.add(Moment(0, 0, 0, 0))

    def update(self, pids: Collection[int], seconds: float, reloads: int) -> None:
        if reloads > self._left_at_each_reload.latest.ops:
            self._left_at_each_reload.add(Moment(seconds, reloads, 0, len(self._unbounded())))
        self._retiring = {pid: self._retiring.get(pid) or _began_to_retire(pid, seconds) for pid in pids}

    def _unbounded(self) -> list[int]:
        """Those that nothing will end as long as they have a client."""
        return [pid for pid, old in self._retiring.items() if not old.timeout]

    def pile_up(self, seconds: float) -> bool:
        """Whether each reload has left more of them behind than the one before."""
        points, staying = list(self._left_at_each_reload.points), self._unbounded()
        if staying and all(seconds - self._retiring[pid].since >= RETIRE_SECONDS for pid in staying):
            points.append(Moment(seconds, points[-1].ops + 1, 0, len(staying)))
        has_stayed = any(seconds - self._retiring[pid].since >= RETIRE_SECONDS for pid in staying)
        return has_stayed and len(staying) >= points[-1].value and floors.judge_master(points, 0).state == "growing"

    def incidents(self, seconds: float) -> Iterator[Occurrence]:
        if stuck := [pid for pid, old in self._retiring.items() if seconds >= old.due and _clients(pid) == 0]:
            waited = seconds - self._retiring[stuck[0]].since
            said = f"worker {stuck[0]} has no client, but has been shutting down for at least {waited:.0f} s"
            held = _inventory(stuck[0], ["timers", "connections_used"])
            found = incidents.retiring_workers(Snapshot([held] if held else []), said)
            yield found._replace(times=len(stuck))
        elif self.pile_up(seconds):
            staying = self._unbounded()
            waited = seconds - min(self._retiring[pid].since for pid in staying)
            evidence = [
                f"old workers pile up, more with each reload: {_summary(staying)}",
                f"the oldest has been shutting down for at least {format_duration(waited)}",
                "long connections such as WebSockets keep them; set worker_shutdown_timeout, or reload less often",
            ]
            yield Occurrence(Incident.RETIRING_WORKER, len(staying), evidence)

    def have_one_stuck(self, seconds: float) -> bool:
        return any(seconds >= old.due and _clients(pid) == 0 for pid, old in self._retiring.items())

    def notes(self, seconds: float) -> Iterator[str]:
        waiting = [pid for pid in self._unbounded() if _clients(pid)]
        if waiting and not self.pile_up(seconds):
            yield f"Still shutting down: {_summary(waiting)}; worker_shutdown_timeout would bound that."

    def load(self) -> int:
        """Their clients still hold what the workers share, such as slots of `limit_conn`."""
        return sum(map(_open_connections, self._retiring))


def _summary(pids: Collection[int]) -> str:
    size = 0
    for pid in pids:
        with suppress(*_UNREADABLE):
            size += procfs.anonymous_kb(pid) << 10
    held = counted(sum(map(_open_connections, pids)), "open connection")
    return f"{counted(len(pids), 'old worker')} with {held} and {format_size(size)} of memory"


def _inventory(pid: int, names: Collection[str]) -> ProcessSnapshot | None:
    found = []
    with suppress(procfs.Gone):
        budget.attempt(lambda: found.append(readings.read(pid, names, "inventory")), _ALLOWANCE)
    return found[0] if found else None


def _began_to_retire(pid: int, seconds: float) -> _Retiring:
    last_timer: float = LATE_TIMER_SECONDS
    if timers := _inventory(pid, ["timers"]):
        last_timer = time_to_last_timer([timers], LATE_TIMER_SECONDS)
    timeout = 0.0
    with suppress(*_UNREADABLE), closing(Memory(pid)) as memory:
        timeout = activity.core_conf(memory).worker_shutdown_timeout
    return _Retiring(seconds, seconds + max(RETIRE_SECONDS, last_timer + 1), timeout)


def _open_connections(pid: int) -> int:
    """It has closed its listeners, so all but its channel to the master are clients' and upstreams'."""
    with suppress(*_UNREADABLE), closing(Memory(pid)) as memory:
        located = cycle.locate(memory)
        return max(0, located.connection_count - located.free_connection_count - 1)
    return 0


def _clients(pid: int) -> int | None:
    """The connections that it is serving or, if it has a timeout on none, those that the kernel knows a peer of."""
    with suppress(*_UNREADABLE):
        with suppress(PermissionError, Unreadable), closing(Memory(pid)) as memory:
            located = cycle.locate(memory)
            if located.connection_count - located.free_connection_count <= 1:
                return 0
            if served := activity.connections_with_timers(memory, located, connections.event_size(memory, located)):
                return served
        return sum(held.state == "ESTABLISHED" for held in sockets.held_by(pid))
    return None
