"""Reads a running nginx again and again. It never traces, signals, writes to or sends a request to it."""

from __future__ import annotations

import math
import os
import shlex
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import closing, suppress
from dataclasses import replace

from proberlib.errors import GaugeUnavailable, ProberError, UsageError
from proberlib.hunting.measure.incidents import full_zones
from proberlib.probe import activity, cycle, procfs, running
from proberlib.probe.gauges import CACHED_BLOCKS, CACHED_BYTES, Unavailable, UnavailableKind
from proberlib.probe.memory import Memory, Unreadable
from proberlib.probe.readers import zones
from proberlib.probe.snapshot import Detail, ProcessSnapshot, Snapshot
from proberlib.text import format_size
from proberlib.verdict.decide import Policy, decide
from proberlib.verdict.doubts import Doubt, DoubtKind
from proberlib.verdict.findings import Incident, Key, Label, Occurrence
from proberlib.verdict.observations import Run, Watched
from proberlib.verdict.report import Report
from proberlib.waiting import pause
from proberlib.watching import floors, readings, results
from proberlib.watching.family import Family
from proberlib.watching.followed import Course, Followed
from proberlib.watching.readings import READ, RESIDENT, ZONE
from proberlib.watching.results import GaugeRow

EVERY_SECONDS = 0.25
# Unless an interval is given, reading takes at most this share of a core for each worker, and half a core in all.
_SHARE_OF_A_CORE = 0.1
# The trends are worked out at every so many looks, or as often as a terminal shows them.
_LOOKS_BETWEEN_REVIEWS, _LOOKS_BETWEEN_TABLES = 16, 4
# For each gauge, so many courses of departed workers are kept: those that matter most.
_MOST_DEPARTED = 64
# A zone is full if every allocation from it has failed for so many looks.
_LOOKS_OF_FAILURE = 3


def watch(
    pid: running.Pid,
    seconds: float | None = None,
    *,
    every: float | None = None,
    ignore: Collection[str] = (),
    show_contents: bool = False,
    check: bool = True,
) -> Report:
    """Read a running nginx for that long, or until Ctrl-C, and fail with the evidence unless it stays flat.

    `pid` is the master's, a worker's, or a pid file. With `check=False` the report is returned whatever its `.verdict`.
    """
    report = decide(Watch(pid, ignore, show_contents=show_contents).run(seconds, every), Policy())
    if check:
        report.check()
    return report


