"""Sees what a failed call did other than make a gauge grow: a crash, a hang, silence, or a lock left held."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import suppress

from proberlib.errors import ProberError
from proberlib.hunting.measure import progress
from proberlib.hunting.memcheck import asan_finds
from proberlib.probe import procfs
from proberlib.server.target import Target
from proberlib.trace.faults import Locks
from proberlib.trace.frames import describe
from proberlib.trace.halts import Halts
from proberlib.trace.stack import Halt, Leak
from proberlib.verdict.findings import Incident, Occurrence


class Damaged(ProberError):
    def __init__(self, incident: Incident, evidence: str, what: Halt | Leak, process: str = "worker") -> None:
        super().__init__(evidence)
        self.occurrence = Occurrence(incident, 1, [evidence], process)
        self.incident = incident
        self.what = what

    @classmethod
    def by_silence(cls, evidence: str) -> Damaged:
        return cls(Incident.UNANSWERED, evidence, Halt("hang", (), detail=evidence))

    @classmethod
    def by_unseen_exit(cls) -> Damaged:
        return cls(Incident.CRASH, "the worker exited", Halt("crash", ()))


class Inspector:
    """It serves for one stretch of tracing, in which its `watchers` must be under the tracer."""

    def __init__(self, server: Target) -> None:
        self._server = server
        self._halts, self._locks = Halts(), Locks()
        self.watchers = (self._locks, self._halts)

    def is_calm(self, workers: Collection[int]) -> bool:
        return not (self._halts.deaths or self._busy(workers))

    def check(self, workers: Collection[int], patience: float) -> None:
        """Raises Damaged unless every process comes to rest, alive and with no lock."""
        stuck = progress.hung(lambda: [] if self._halts.deaths else self._busy(workers), patience)
        for death in self._halts.deaths:
            process = "master" if death.in_master else "worker"
            ending = f"died of {death.signal}" if death.signal else "exited"
            raise Damaged(Incident.CRASH, f"the {process} {ending}", asan_finds.of_death(self._server, death), process)
        if stuck:
            raise self.hang(stuck, workers)
        for taking in self._locks.left_held():
            leak = Leak("lock", describe(taking.trail.places[1:]), 1, detail="in shared memory")
            process = "master" if taking.process.is_master else "worker"
            raise Damaged(Incident.LOCK_HELD, "whoever wants it next waits for ever", leak, process)

    def hang(self, stuck: Sequence[int], workers: Collection[int]) -> Damaged:
        pid = stuck[-1]
        process = "master" if pid == self._server.master() and pid not in workers else "worker"
        stack = describe(self._halts.where_stuck(pid, self._server.timeout))
        return Damaged(Incident.HANG, f"the {process} does not come to rest", Halt("hang", stack), process)

    def _busy(self, workers: Collection[int]) -> list[int]:
        master, busy = self._server.master(), []
        with suppress(procfs.Gone):
            if master in workers:
                return progress.at_work([master])
            if not procfs.status(master).awaits_signals:
                busy.append(master)
            busy += [child for child in procfs.children(master) if _is_busy_child(child, master)]
        return busy


def _is_busy_child(child: int, master: int) -> bool:
    """A child that is just ending counts too, so that its death is known before anything else is asked."""
    try:
        # A piped logger is the master's child too.
        if procfs.read(child, "comm") != procfs.read(master, "comm"):
            return False
    except procfs.Gone:
        return False
    return not procfs.is_alive(child) or bool(progress.at_work([child]))
