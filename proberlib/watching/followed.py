"""One process over a watch, or what all of them share: its readings, their trends, and what grew in it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from typing import NamedTuple

from proberlib.hunting.measure import suspects
from proberlib.hunting.measure.incidents import LAST_DESCRIPTORS
from proberlib.hunting.measure.sampler import Sample
from proberlib.probe import gauges, procfs
from proberlib.probe.evidence import Leftover, in_words, left_behind
from proberlib.probe.gauges import WATCHED, Unavailable
from proberlib.probe.snapshot import Detail, ProcessSnapshot, Snapshot
from proberlib.verdict.findings import Incident, Key, Occurrence
from proberlib.watching import floors, readings
from proberlib.watching.floors import History, Moment, Trend
from proberlib.watching.readings import ZONE, Look, gauge_of

# A group of leftovers that is this many times smaller than the largest is put down to requests in flight.
_IN_FLIGHT = 20
_HANG_SECONDS = 5
_LOOKS_AT_LIMIT = 4


class Course(NamedTuple):
    """How one gauge went in one process."""

    key: Key
    pid: int
    trend: Trend
    points: Sequence[Moment]
    limit: int | None
    facts: Sequence[Leftover] | None
    """What grew. None if it did not, or only as the effect of another gauge."""

    @property
    def is_of_one_process(self) -> bool:
        gauge = gauges.find(self.key.gauge)
        return gauge is None or gauge.scope != "server"

    @property
    def seconds_to_limit(self) -> float | None:
        if self.limit is None or self.trend.growth <= 0:
            return None
        return max(0, self.limit - self.trend.last.value) / self.trend.per_second


class Followed:
    """`role` is "worker" also for what the workers share."""

    def __init__(self, pid: int, role: str, detail: Detail) -> None:
        self.pid, self.role = pid, role
        self.family: Sequence[int] = ()
        self.unread: dict[str, Unavailable] = {}
        """The gauges that have never been read."""
        self.looks = 0
        self.latest = Look({})
        self._detail = detail
        self._histories: dict[str, History] = defaultdict(History)
        self._early: ProcessSnapshot | None = None
        self._facts: dict[str, Sequence[Leftover] | None] = {}
        self._named_after = 0
        self._turned_at = 0.0
        """When it was last seen to come round its event loop."""
        self._looked_at = 0.0

    def add(self, look: Look, seconds: float, ops: int) -> None:
        with suppress(procfs.Gone):
            if not self.looks or look.clock != self.latest.clock or procfs.rest_mark(self.pid) is not None:
                self._turned_at = seconds
        self.looks += 1
        self._looked_at = seconds
        self.latest = look
        for name, value in look.values.items():
            if isinstance(value, int):
                self._histories[name].add(Moment(seconds, ops, look.load, value))
                self.unread.pop(gauge_of(name), None)
            elif isinstance(value, Unavailable) and name not in map(gauge_of, self._histories):
                self.unread[name] = value
        # After the first requests, which set things up.
        if self.looks == floors.MIN_POINTS // floors.WINDOWS:
            self._early = self._inventory(set(map(gauge_of, self._histories)))

    def _inventory(self, names: Collection[str]) -> ProcessSnapshot | None:
        with suppress(procfs.Gone):
            return readings.read(self.pid, names, self._detail, self.family)
        return None

    def courses(self, *, is_final: bool) -> list[Course]:
        trends = {name: self._trend(name) for name in self._histories}
        growing = {name: trend for name, trend in trends.items() if trend.state == "growing"}
        # A worker may be gone at any time, so what grows is named early, and again as the watch gets longer.
        if growing and (is_final or self.looks >= 2 * self._named_after or growing.keys() - self._facts.keys()):
            self._name(growing)
        return [
            Course(
                Key(self.role, name),
                self.pid,
                trend,
                list(self._histories[name].points),
                self.latest.limits.get(name),
                self._facts.get(name, ()) if name in growing else None,
            )
            for name, trend in trends.items()
        ]

    def _trend(self, name: str) -> Trend:
        points, margin = self._histories[name].points, readings.READ[gauge_of(name)].margin
        assert margin is not None
        if self.role == "master":
            # A master has no requests in flight, which are what the slack in descriptors is for.
            return floors.judge_master(points, 0 if name == "fds" else margin.slack)
        return floors.judge(points, margin)

    def incidents(self) -> Iterator[Occurrence]:
        """What has run out grows no further, and a worker that hangs grows not at all."""
        # Our own reading can take seconds, and nothing is known of the worker since the last look.
        stuck_for = self._looked_at - self._turned_at
        if stuck_for >= _HANG_SECONDS and self.latest.clock is not None:
            said = f"worker {self.pid} has not returned to its event loop for {stuck_for:.0f} s"
            yield Occurrence(Incident.HANG, 1, [said])
        for name in self.latest.limits.keys() & self._histories.keys() & {"connections_used", "fds"}:
            lowest = min(point.value for point in self._histories[name].points[-_LOOKS_AT_LIMIT:])
            if lowest >= self.latest.limits[name] - LAST_DESCRIPTORS and (now := self._inventory([name])):
                said = f"{name} of process {self.pid} stays at {lowest}, of at most {self.latest.limits[name]}"
                held = _without_those_in_flight(left_behind([], [now], [name]))
                yield Occurrence(Incident.EXHAUSTION, 1, in_words([said, *held]))

    def _name(self, growing: dict[str, Trend]) -> None:
        self._named_after = self.looks
        names = {gauge_of(name) for name in growing}
        if not (self._early and (now := self._inventory(names))):
            return
        by_key = {Key("worker", gauge_of(name)): trend for name, trend in growing.items()}
        first = _as_sample(self._early, {key: (trend.first.value,) for key, trend in by_key.items()})
        last = _as_sample(now, {key: (trend.last.value,) for key, trend in by_key.items()})
        grown = suspects.Suspects("worker", names, first, last)
        for name in growing:
            gauge = gauge_of(name)
            facts = grown.facts(gauge) if gauge in WATCHED else []
            facts = [fact for fact in facts if name == gauge or fact.item.label == name.removeprefix(ZONE)]
            self._facts[name] = None if grown.is_effect(gauge) else _without_those_in_flight(facts)


def _without_those_in_flight(facts: Sequence[Leftover]) -> list[Leftover]:
    groups = [list(group) for _, group in groupby(facts, lambda fact: fact.item.kind)]
    return [fact for group in groups for fact in group if fact.number * _IN_FLIGHT >= group[0].number]


def _as_sample(process: ProcessSnapshot, values: dict[Key, tuple[int, ...]]) -> Sample:
    return Sample(0, Snapshot([process._replace(role="worker")]), values)
