"""Gives a trial's findings their stacks, by choosing a search for each kind of them."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from itertools import takewhile

from proberlib.building.built import origin_of
from proberlib.hunting.explain import inner_leaks, one_request
from proberlib.hunting.explain.leak_search import Found, LeakSearch, has_a_ledger
from proberlib.hunting.explain.lua_names import LuaNames
from proberlib.hunting.explain.traced_run import TracedRun
from proberlib.hunting.measure import progress
from proberlib.hunting.operations.base import Operation
from proberlib.hunting.servers import Rig
from proberlib.probe import procfs
from proberlib.server.boot import OwnServer
from proberlib.server.target import Target
from proberlib.trace.frames import describe
from proberlib.trace.halts import Halts
from proberlib.trace.stack import Halt, Stack, Untraceable
from proberlib.trace.tracer import Tracer
from proberlib.trace.unwatched_loading import UnwatchedLoading
from proberlib.verdict.causes import Sighting
from proberlib.verdict.findings import Finding, Incident

# The trial has seen a worker hang. This much more of its time only tells which of them it was.
_STILL_HUNG_SECONDS = 0.05
_log = logging.getLogger(__name__)


def explain(rig: Rig, findings: Sequence[Finding]) -> list[Sighting]:
    """Call this while the convicted server still runs. Raises Untraceable."""
    if not isinstance(rig.operation.target, OwnServer):
        raise Untraceable("only a server that this process started is ever traced")
    is_amid_modules = has_modules(rig.operation.target)
    try:
        return [sighting._replace(is_amid_modules=is_amid_modules) for sighting in _explain(rig, findings)]
    except Untraceable:
        raise
    except Exception as error:
        # The user's own operation may raise anything, and a convicted server may do anything. The verdict stands.
        _log.debug("tracing failed", exc_info=True)
        raise Untraceable(f"the traced run ended with {type(error).__name__}: {error}") from error


def has_modules(server: Target) -> bool:
    """Whether it has loaded any, or we have built one into it."""
    if not isinstance(server, OwnServer):
        return False
    return bool(server.conf.children("load_module") or origin_of(server.spec.nginx.path))


def _explain(rig: Rig, findings: Sequence[Finding]) -> list[Sighting]:
    by_gauge = {finding.gauge: finding for finding in findings}
    if misuse := by_gauge.get(Incident.MEMORY_ERROR):
        # It brings most of the memory pass with it, which takes long to load.
        from proberlib.hunting.memcheck import asan_finds

        return asan_finds.explain(rig, misuse)
    if hang := by_gauge.get(Incident.HANG):
        return _hang(rig.operation.target, hang)
    sightings = _leaks(rig, findings)
    if wronged := by_gauge.get(Incident.STUCK_REQUEST) or by_gauge.get(Incident.BROKEN_REPLY):
        # A request that is stuck already would be taken for the new one.
        rig.start_afresh(must=False)
        sightings += one_request.last_module_code(rig.operation, wronged)
    if growing := by_gauge.get(Incident.GROWTH_WITHIN):
        sightings += one_request.growth_within(rig.operation, growing)
    if (arena := by_gauge.get("arena_kb")) and arena.process == "worker":
        # On a young server, an arena soon takes a block.
        rig.start_afresh(must=False)
        sightings += inner_leaks.arena(rig.operation, arena)
    if (lua := by_gauge.get("lua_bytes")) and lua.process == "worker":
        # A table's room doubles, which it does often only while it is small.
        rig.start_afresh(must=True)
        sightings += inner_leaks.lua_lines(rig.operation, lua)
    if crash := by_gauge.get(Incident.CRASH):
        sightings += _crash(rig, crash)
    if not sightings and "heap_bytes" in by_gauge:
        raise Untraceable("no block grew often enough under the tracer, as when a buffer grows by doubling")
    return sightings


def _leaks(rig: Rig, findings: Sequence[Finding]) -> list[Sighting]:
    happened = {finding.incident for finding in findings if finding.incident}
    has_run_out = Incident.EXHAUSTION in happened
    leaks = [finding for finding in findings if has_a_ledger(finding)]
    found: list[Found] = []
    if leaks and not has_run_out:
        shortcut = UnwatchedLoading()
        found += LeakSearch(rig.operation, leaks, happened, [shortcut]).run()
        is_all_explained = all(any(finding in one.findings for one in found) for finding in leaks)
        if shortcut.has_hidden_anything and not is_all_explained:
            found = LeakSearch(rig.operation, leaks, happened).run() or found
    # What has run out cannot be taken again, and a buffer that doubles will not do so again soon.
    left = [finding for finding in leaks if not any(one.moves(finding) for one in found)]
    if left and rig.start_afresh(must=has_run_out):
        found += LeakSearch(rig.operation, left, happened).run()
    return [one.sighting(findings)._replace(is_one_of_several=len(found) > 1) for one in found]


def _crash(rig: Rig, finding: Finding) -> list[Sighting]:
    if procfs.is_alive(rig.operation.target.master()) and (sightings := _crash_in(rig.operation, finding)):
        return sightings
    # It may have been the master that died, or the crash may need a young worker.
    return _crash_in(rig.operation, finding) if rig.start_afresh(must=False) else []


def _crash_in(operation: Operation, finding: Finding) -> list[Sighting]:
    with TracedRun(operation) as run:
        while not run.halts.deaths and run.ops <= 3 * finding.ops:
            if not run.advance(max(1, run.ops // 8)):
                break
    if not run.halts.deaths:
        return []
    death = run.halts.deaths[0]
    halt = death.described()
    halt = halt._replace(is_owner_unknown=_only_handed_on(halt.stack))
    return [Sighting(halt, run.ops, "master" if death.in_master else "worker", [finding])]


def _only_handed_on(stack: Stack) -> bool:
    """Whether the innermost module had called one of nginx's own filters, as each filter does with every reply.

    In a stripped nginx those have no names, unlike all that a module can call by name.
    """
    called = list(takewhile(lambda frame: frame.object_kind != "module", stack))
    if not 0 < len(called) < len(stack) or called[-1].object_kind != "nginx":
        return False
    name = called[-1].function
    return name is None or (name.endswith("_filter") and name != "ngx_http_output_filter")


def _hang(server: Target, finding: Finding) -> list[Sighting]:
    """Nothing is repeated, since the worker is still where it hangs."""
    halts, master = Halts(), server.master()
    workers = procfs.children(master) or [master]
    stuck = progress.hung(lambda: progress.at_work(workers), _STILL_HUNG_SECONDS * server.scale)
    with Tracer(master, stuck, [LuaNames(server), halts]):
        stacks = dict.fromkeys(halts.where_stuck(pid, server.timeout) for pid in stuck)
    return [Sighting(Halt("hang", describe(places)), finding.ops, "worker", [finding]) for places in stacks if places]
