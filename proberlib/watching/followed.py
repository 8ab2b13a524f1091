"""One process over a watch, or what all of them share: its readings, their trends, and what grew in it."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from typing import NamedTuple

from proberlib.hunting.measure.incidents import LAST_DESCRIPTORS
from proberlib.probe import activity, procfs
from proberlib.probe.allocators import luajit
from proberlib.probe.evidence import in_words, left_behind
from proberlib.probe.gauges import Margin, Unavailable
from proberlib.probe.memory import Memory, Unreadable
from proberlib.probe.snapshot import Detail
from proberlib.verdict.findings import Incident, Key, Occurrence
from proberlib.watching import budget, floors, readings
from proberlib.watching.budget import TimedJob
from proberlib.watching.courses import LUA, Course, Histories, is_known
from proberlib.watching.floors import Moment
from proberlib.watching.groups import GaugeGroup, without_those_in_flight
from proberlib.watching.pulse import Pulse
from proberlib.watching.readings import READ, RESIDENT, ZONE, Look, ProcessReader, gauge_of

_LOOKS_AT_LIMIT = 4
# The first requests set things up, so the first inventory is taken after so many looks.
_LOOKS_OF_WARM_UP = floors.MIN_POINTS // floors.WINDOWS
# In seconds of CPU, for a list of what has run out.
_ALLOWANCE_FOR_EVIDENCE = 0.5


class Instant(NamedTuple):
    """The time of a look, as the first two members of a Moment."""

    seconds: float
    ops: int


class Followed:
    """`role` is "master", "worker", or "server" for what all share. `margins` has one for each gauge to be read."""

    def __init__(self, pid: int, role: str, margins: Mapping[str, Margin], detail: Detail) -> None:
        self.role = role
        self.reader = ProcessReader(pid, is_master=role == "master")
        self.histories = Histories(margins, is_master=role == "master")
        self.load = 0
        self.unread: dict[str, Unavailable] = {}
        """The gauges that have been tried, and never read."""
        self.too_costly: dict[str, TimedJob] = {}
        """As of the last review: the gauges that have no trend because their readings take so long."""
        self.seldom_whole: list[str] = []
        """And those that have none because their readings were torn."""
        self._margins = margins
        names = list(margins)
        if role == "worker" and "connections_used" not in names:
            # The load comes with it.
            names.insert(0, "connections_used")
        self.groups = [GaugeGroup(some, self.reader, detail, self._record) for some in readings.read_together(names)]
        self._now = Instant(0, 0)
        self._pulse = Pulse()
        self._timer_resolution = 0.0
        self._lua_live: list[int | None] | None = None

    @property
    def pid(self) -> int:
        return self.reader.pid

    @property
    def looks(self) -> int:
        return self.histories.looks

    def look(self, now: Instant) -> list[TimedJob]:
        """Do the quick jobs, and return the slow ones that are wanted. Raises procfs.Gone."""
        self._now = now
        self.histories.note_look(now.seconds)
        slow: list[TimedJob] = []
        with procfs.noticing_exit(self.pid), ExitStack() as cleanup:
            with suppress(PermissionError):
                memory = self.reader.memory = cleanup.enter_context(closing(Memory(self.pid)))
                cleanup.callback(setattr, self.reader, "memory", None)
                if self.role == "worker":
                    self._take_pulse(memory)
                    self._count_lua(memory)
            status = procfs.status(self.pid)
            for group in self.groups:
                for job in self._wanted_jobs(group, status):
                    if job.is_quick:
                        job.run()
                    else:
                        slow.append(job)
        return slow

    def _wanted_jobs(self, group: GaugeGroup, status: procfs.Status) -> list[TimedJob]:
        if self.looks >= _LOOKS_OF_WARM_UP:
            group.ask_for_first_inventory()
        wanted = [group.next_step] if group.next_step else []
        if self.role != "server" and group.is_as_last_read(status):
            self._record(group.latest)
        else:
            wanted.insert(0, group.reading)
        if self.role == "master" and not self._now.ops:
            # A master is not judged before its first reload, so until then it is worth no slow job.
            return [job for job in wanted if job.is_quick]
        return wanted

    def _take_pulse(self, memory: Memory) -> None:
        with suppress(PermissionError, Unreadable):
            began = time.monotonic()
            clock, is_at_rest = activity.clock(memory), procfs.rest_mark(self.pid) is not None
            self._pulse.add(clock, is_at_rest=is_at_rest, began=began, ended=time.monotonic())
            if self.looks == 1:
                self._timer_resolution = activity.core_conf(memory).timer_resolution

    def _count_lua(self, memory: Memory) -> None:
        """The collector's count stands still between its cycles, so only a change of it is a reading."""
        if not any(LUA in group.names and not group.reading.is_quick for group in self.groups):
            return
        with suppress(PermissionError, Unreadable):
            live = [counts.live for counts in luajit.collector_counts(memory)]
            if None in live:
                return
            if self._lua_live not in (None, live):
                self.histories.lua_collections.add(Moment(*self._now, self.load, sum(filter(None, live))))
            self._lua_live = live

    def _record(self, look: Look) -> None:
        if look.load is not None:
            self.load = look.load
        if look.tls_sessions:
            self.histories.tls_sessions.add(Moment(*self._now, 0, look.tls_sessions))
        by_name = self.histories.by_name
        if look.process and isinstance(look.process.values.get("shm_bytes"), int):
            # A reload may have removed a zone.
            for name in [name for name in by_name if name.startswith(ZONE) and name not in look.values]:
                del by_name[name]
        for name, value in look.values.items():
            if gauge_of(name) not in self._margins:
                continue
            if isinstance(value, int):
                self.histories.add(name, Moment(*self._now, self.load, value))
                self.unread.pop(gauge_of(name), None)
            elif isinstance(value, Unavailable) and name not in map(gauge_of, by_name):
                self.unread[name] = value

    def courses(self, allowance_for_names: float = 0) -> list[Course]:
        """With an allowance, what grows is named at once. Otherwise that is left to the jobs of later looks."""
        judged = self.histories.judged()
        growing = {name: one.trend for name, one in judged.items() if one.trend.state == "growing"}
        if LUA in judged:
            self.unread.pop(LUA, None)
        self.too_costly, self.seldom_whole = {}, []
        courses, process = [], "master" if self.role == "master" else "worker"
        for group in sorted(self.groups, key=lambda group: group.reading.cost):
            group.growing = {name: trend for name, trend in growing.items() if gauge_of(name) in group.names}
            if group.growing and allowance_for_names > 0:
                allowance_for_names -= group.name_now(allowance_for_names)
            elif group.growing:
                group.ask_for_names(self.looks)
        for group in self.groups:
            for name in group.names:
                if not group.reading.is_quick and name in self._margins and not is_known(judged, name):
                    self.too_costly[name] = group.reading
                elif name in judged and not is_known(judged, name):
                    self.seldom_whole.append(name)
            for name, (trend, points) in judged.items():
                if gauge_of(name) not in group.names:
                    continue
                facts = None
                if name in growing and not group.suspects(name, growing).is_effect(gauge_of(name)):
                    facts = group.facts.get(name, ())
                limit, set_aside = group.latest.limits.get(name), group.latest.set_aside
                courses.append(Course(Key(process, name), self.pid, trend, points, limit, facts, set_aside))
        if any(READ[name].in_heap for name in self._margins):
            self.too_costly.pop(RESIDENT, None)
            self.unread.pop(RESIDENT, None)
        return courses

    def hang(self) -> Occurrence | None:
        """The longest, even if it is over."""
        if not self._pulse.has_hung(self._timer_resolution):
            return None
        verb = "has not returned" if self._pulse.stuck_for == self._pulse.longest else "once did not return"
        return Occurrence(
            Incident.HANG, 1, [f"worker {self.pid} {verb} to its event loop for {self._pulse.longest:.0f} s"]
        )

    def incidents(self) -> Iterator[Occurrence]:
        """What has run out grows no further, and a worker that hangs grows not at all."""
        if hang := self.hang():
            yield hang
        for group in self.groups:
            look, by_name = group.latest, self.histories.by_name
            for name in look.limits.keys() & by_name.keys() & {"connections_used", "fds"}:
                lowest = look.set_aside + min(point.value for point in list(by_name[name].ends[1])[-_LOOKS_AT_LIMIT:])
                if lowest >= look.limits[name] - LAST_DESCRIPTORS:
                    yield self._exhaustion(name, lowest, look.limits[name])

    def _exhaustion(self, name: str, lowest: int, limit: int) -> Occurrence:
        evidence = [f"{name} of process {self.pid} stays at {lowest}, of at most {limit}"]

        def list_what_is_held() -> None:
            with suppress(procfs.Gone), procfs.noticing_exit(self.pid):
                now = readings.read(self.pid, [name], "inventory")
                evidence.extend(in_words(without_those_in_flight(left_behind([], [now], [name]))))

        budget.attempt(list_what_is_held, _ALLOWANCE_FOR_EVIDENCE)
        return Occurrence(Incident.EXHAUSTION, 1, evidence)
