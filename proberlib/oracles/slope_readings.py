"""The readings behind a slope: all workers at once from outside, or one at a time through a module's probe."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import suppress

from proberlib.errors import CheckFailed, GaugeUnavailable
from proberlib.oracles.growth import evidence, require_same_pids, require_same_workers
from proberlib.probe import gauges, procfs
from proberlib.probe.snapshot import NoSnapshot, Snapshot
from proberlib.server.target import Target

_CHECKPOINTS = 4
# nginx lets another worker take over the accepting every 16 connections.
_PROBES_PER_WORKER = 50


def readings_for(target: Target, name: str, ops: int) -> Readings:
    gauge = gauges.find(name)
    if target.outside and gauge:
        if not target.has_probe or gauges.is_outside_only(name):
            return _FromOutside(target, name, ops)
        # A probe shows one worker at a time and might never show the one that leaks.
        with suppress(NoSnapshot):
            if gauges.is_summed(name) and len(target.snapshot(["pid"]).workers) > 1:
                return _FromOutside(target, name, ops)
    return _ThroughProbe(target, name, ops)


class Readings(ABC):
    """Sample 0 is the baseline."""

    def __init__(self, target: Target, name: str, ops: int) -> None:
        self._target = target
        self._name = name
        self._ops = ops
        self._ends: list[Snapshot] = []

    def take(self, sample: int) -> None:
        where = f"at sample {sample}" if sample else "at baseline"
        try:
            self._take(sample)
        except NoSnapshot as error:
            raise CheckFailed(f"slope: probe unreadable {where}", [str(error)]) from None
        except GaugeUnavailable as error:
            line = f'slope: field "{self._name}" unavailable {where} (sentinel or absent)'
            if not sample:
                line += " -- cannot measure a slope over it"
            raise GaugeUnavailable(line, [str(error)]) from None
        except CheckFailed as error:
            raise CheckFailed(f"slope: {error.summary} {where}, so what it had leaked is lost") from None

    def _number(self, snapshot: Snapshot) -> int:
        value = snapshot.number(self._name)
        if value < 0:
            raise GaugeUnavailable(f'gauge "{self._name}" is {value}, which is no count of anything')
        return value

    @abstractmethod
    def _take(self, sample: int) -> None: ...

    @abstractmethod
    def is_due(self, sample: int) -> bool: ...

    @abstractmethod
    def totals(self) -> tuple[int, int]:
        """At the baseline and at the end."""

    def notes(self) -> list[str]:
        return []

    def evidence(self) -> list[str]:
        return evidence(self._ends[0], self._ends[-1], [self._name]) if self._ends else []


class _FromOutside(Readings):
    """Only the two ends decide. The few readings between them show whether growth was steady or a single step."""

    def __init__(self, target: Target, name: str, ops: int) -> None:
        super().__init__(target, name, ops)
        self._due = {ops * step // _CHECKPOINTS for step in range(1, _CHECKPOINTS + 1)}
        self._series: dict[int, int] = {}

    def is_due(self, sample: int) -> bool:
        return sample in self._due

    def _take(self, sample: int) -> None:
        is_end = sample in (0, self._ops)
        snapshot = self._target.snapshot([self._name], "inventory" if is_end else "numbers")
        if self._ends:
            require_same_workers(self._ends[0], snapshot)
        self._series[sample] = self._number(snapshot)
        if is_end:
            self._ends.append(snapshot)

    def totals(self) -> tuple[int, int]:
        return self._series[0], self._series[self._ops]

    def evidence(self) -> list[str]:
        samples, values = (", ".join(map(str, side)) for side in (self._series, self._series.values()))
        return [f"after {samples} ops: {values}", *super().evidence()]


class _ThroughProbe(Readings):
    """Each worker is compared only with itself."""

    def __init__(self, target: Target, name: str, ops: int) -> None:
        super().__init__(target, name, ops)
        self._first: dict[int, int] = {}
        self._last: dict[int, int] = {}
        self._latest = 0
        self._is_summed = True
        self._master: int | None = None
        self._workers: set[int] = set()
        self._unheard: set[int] = set()

    def is_due(self, sample: int) -> bool:
        return True

    def _read(self) -> int:
        snapshot = self._target.probe.snapshot([self._name])
        worker = snapshot.answering
        self._latest = self._last[worker.pid] = self._number(Snapshot([worker._replace(role="worker")]))
        self._first.setdefault(worker.pid, self._latest)
        self._is_summed = gauges.is_summed(worker.path_of(self._name))
        return worker.pid

    def _take(self, sample: int) -> None:
        pid = self._read()
        if sample == 0:
            self._master = _local_master(pid)
            self._workers = _local_workers(self._master) if self._master else {pid}
        elif self._master and (pid not in self._workers or sample == self._ops):
            require_same_pids(self._workers, _local_workers(self._master))
            # Another master's worker, during a binary upgrade.
            self._unheard |= {pid} - self._workers
        if sample in (0, self._ops):
            self._hear_from_all(self._workers | set(self._first), pid)
            if self._target.outside and gauges.find(self._name):
                self._ends.append(self._target.snapshot([self._name], "inventory"))

    def _hear_from_all(self, workers: set[int], heard: int) -> None:
        waiting = workers - {heard}
        for _ in range(_PROBES_PER_WORKER * len(workers)):
            if not waiting:
                return
            waiting.discard(self._read())
        # If /proc does not show the server, we can only tell that a worker died by its no longer answering.
        if not self._master:
            require_same_pids(waiting, workers - waiting)
        self._unheard |= waiting

    def totals(self) -> tuple[int, int]:
        if self._is_summed:
            return sum(self._first.values()), sum(self._last.values())
        return next(iter(self._first.values())), self._latest

    def notes(self) -> list[str]:
        if not self._unheard or not self._is_summed:
            return []
        unheard = ", ".join(map(str, sorted(self._unheard)))
        return [f"worker {unheard} did not answer the probe at both ends and is not fully counted"]


def _local_master(worker: int) -> int | None:
    """None if the pid is not a worker here, as when nginx runs in a container."""
    with suppress(procfs.Gone, PermissionError):
        if procfs.role_by_title(worker) == "worker":
            return procfs.status(worker).ppid
    return None


def _local_workers(master: int) -> set[int]:
    with suppress(procfs.Gone, PermissionError):
        return set(procfs.workers_of(master))
    return set()