class Watch:
    def __init__(self, pid: running.Pid, ignore: Collection[str], *, show_contents: bool) -> None:
        if unknown := set(ignore) - READ.keys():
            raise UsageError(f"a watch has no gauge {', '.join(sorted(unknown))}; it reads {', '.join(READ)}")
        self._family = Family(running.find_master(running.pid_from(pid)))
        self._detail: Detail = "contents" if show_contents else "inventory"
        self._not_measured = dict.fromkeys(ignore, "ignored on request")
        self._served, self._unit = 0, "request"
        self._followed: dict[int, Followed] = {}
        self._shared = Followed(0, "worker", self._detail)
        self._departed: dict[Key, list[Course]] = defaultdict(list)
        self._switches: dict[int, int] = {}
        self._meant_to_fill: dict[str, str] = {}
        self._remarks: list[str] = []
        self._first_served: int | None = None
        self._began = time.monotonic()
        self._has_exited = False
        self._last_of_server = Snapshot([])
        self._full_zones: list[Occurrence] = []
        try:
            self._family.update(0)
        except procfs.Gone:
            raise ProberError(f"nginx (pid {self._family.master}) has just exited") from None
        self._hunt = self._hunt_command()
        self._names = self._choose_gauges(ignore)

    def _choose_gauges(self, ignore: Collection[str]) -> list[str]:
        left_out = {*ignore, RESIDENT}
        # The master has the workers' allocator, and does not come and go.
        with suppress(procfs.Gone):
            heap = readings.read(self._family.master, ["heap_chunks"], "numbers").get("rough_heap_chunks")
            if isinstance(heap, Unavailable) and heap.kind in (
                UnavailableKind.FOREIGN_ALLOCATOR,
                UnavailableKind.OTHER,
            ):
                instead = [name for name, gauge in READ.items() if gauge.in_heap]
                if heap.kind is UnavailableKind.FOREIGN_ALLOCATOR:
                    instead += [name for name, gauge in READ.items() if gauge.follows_allocator]
                why = f"{heap.reason}, so resident anonymous memory ({RESIDENT}) is watched instead"
                self._not_measured |= dict.fromkeys(instead, why)
                left_out = {*ignore, *instead}
        if not (names := [name for name in READ if name not in left_out]):
            raise UsageError("with every gauge ignored, there is nothing to measure")
        return names

    def _hunt_command(self) -> str | None:
        for pid in self._family.roles:
            with suppress(procfs.Gone, OSError, Unreadable), closing(Memory(pid)) as memory:
                binary = os.readlink(f"/proc/{pid}/exe").removesuffix(" (deleted)")
                words = ["proberlib", "hunt", activity.conf_file(memory, cycle.locate(memory)), "--nginx", binary]
                if memory.root:
                    self._remarks.append("The paths in this report are those within the server's container.")
                return shlex.join(words)
        return None

    def run(self, seconds: float | None, every: float | None, show: Callable[[Run], object] | None = None) -> Run:
        if not all(value is None or value > 0 for value in (seconds, every)):
            raise UsageError("the time to watch for, and the time between readings, must be above 0")
        end = self._began + (seconds or math.inf)
        # A short watch still gets enough readings.
        longest = (seconds or math.inf) / (floors.MIN_POINTS * 1.5)
        with suppress(KeyboardInterrupt):
            while (began := time.monotonic()) < end:
                computed = time.thread_time()
                if not self._look():
                    self._has_exited = True
                    break
                share = min(0.5, _SHARE_OF_A_CORE * max(1, len(self._family.workers)))
                wait = every or min(longest, max(EVERY_SECONDS, (time.thread_time() - computed) / share))
                if show and self._shared.looks % _LOOKS_BETWEEN_TABLES == 1:
                    show(self._observed(is_final=False))
                elif not show and (self._shared.looks - floors.MIN_POINTS) % _LOOKS_BETWEEN_REVIEWS == 0:
                    # This names what grows, while its worker is still there.
                    self._rows(is_final=False)
                pause(min(began + wait, end) - time.monotonic())
        return self._observed(is_final=True)

    def _look(self) -> bool:
        """False once the server is gone."""
        family, seconds = self._family, time.monotonic() - self._began
        try:
            family.update(seconds)
        except procfs.Gone:
            return False
        serving = {pid: role for pid, role in family.roles.items() if role in ("master", "worker")}
        for pid in self._followed.keys() - serving.keys():
            self._let_go(pid)
        self._count_requests()
        for pid, role in serving.items():
            with suppress(procfs.Gone):
                self._look_at(self._followed.setdefault(pid, Followed(pid, role, self._detail)), seconds)
        for worker in family.workers[:1]:
            with suppress(procfs.Gone):
                shared, names = self._shared, self._of_scope("server")
                shared.pid, shared.family = worker, list(family.roles)
                look, process = readings.look_at_server(shared.family, worker, names)
                self._look_at_zones(process)
                load = sum(followed.latest.load for followed in self._followed.values())
                shared.add(look._replace(load=load), seconds, self._served)
        return True

    def _look_at_zones(self, process: ProcessSnapshot) -> None:
        self._meant_to_fill |= {ZONE + zone: why for zone, why in zones.meant_to_fill(process).items()}
        before, self._last_of_server = self._last_of_server, Snapshot([process])
        with suppress(GaugeUnavailable):
            full = full_zones(before, self._last_of_server)
            self._full_zones = [*self._full_zones[-_LOOKS_OF_FAILURE:], full] if full else []

    def _incidents(self, seconds: float) -> list[Occurrence]:
        found = list(self._family.incidents(seconds))
        if not self._has_exited:
            for followed in self._followed.values():
                found += followed.incidents()
        if len(self._full_zones) >= _LOOKS_OF_FAILURE:
            found.append(self._full_zones[-1])
        return found

    def _doubt_of_the_end(self, seconds: float) -> str | None:
        """What earlier workers did says nothing of those that serve now."""
        looks = [followed.looks for followed in self._followed.values() if followed.role == "worker"]
        if self._has_exited or not looks:
            return f"the master {'exited' if self._has_exited else 'had no worker left'} after {seconds:.0f} s"
        if min(looks) < floors.MIN_POINTS <= self._shared.looks:
            return "a worker was started too near the end to be judged; watch for longer"
        return None

    def _of_scope(self, *scopes: str) -> list[str]:
        return [name for name in self._names if READ[name].scope in scopes]

    def _look_at(self, followed: Followed, seconds: float) -> None:
        pid, is_master = followed.pid, followed.role == "master"
        status = procfs.status(pid)
        look = followed.latest
        # A process that has slept since the last look, as a master mostly has, is as it was.
        if not (status.state == "S" and status.threads == 1 and self._switches.get(pid) == status.switches):
            names = self._of_scope("process") if is_master else self._of_scope("process", "worker")
            look = readings.look_at_process(pid, names, is_master=is_master)
            is_whole = status.state == "S" and not any(map(readings.is_torn, look.values.values()))
            self._switches[pid] = status.switches if is_whole else -1
        # One that has just died reads as empty.
        procfs.status(pid)
        followed.add(look, seconds, self._family.reloads if is_master else self._served)

    def _count_requests(self) -> None:
        for worker in self._family.workers[:1]:
            with suppress(procfs.Gone, PermissionError, Unreadable), closing(Memory(worker)) as memory:
                served = activity.served(memory)
                self._first_served = served if self._first_served is None else self._first_served
                self._served = max(self._served, served - self._first_served)
                self._unit = "request" if activity.counts_requests(memory) else "connection"

    def _let_go(self, pid: int) -> None:
        self._switches.pop(pid, None)
        for course in self._followed.pop(pid).courses(is_final=False):
            ranked = sorted([*self._departed[course.key], course], key=results.rank)
            self._departed[course.key] = ranked[:_MOST_DEPARTED]

    def _rows(self, *, is_final: bool) -> list[GaugeRow]:
        present = [one for each in (*self._followed.values(), self._shared) for one in each.courses(is_final=is_final)]
        return results.rows_of([*present, *(course for kept in self._departed.values() for course in kept)])

    def _unread(self) -> Sequence[tuple[str, str]]:
        everyone = sorted((*self._followed.values(), self._shared), key=lambda one: one.role == "master")
        # A worker that has only just started has had no chance to be read.
        tried = [one for one in everyone if one.looks >= min(self._shared.looks, floors.MIN_POINTS)]
        return [
            (f"master {name}" if one.role == "master" else name, value.reason)
            for one in tried
            for name, value in one.unread.items()
        ]

    def _observed(self, *, is_final: bool) -> Run:
        family, seconds = self._family, time.monotonic() - self._began
        rows, label = self._rows(is_final=is_final), Label("watch", unit=self._unit)
        seen = results.observe(label, self._served, rows, self._meant_to_fill)
        findings, doubts, unread = list(seen.findings), [], dict(self._unread())
        if unread:
            text = f"some gauges could not be read: {next(iter(unread.values()))}; or do without them (--ignore)"
            doubts.append(Doubt(DoubtKind.UNREAD, text))
        if text_of_the_end := self._doubt_of_the_end(seconds):
            doubts.append(Doubt(DoubtKind.CUT_SHORT, text_of_the_end))
        if is_final:
            findings += [label.occurrence(occurrence, self._served) for occurrence in self._incidents(seconds)]
        not_measured = self._not_measured | unread
        seen = replace(
            seen, seconds=seconds, findings=findings, doubts=[*doubts, *seen.doubts], not_measured=not_measured
        )

        hunt = self._hunt if findings else None
        if hunt and all(one.process == "master" or one.incident is Incident.RETIRING_WORKER for one in findings):
            hunt += " --op reload"
        watched = Watched(family.master, family.reloads, [row.shown() for row in rows], hunt)
        return Run([seen], watched=watched, remarks=self._final_remarks(rows) if is_final else (), command="watch")

    def _final_remarks(self, rows: Sequence[GaugeRow]) -> list[str]:
        remarks = [*self._remarks, *self._family.notes()]
        for row in rows:
            if row.key.gauge in self._meant_to_fill and row.state != "flat":
                remarks.append(f"Not judged: {row.key.gauge}: {self._meant_to_fill[row.key.gauge]}.")
        if "heap_chunks" in self._names:
            remarks.append(
                f"Freed blocks in malloc's caches count as live, so a worker's heap may seem up to {CACHED_BLOCKS} "
                f"blocks or {format_size(CACHED_BYTES)} too large. So much growth is never a finding."
            )
        return remarks
