"""Takes a hunt's samples, once the work in flight has had its time to finish."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from proberlib.errors import UsageError
from proberlib.hunting.findings import Key
from proberlib.oracles.pending import time_to_last_timer
from proberlib.probe.gauges import WATCHED, Unavailable
from proberlib.probe.readers.heap import FOREIGN_ALLOCATOR
from proberlib.probe.readers.zones import tls_session_bytes
from proberlib.probe.snapshot import Detail, ProcessSnapshot, Snapshot
from proberlib.server.target import Target
from proberlib.waiting import wait_until

GAUGES = tuple(WATCHED)
_SESSION_CACHE = "nginx's own TLS session cache is meant to grow with every handshake"
# What a timer due within this time will free is not a leak.
GRACE_SECONDS = 5.0
# Covers the lag between a timer's deadline and its handler, and nginx's work on connections just closed.
_LAG_SECONDS = 0.03


class Sample(NamedTuple):
    ops: int
    snapshot: Snapshot
    values: dict[Key, tuple[int, ...]]

    def processes(self, key: Key) -> Sequence[ProcessSnapshot]:
        return self.snapshot.of_master().workers if key.process == "master" else self.snapshot.workers

    def above(self, earlier: Sample) -> set[Key]:
        return {key for key, now in self.values.items() if sum(now) > sum(earlier.values.get(key, now))}


def check_gauges(names: Collection[str]) -> None:
    if unknown := set(names).difference(GAUGES):
        raise UsageError(f"a hunt has no gauge {', '.join(sorted(unknown))}; it watches {', '.join(GAUGES)}")
    if set(names) == set(GAUGES):
        raise UsageError("with every gauge ignored, there is nothing to measure")


class Sampler:
    def __init__(
        self, target: Target, ignore: Collection[str], detail: Detail, watches: Callable[[Key], bool] = lambda _: True
    ) -> None:
        self._watches = watches
        self._target = target
        self._names = [name for name in GAUGES if name not in ignore]
        self._detail = detail
        self.not_measured = {name: "ignored on request" for name in GAUGES if name in ignore}
        self._unread: dict[str, str] = {}
        """The gauges of `not_measured` that were not left out on purpose."""

    def doubt(self) -> str | None:
        """A leak could hide in a gauge that was never read."""
        if not self._unread:
            return None
        reason = next(iter(self._unread.values()))
        return (
            f"{', '.join(self._unread)} could not be read: {reason}; to do without, --ignore {','.join(self._unread)}"
        )

    def look(self, ops: int) -> Sample:
        snapshot = self._target.snapshot(GAUGES, self._detail)
        heap = snapshot["heap_chunks"]
        if isinstance(heap, Unavailable) and heap.reason == FOREIGN_ALLOCATOR and "mapped_kb" in self._names:
            self._names.remove("mapped_kb")
            self.not_measured["mapped_kb"] = "that allocator maps and keeps memory as it sees fit"

        values = {}
        for name in self._names:
            groups = {"worker": snapshot.workers[:1] if WATCHED[name].scope == "server" else snapshot.workers}
            if snapshot.master and WATCHED[name].scope == "process":
                groups["master"] = (snapshot.master,)
            for group, processes in groups.items():
                reasons = [value.reason for p in processes if isinstance(value := p.get(name), Unavailable)]
                if reasons:
                    self.not_measured[name] = self._unread[name] = reasons[0]
                elif processes:
                    values[Key(group, name)] = tuple(process.number(name) for process in processes)
        if Key("worker", "shm_bytes") in values:
            sessions = tls_session_bytes(snapshot.workers[0])
            values[Key("worker", "shm_bytes")] = (snapshot.workers[0].number("shm_bytes") - sum(sessions.values()),)
            self.not_measured |= {f"zones.{zone}": _SESSION_CACHE for zone in sessions}
        return Sample(ops, snapshot, {key: value for key, value in values.items() if self._watches(key)})

    def take(self, ops: int, previous: Sample, latency: float, *, patient: bool) -> Sample:
        """If anything is up since `previous`, wait for it to come down for as long as there is reason to hope.

        Timers that the operations added are always waited for. `patient` waits for all, as for a periodic sweeper.
        """
        sample = self.look(ops)
        grown = sample.above(previous)
        if not grown:
            return sample
        patience = 2 * latency + _LAG_SECONDS * self._target.scale
        if patient or Key("worker", "timers") in grown:
            patience += time_to_last_timer(sample.snapshot.workers, GRACE_SECONDS * self._target.scale)

        def came_down() -> bool:
            nonlocal sample
            sample = self.look(ops)
            return not sample.above(previous)

        wait_until(came_down, patience, interval=min(patience, 0.05))
        return sample
