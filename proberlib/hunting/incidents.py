"""What can befall a server other than growth: crashes, exhaustion, hangs and workers that never leave."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import NamedTuple

from proberlib.errors import GaugeUnavailable
from proberlib.probe import procfs
from proberlib.probe.evidence import Leftover, function_name, left_behind
from proberlib.probe.gauges import Unavailable
from proberlib.probe.snapshot import Snapshot
from proberlib.server.error_log import LogCursor, LogLine, parse_lines, read_lines
from proberlib.waiting import wait_until

_GAUGES = {"sanitizer": "crashes", "crash": "crashes", "exhaustion": "exhaustion", "open_socket": "open_sockets"}
_MAX_QUOTED = 3
# What one request needs for itself: its socket, a file, an upstream.
LAST_DESCRIPTORS = 3


class Incident(NamedTuple):
    gauge: str
    times: int
    evidence: Sequence[Leftover | str]


class LogWatch:
    """Counts the incidents in the lines that are logged from now on."""

    def __init__(self, path: str) -> None:
        self._cursor = LogCursor(path)
        self._found: dict[str, Incident] = {}
        self.other_severe: list[str] = []
        # UBSan reports each place only once, so on a server of ours an earlier report counts too.
        stderr = os.path.join(os.path.dirname(path), "server.err")
        if os.path.isfile(stderr):
            for line in parse_lines(chain(read_lines(stderr), read_lines(path)), only_notable=True):
                if line.is_undefined_behavior:
                    self._count(line)

    def poll(self) -> list[Incident]:
        """All incidents so far."""
        for line in self._cursor.take_notable():
            self._count(line)
        return list(self._found.values())

    def _count(self, line: LogLine) -> None:
        text, kind = line.summary, line.kind
        if kind is None:
            is_new = line.is_severe and text not in self.other_severe and line.message != "aborting"
            if is_new and len(self.other_severe) < _MAX_QUOTED:
                self.other_severe.append(text)
        # A sanitizer names itself on several lines of one report.
        elif kind != "sanitizer" or re.search("(?:ERROR|WARNING|runtime error): ", text):
            gauge = "undefined_behavior" if line.is_undefined_behavior else _GAUGES[kind]
            _, count, quoted = self._found.get(gauge, Incident(gauge, 0, []))
            is_new = len(quoted) < _MAX_QUOTED and _shape(text) not in (_shape(str(said)) for said in quoted)
            self._found[gauge] = Incident(gauge, count + 1, [*quoted, text] if is_new else quoted)


def _shape(text: str) -> str:
    return re.sub(r"\d+", "", text)


def unlogged(before: Snapshot, after: Snapshot) -> list[Incident]:
    """The first of the incidents that show only in the gauges."""
    found = (look(before, after) for look in (_replaced_workers, _full_tables, full_zones))
    return list(islice(filter(None, found), 1))


def _replaced_workers(before: Snapshot, after: Snapshot) -> Incident | None:
    lost = {worker.pid for worker in before.workers} - {worker.pid for worker in after.workers}
    return Incident("crashes", len(lost), [f"worker {pid} exited" for pid in sorted(lost)]) if lost else None


def _full_tables(before: Snapshot, after: Snapshot) -> Incident | None:
    """A module that ignores EMFILE stops leaking just short of the limit, which would look like a full cache."""
    evidence = []
    for earlier, worker in zip(before.workers, after.workers, strict=False):
        with suppress(GaugeUnavailable, procfs.Gone):
            count, limit = worker.number("fds"), procfs.descriptor_limit(worker.pid)
            if count > earlier.number("fds") and limit - count <= LAST_DESCRIPTORS:
                evidence.append(f"worker {worker.pid} has {count} descriptors open, of at most {limit}")
    return Incident("exhaustion", len(evidence), evidence) if evidence else None


def full_zones(before: Snapshot, after: Snapshot) -> Incident | None:
    """A zone that evicts fails and then succeeds. One in which every allocation fails has stopped growing for good."""
    if not (before.workers and after.workers):
        return None
    evidence, failures = [], 0
    for path, now in after.workers[0].values.items():
        zone, _, leaf = path.rpartition(".")
        if zone.startswith("zones.") and leaf == "slab_fails" and not isinstance(now, Unavailable):
            failed, asked = (after.number(f"{zone}.{n}") - before.number(f"{zone}.{n}") for n in (leaf, "slab_reqs"))
            if failed == asked > 0:
                evidence.append(f'zone "{zone.removeprefix("zones.")}" is full: all {failed} allocations failed')
                failures += failed
    return Incident("exhaustion", failures, evidence) if evidence else None


def stuck_workers(workers: list[int], timeout: float) -> Incident | None:
    def is_stuck(pid: int) -> bool:
        with suppress(procfs.Gone):
            return not wait_until(lambda: procfs.rest_mark(pid) is not None, timeout)
        return False

    evidence = [f"worker {pid} does not return to its event loop" for pid in workers if is_stuck(pid)]
    return Incident("hangs", len(evidence), evidence) if evidence else None


def retiring_workers(snapshot: Snapshot, message: str) -> Incident:
    """What an old worker still holds is what keeps it alive."""
    old = [process for process in snapshot.processes if process.role == "retiring"]
    held = left_behind([], old[:1], ["timers", "connections_used"])
    # Every worker holds its channel to the master, which keeps none alive.
    held = [leftover for leftover in held if function_name(leftover.item.note) != "ngx_channel_handler"]
    return Incident("retiring_workers", len(old), [message, *held])
