"""All that a watch knows of a server: it takes one look at a time, and says what the looks so far add up to."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace

from proberlib.errors import GaugeUnavailable, ProberError
from proberlib.hunting.measure.incidents import full_zones
from proberlib.probe import activity, procfs, running
from proberlib.probe.evidence import counted
from proberlib.probe.memory import Memory, Unreadable
from proberlib.probe.readers import zones
from proberlib.probe.snapshot import Detail, ProcessSnapshot, Snapshot
from proberlib.text import format_duration
from proberlib.verdict.doubts import Doubt, DoubtKind
from proberlib.verdict.findings import Finding, Incident, Key, Label, Occurrence
from proberlib.verdict.observations import Run, Watched
from proberlib.watching import floors, readings, results, selection
from proberlib.watching.budget import TimedJob
from proberlib.watching.courses import Course, is_outlived
from proberlib.watching.family import Family
from proberlib.watching.feeds import LatestReadings
from proberlib.watching.followed import Followed, Instant
from proberlib.watching.readings import ZONE
from proberlib.watching.results import GaugeRow

# For each gauge, so many courses of departed workers are kept: those that matter most.
_MOST_DEPARTED = 64
# A zone is full if every allocation from it has failed for so many readings.
_READINGS_OF_FAILURE = 3
# In seconds of CPU, to name what grew once the time is over.
_ALLOWANCE_AT_THE_END = 2.0
# About how long a slow job saves up for a second of CPU.
_WAIT_PER_SECOND_OF_CPU = 20
# For a worker of this size, the report suggests an account of its memory.
_LARGE_KB = 64 << 10


class WatchedServer:
    def __init__(self, pid: running.Pid, ignore: Collection[str], *, show_contents: bool) -> None:
        selection.check_names(ignore)
        self.family = Family(running.find_master(running.pid_from(pid)))
        try:
            self.family.update(0)
            self._selection = selection.select(self.family.master, ignore)
        except procfs.Gone:
            raise ProberError(f"nginx (pid {self.family.master}) has just exited") from None
        self.has_exited = False
        self._detail: Detail = "contents" if show_contents else "inventory"
        self._served, self._unit = 0, "request"
        self._first_served: int | None = None
        self._followed: dict[int, Followed] = {}
        self._shared = Followed(0, "server", self._selection.of_scope("server"), self._detail)
        self._departed: dict[Key, list[Course]] = defaultdict(list)
        self._meant_to_fill: dict[str, str] = {}
        self._last_of_zones: ProcessSnapshot | None = None
        self._full_zones: list[Occurrence] = []
        self._earlier_hang: Occurrence | None = None

    def look(self, seconds: float) -> list[TimedJob]:
        """Take the quick readings, and return the slow jobs that are wanted."""
        family = self.family
        try:
            family.update(seconds)
        except procfs.Gone:
            self.has_exited = True
            return []
        serving = {pid: role for pid, role in family.roles.items() if role in ("master", "worker")}
        for pid in self._followed.keys() - serving.keys():
            self._let_go(pid)
        self._count_requests()
        slow = []
        for pid, role in serving.items():
            if pid not in self._followed:
                scopes = ["process"] if role == "master" else ["process", "worker"]
                self._followed[pid] = Followed(pid, role, self._selection.of_scope(*scopes), self._detail)
            with suppress(procfs.Gone):
                slow += self._followed[pid].look(Instant(seconds, family.reloads if role == "master" else self._served))
        for worker in family.workers[:1]:
            shared = self._shared
            shared.reader.pid, shared.reader.family = worker, list(family.roles)
            shared.load = sum(followed.load for followed in self._followed.values()) + family.old_workers.load()
            with suppress(procfs.Gone):
                slow += shared.look(Instant(seconds, self._served))
            self._look_at_zones()
        return slow

    def _look_at_zones(self) -> None:
        for group in self._shared.groups:
            before, now = self._last_of_zones, group.latest.process
            if "shm_bytes" not in group.names or now is None or now is before:
                continue
            self._last_of_zones = now
            self._meant_to_fill |= {ZONE + zone: why for zone, why in zones.meant_to_fill(now).items()}
            with suppress(GaugeUnavailable):
                full = full_zones(Snapshot([before] if before else []), Snapshot([now]))
                self._full_zones = [*self._full_zones[-_READINGS_OF_FAILURE:], full] if full else []

    def _count_requests(self) -> None:
        for worker in self.family.workers[:1]:
            with (
                suppress(procfs.Gone, PermissionError, Unreadable),
                procfs.noticing_exit(worker),
                closing(Memory(worker)) as memory,
            ):
                served = activity.served(memory)
                self._first_served = served if self._first_served is None else self._first_served
                self._served = max(self._served, served - self._first_served)
                self._unit = "request" if activity.counts_requests(memory) else "connection"

    def _let_go(self, pid: int) -> None:
        followed = self._followed.pop(pid)
        self._earlier_hang = followed.hang() or self._earlier_hang
        for course in followed.courses():
            ranked = sorted([*self._departed[course.key], course], key=results.rank)
            self._departed[course.key] = ranked[:_MOST_DEPARTED]

    def observed(self, seconds: float, *, is_final: bool) -> Run:
        rows, label = self._rows(is_final=is_final), Label("watch", unit=self._unit)
        seen = results.observe(label, self._served, rows, self._meant_to_fill)
        findings = [*(label.occurrence(one, self._served) for one in self._incidents(seconds)), *seen.findings]
        doubts, unread, costly = [], dict(self._unread()), dict(self._too_costly())
        if unread:
            text = f"some gauges could not be read: {next(iter(unread.values()))}; or do without them (--ignore)"
            doubts.append(Doubt(DoubtKind.UNREAD, text))
        if text_of_the_end := self._doubt_of_the_end(seconds):
            doubts.append(Doubt(DoubtKind.CUT_SHORT, text_of_the_end))
        if costly:
            doubts.append(Doubt(DoubtKind.LIMIT, self._doubt_of_cost(seconds)))
        # Another worker's trend must not stand for one that has none.
        for one in self._followed.values():
            if one.seldom_whole and one.looks >= floors.MIN_POINTS:
                names = ", ".join(one.seldom_whole)
                text = f"too few readings of {names} in process {one.pid} were whole; watch for longer"
                doubts.append(Doubt(DoubtKind.LIMIT, text))
        not_measured = {**self._selection.not_measured, **unread, **costly}
        seen = replace(
            seen, seconds=seconds, findings=findings, doubts=[*doubts, *seen.doubts], not_measured=not_measured
        )
        if findings:
            seen = replace(seen, untraced="a watch only reads, and never traces")
        shown, hunt = [row.shown() for row in rows], self._hunt_for(findings, seconds)
        watched = Watched(self.family.master, self.family.reloads, shown, hunt)
        remarks = self._final_remarks(rows, seconds, suggests_memory=bool(findings or costly)) if is_final else ()
        return Run([seen], watched=watched, remarks=remarks, command="watch")

    def _rows(self, *, is_final: bool) -> list[GaugeRow]:
        allowance, began = (_ALLOWANCE_AT_THE_END if is_final else 0), time.thread_time()
        courses = []
        for followed in (*self._followed.values(), self._shared):
            courses += followed.courses(allowance - (time.thread_time() - began))
        for course in courses:
            self._departed[course.key] = [one for one in self._departed[course.key] if not is_outlived(one, course)]
        return results.rows_of([*courses, *(course for kept in self._departed.values() for course in kept)])

    def latest_readings(self) -> Iterator[LatestReadings]:
        for followed in (*self._followed.values(), self._shared):
            values = {name: history.latest.value for name, history in followed.histories.by_name.items()}
            pid = self.family.master if followed is self._shared else followed.pid
            yield LatestReadings(pid, followed.role, values)

    def _incidents(self, seconds: float) -> list[Occurrence]:
        found = list(self.family.incidents(seconds))
        if self._earlier_hang:
            found.append(self._earlier_hang)
        if not self.has_exited:
            for followed in self._followed.values():
                found += followed.incidents()
        if len(self._full_zones) >= _READINGS_OF_FAILURE:
            found.append(self._full_zones[-1])
        return found

    def _doubt_of_the_end(self, seconds: float) -> str | None:
        """What earlier workers did says nothing of those that serve now."""
        looks = [followed.looks for followed in self._followed.values() if followed.role == "worker"]
        if self.has_exited or not looks:
            return f"the master {'exited' if self.has_exited else 'had no worker left'} after {seconds:.0f} s"
        if min(looks) < floors.MIN_POINTS <= self._shared.looks:
            return "a worker was started too near the end to be judged; watch for longer"
        return None

    def _tried(self) -> list[Followed]:
        """Workers first. One that has only just started has had no chance to be read."""
        everyone = sorted((*self._followed.values(), self._shared), key=lambda one: one.role == "master")
        return [one for one in everyone if one.looks >= min(self._shared.looks, floors.MIN_POINTS)]

    def _unread(self) -> Iterator[tuple[str, str]]:
        read_somewhere = {name for one in self._followed.values() for name in one.histories.by_name}
        for one in self._tried():
            for name, value in one.unread.items():
                reason = value.reason
                if readings.is_torn(value) and name in read_somewhere:
                    reason = (
                        f"process {one.pid} changed it during every reading; watch for longer, or at a quieter time"
                    )
                yield (f"master {name}" if one.role == "master" else name), reason

    def _costly_jobs(self) -> Iterator[tuple[Followed, str, TimedJob]]:
        for one in self._tried():
            # Before that, no gauge of a worker has a trend, and a master is not expected to have one.
            is_due = (
                self.family.reloads > floors.LEAST_RISES if one.role == "master" else one.looks >= floors.MIN_POINTS
            )
            if is_due:
                yield from ((one, name, job) for name, job in one.too_costly.items() if name not in one.unread)

    def _too_costly(self) -> Iterator[tuple[str, str]]:
        for one, name, job in self._costly_jobs():
            cost = f"{'over' if job.was_given_up else 'about'} {job.cost:.2g} s"
            label = f"master {name}" if one.role == "master" else name
            yield label, f"too few readings, since one of process {one.pid} takes {cost} of CPU"

    def _doubt_of_cost(self, seconds: float) -> str:
        costly = list(self._costly_jobs())
        names = ", ".join(dict.fromkeys(name for _, name, _ in costly))
        # Beside the readings there are the attempts that were given up, and an inventory.
        least = _WAIT_PER_SECOND_OF_CPU * (floors.FEW_POINTS + 2) * max(job.allowance for _, _, job in costly)
        return (
            f"{names} could not be read often enough within a tenth of a core; "
            f"watch for longer, at least {format_duration(max(least, 2 * seconds))}"
        )

    def _hunt_for(self, findings: Sequence[Finding], seconds: float) -> str | None:
        has_old_workers = any(one.incident is Incident.RETIRING_WORKER for one in findings)
        if has_old_workers and not self.family.old_workers.have_one_stuck(seconds):
            # Old workers that wait for their clients are no bug of any module's.
            findings = [one for one in findings if one.incident is not Incident.RETIRING_WORKER]
        if not findings:
            return None
        hunt = f"proberlib hunt {self.family.master}"
        if all(one.process == "master" or one.incident is Incident.RETIRING_WORKER for one in findings):
            return f"{hunt} --op reload"
        return hunt

    def _final_remarks(self, rows: Sequence[GaugeRow], seconds: float, *, suggests_memory: bool) -> list[str]:
        remarks = list(self.family.old_workers.notes(seconds))
        with suppress(procfs.Gone, PermissionError), closing(Memory(self.family.master)) as memory:
            if memory.root:
                remarks.append("The paths in this report are those within the server's container.")
        for row in rows:
            if row.key.gauge in self._meant_to_fill and row.state != "flat":
                remarks.append(f"Not judged: {row.key.gauge}: {self._meant_to_fill[row.key.gauge]}.")
        remarks += self._note_on_file_caches()
        remarks += self._selection.remarks()
        if suggests_memory and self._has_large_worker():
            remarks.append(f"To see what fills its memory: proberlib memory {self.family.master}")
        return remarks

    def _note_on_file_caches(self) -> list[str]:
        held = [group.latest.caches for followed in self._followed.values() for group in followed.groups]
        caches = [cache for caches in held for cache in caches if cache.seen]
        if not caches:
            return []
        fullest = max(caches, key=lambda cache: cache.entries)
        entries = counted(fullest.entries, "entry", "entries")
        return [f"Not counted: what open_file_cache holds, which is {entries} of at most {fullest.limit} in a worker."]

    def _has_large_worker(self) -> bool:
        for pid in self.family.roles:
            with suppress(procfs.Gone, PermissionError):
                if procfs.anonymous_kb(pid) >= _LARGE_KB:
                    return True
        return False
