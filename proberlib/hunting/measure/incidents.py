"""Sees the incidents that nginx does not log: lost workers, tables that are full, and old workers that stay."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from proberlib.conf.intentions import runs_lua
from proberlib.conf.tree import Conf
from proberlib.errors import GaugeUnavailable
from proberlib.probe import procfs
from proberlib.probe.evidence import function_name, in_words, left_behind
from proberlib.probe.gauges import Unavailable
from proberlib.probe.snapshot import Snapshot
from proberlib.verdict.findings import Incident, Occurrence

# What one request needs for itself: its socket, a file, an upstream.
LAST_DESCRIPTORS = 3
_LUA_TIMERS, _USUAL_LUA_TIMERS = "lua_max_pending_timers", 1024


def _occurrence(incident: Incident, evidence: Sequence[str]) -> Occurrence | None:
    return Occurrence(incident, len(evidence), evidence) if evidence else None


def hangs(workers: Sequence[int]) -> Occurrence | None:
    evidence = []
    for pid in workers:
        text = f"worker {pid} does not return to its event loop"
        with suppress(procfs.Gone):
            if procfs.is_stopped(pid):
                text += f", and was stopped with {procfs.anonymous_kb(pid) >> 10} MB of memory; see --max-memory"
        evidence.append(text)
    return _occurrence(Incident.HANG, evidence)


def lost_workers(before: Snapshot, after: Snapshot) -> Occurrence | None:
    lost = {worker.pid for worker in before.workers} - {worker.pid for worker in after.workers}
    return _occurrence(Incident.CRASH, [f"worker {pid} exited" for pid in sorted(lost)])


def full_descriptor_tables(before: Snapshot, after: Snapshot) -> Occurrence | None:
    """A module that ignores EMFILE stops leaking just short of the limit, which would look like a full cache."""
    evidence = []
    for earlier, worker in zip(before.workers, after.workers, strict=False):
        with suppress(GaugeUnavailable, procfs.Gone):
            count, limit = worker.number("fds"), procfs.descriptor_limit(worker.pid)
            if count > earlier.number("fds") and limit - count <= LAST_DESCRIPTORS:
                evidence.append(f"worker {worker.pid} has {count} descriptors open, of at most {limit}")
    return _occurrence(Incident.EXHAUSTION, evidence)


def most_lua_timers(conf: Conf) -> int | None:
    """How many timers Lua may have pending in one worker. None if the conf runs no Lua."""
    if not runs_lua(conf):
        return None
    limits = [int(directive.first) for directive in conf.walk(_LUA_TIMERS) if directive.first.isdecimal()]
    return min(limits, default=_USUAL_LUA_TIMERS)


def full_timer_tables(start: Snapshot, now: Snapshot, limit: int) -> Occurrence | None:
    """Past its limit, Lua refuses a timer and logs nothing, so a leak of timers would look like a full cache."""
    evidence = []
    for earlier, worker in zip(start.workers, now.workers, strict=False):
        with suppress(GaugeUnavailable):
            count = worker.number("timers")
            # A connection has a timer of its own, and one more may be a job that the first request started.
            new_connections = worker.number("connections_used") - earlier.number("connections_used")
            if count >= limit and count - earlier.number("timers") > new_connections + 1:
                evidence.append(f"worker {worker.pid} has {count} timers pending, and {_LUA_TIMERS} is {limit}")
    return _occurrence(Incident.EXHAUSTION, evidence)


def full_zones(before: Snapshot, after: Snapshot) -> Occurrence | None:
    """A zone that evicts fails and then succeeds. One in which every allocation fails has stopped growing for good."""
    if not (before.workers and after.workers):
        return None
    evidence, failures = [], 0
    for path, now in after.workers[0].values.items():
        zone, _, leaf = path.rpartition(".")
        if zone.startswith("zones.") and leaf == "slab_fails" and not isinstance(now, Unavailable):
            failed = after.number(path) - before.number(path)
            asked = after.number(f"{zone}.slab_reqs") - before.number(f"{zone}.slab_reqs")
            if failed == asked > 0:
                evidence.append(f'zone "{zone.removeprefix("zones.")}" is full: all {failed} allocations failed')
                failures += failed
    return Occurrence(Incident.EXHAUSTION, failures, evidence) if evidence else None


def retiring_workers(snapshot: Snapshot, message: str) -> Occurrence:
    """What an old worker still holds is what keeps it alive."""
    old = [process for process in snapshot.processes if process.role == "retiring"]
    held = left_behind([], old[:1], ["timers", "connections_used"])
    # Every worker holds its channel to the master, which keeps none alive.
    held = [leftover for leftover in held if function_name(leftover.item.note) != "ngx_channel_handler"]
    return Occurrence(Incident.RETIRING_WORKER, len(old), in_words([message, *held]))
