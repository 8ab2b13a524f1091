"""Takes a hunt's samples, once the work in flight has had its time to finish."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from proberlib.errors import UsageError
from proberlib.oracles.growth import LEFT_TO_THE_ALLOCATOR, left_to_the_allocator
from proberlib.oracles.pending import have_no_work_ahead, time_to_last_timer
from proberlib.probe.evidence import Change
from proberlib.probe.gauges import WATCHED, Unavailable
from proberlib.probe.readers import heap, zones
from proberlib.probe.snapshot import Detail, ProcessSnapshot, Snapshot
from proberlib.server.target import Target
from proberlib.verdict.doubts import Doubt, DoubtKind
from proberlib.verdict.findings import Key
from proberlib.waiting import wait_until

GAUGES = tuple(WATCHED)
# What a timer due within this time will free is not a leak.
GRACE_SECONDS = 5.0
# Covers the lag between a timer's deadline and its handler, and nginx's work on connections just closed.
LAG_SECONDS = 0.03
# A gauge that has not come down after so many waits in a row is no longer waited for.
_WAITS_IN_VAIN = 2
_OWN_MEMORY = ("cycle_used", "cycle_large", "pool_bytes", "heap_chunks", "heap_bytes", "mapped_kb", "arena_kb")


class Sample(NamedTuple):
    ops: int
    snapshot: Snapshot
    values: dict[Key, tuple[int, ...]]

    def processes(self, key: Key) -> Sequence[ProcessSnapshot]:
        return self.snapshot.of_master().workers if key.process == "master" else self.snapshot.workers

    def above(self, earlier: Sample) -> set[Key]:
        return {key for key, now in self.values.items() if sum(now) > sum(earlier.values.get(key, now))}

    def padding_since(self, earlier: Sample, key: Key) -> int:
        return heap.padding(Change(earlier.processes(key), self.processes(key)))

    def bytes_of_padding_since(self, earlier: Sample, key: Key) -> int:
        return heap.bytes_of_padding(Change(earlier.processes(key), self.processes(key)))


def _ignored(names: Collection[str]) -> dict[str, str]:
    reasons = dict.fromkeys(names, "ignored on request")
    for name, gauge in WATCHED.items():
        if outer := [other for other in gauge.inside if other in names]:
            reasons.setdefault(name, f"ignored with {outer[0]}")
    return {name: reasons[name] for name in GAUGES if name in reasons}


def check_gauges(names: Collection[str]) -> None:
    if unknown := set(names).difference(GAUGES):
        raise UsageError(f"a hunt has no gauge {', '.join(sorted(unknown))}; it watches {', '.join(GAUGES)}")
    if len(_ignored(names)) == len(GAUGES):
        raise UsageError("with every gauge ignored, there is nothing to measure")


def _will_stay(grown: Collection[Key], snapshot: Snapshot) -> bool:
    """Whether only the workers' own memory is up, and they have neither a timer nor a thread that could free it.

    Work in flight would have a timer or a thread, or show as a connection or a descriptor.
    """
    if any(key.process != "worker" or key.gauge not in _OWN_MEMORY for key in grown):
        return False
    return have_no_work_ahead(snapshot.workers)


class Sampler:
    def __init__(
        self,
        target: Target,
        ignore: Collection[str],
        detail: Detail,
        watches: Callable[[Key], bool] = lambda _: True,
        *,
        only: Collection[str] = GAUGES,
    ) -> None:
        self._watches = watches
        self.target = target
        self._detail = detail
        self.not_measured = _ignored(ignore)
        self._names = [name for name in only if name not in self.not_measured]
        self._unread: dict[str, str] = {}
        """The gauges of `not_measured` that were not left out on purpose."""
        self._waited_in_vain: Counter[Key] = Counter()

    def doubts(self) -> list[Doubt]:
        """A leak could hide in a gauge that was never read."""
        if not self._unread:
            return []
        reason = next(iter(self._unread.values()))
        cure = f"to do without, --ignore {','.join(self._unread)}"
        return [Doubt(DoubtKind.UNREAD, f"{', '.join(self._unread)} could not be read: {reason}; {cure}")]

    def look(self, ops: int) -> Sample:
        # The timers and threads tell how long to wait, and the heap tells whose allocator this is.
        snapshot = self.target.snapshot([*self._names, "timers", "threads", "heap_chunks"], self._detail)
        for name in [name for name in left_to_the_allocator(snapshot) if name in self._names]:
            self._names.remove(name)
            self.not_measured[name] = LEFT_TO_THE_ALLOCATOR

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
            apart = zones.set_apart(snapshot.workers[0])
            values[Key("worker", "shm_bytes")] = (snapshot.number("shm_bytes") - sum(n for n, _ in apart.values()),)
            self.not_measured |= {f"zones.{zone}": reason for zone, (_, reason) in apart.items()}
        return Sample(ops, snapshot, {key: value for key, value in values.items() if self._watches(key)})

    def take(self, ops: int, previous: Sample, latency: float, *, patient: bool) -> Sample:
        """If anything is up since `previous`, wait for it to come down for as long as there is reason to hope.

        Timers that the operations added are always waited for. `patient` waits for all, as for a periodic sweeper.
        """
        sample = self.look(ops)
        grown = sample.above(previous)
        awaits_timers = patient or Key("worker", "timers") in grown
        # Before a conviction the judge asks once more, with patience.
        if not grown or (not awaits_timers and all(self._waited_in_vain[key] >= _WAITS_IN_VAIN for key in grown)):
            return sample
        if _will_stay(grown, sample.snapshot):
            return sample
        patience = 2 * latency + LAG_SECONDS * self.target.scale
        if awaits_timers:
            patience += time_to_last_timer(sample.snapshot.workers, GRACE_SECONDS * self.target.scale)

        def came_down() -> bool:
            nonlocal sample
            sample = self.look(ops)
            return not sample.above(previous)

        wait_until(came_down, patience, interval=min(patience, 0.05))
        self._waited_in_vain = Counter({key: self._waited_in_vain[key] + 1 for key in sample.above(previous)})
        return sample
