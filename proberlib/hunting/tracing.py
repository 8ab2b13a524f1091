"""Explains a trial's findings with stacks, by repeating its operation under the tracer. Import this late."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress

from proberlib.errors import CheckFailed, ProberError
from proberlib.hunting import incidents, inner_leaks
from proberlib.hunting.causes import Traced
from proberlib.hunting.findings import Finding
from proberlib.hunting.leak_search import LEDGERS, Found, LeakSearch, perform, tracer_for
from proberlib.hunting.operations.base import Operation
from proberlib.hunting.operations.call import Call
from proberlib.probe import procfs
from proberlib.server.boot import OwnServer, boot
from proberlib.server.reload import reload
from proberlib.trace.connections import CONNECTION, REQUEST
from proberlib.trace.frames import describe, describe_caller
from proberlib.trace.halts import Halts
from proberlib.trace.stack import Halt, Leak, Untraceable
from proberlib.trace.tracer import Tracer

# The gauges whose growth ends in "exhaustion".
_BOUNDED = ("connections_used", "fds", "shm_bytes")
_log = logging.getLogger(__name__)


def explain(operation: Operation, findings: Sequence[Finding]) -> list[Traced]:
    """Call this while the convicted server still runs. Raises Untraceable."""
    if not isinstance(operation.target, OwnServer):
        raise Untraceable("only a server that this process started is ever traced")
    by_gauge = {finding.gauge: finding for finding in findings}
    with _sparing_the_verdict():
        if "hangs" in by_gauge:
            return _hang(operation.target, by_gauge["hangs"])
        traced = _leaks(operation, findings)
        for gauge, search in ("arena_kb", inner_leaks.arena), ("lua_bytes", inner_leaks.lua_lines):
            if (finding := by_gauge.get(gauge)) and finding.process == "worker":
                # On a young server Lua is not yet compiled, and an arena soon takes a block.
                with _afresh(operation, must=gauge == "lua_bytes") as again:
                    traced += search(again or operation, finding)
        traced += _crash(operation, by_gauge["crashes"]) if "crashes" in by_gauge else []
    if not traced and "heap_bytes" in by_gauge:
        raise Untraceable("no block grew often enough under the tracer, as when a buffer grows by doubling")
    return traced


@contextmanager
def _sparing_the_verdict() -> Iterator[None]:
    """The user's own operation may raise anything, and a convicted server may do anything."""
    try:
        yield
    except Untraceable:
        raise
    except Exception as error:
        _log.debug("tracing failed", exc_info=True)
        raise Untraceable(f"the traced run ended with {type(error).__name__}: {error}") from error


def _leaks(operation: Operation, findings: Sequence[Finding]) -> list[Traced]:
    gauges = {finding.gauge for finding in findings}
    leaks = [finding for finding in findings if any(finding.gauge in ledger.gauges for ledger in LEDGERS)]
    found = [] if not leaks or "exhaustion" in gauges else LeakSearch(operation, leaks, gauges).run()
    # What has run out cannot be taken again, and a buffer that doubles will not do so again soon.
    if unexplained := [finding for finding in leaks if not any(one.moves(finding) for one in found)]:
        with _afresh(operation, must="exhaustion" in gauges) as again:
            found += LeakSearch(again, unexplained, gauges).run() if again else []
    return [described(one, findings) for one in found]


@contextmanager
def _afresh(operation: Operation, *, must: bool) -> Iterator[Operation | None]:
    """The same operation on a new server. The user's own keeps its server, which gets new workers if it `must`."""
    server = operation.target
    with ExitStack() as opened:
        again = None
        if isinstance(server, OwnServer) and not isinstance(operation, Call):
            # A second server may be unable to start beside the first, as when the conf names a fixed port.
            with suppress(ProberError):
                fresh = opened.enter_context(boot(server.spec))
                again = opened.enter_context(closing(type(operation)(fresh, operation.step, operation.options)))
        if must and not again:
            with suppress(CheckFailed, ProberError):
                reload(server, drain=False)
                again = operation
        yield again


def described(found: Found, findings: Sequence[Finding]) -> Traced:
    site, latest = found.growth.site, found.growth.takings[-1]
    effects = ["exhaustion"] * any(finding.gauge in _BOUNDED for finding in found.findings)
    effects += ["open_sockets", "retiring_workers"] * (site.resource in (CONNECTION, REQUEST))
    explained = tuple(finding for finding in findings if finding in found.findings or finding.gauge in effects)
    size = None if latest.size is None else found.growth.size
    leak = Leak(site.resource, describe_caller(latest.trail.places), found.growth.taken, size, latest.detail)
    return Traced(leak, found.growth.ops, "master" if site.in_master else "worker", explained)


def _crash(operation: Operation, finding: Finding) -> list[Traced]:
    server = operation.target
    if procfs.is_alive(server.master()) and (traced := _crash_on(operation, finding)):
        return traced
    # It may have been the master that died, or the crash may need a young worker.
    with _afresh(operation, must=False) as again:
        return _crash_on(again, finding) if again else []


def _crash_on(operation: Operation, finding: Finding) -> list[Traced]:
    halts, ops, server = Halts(), 0, operation.target
    deadline = time.monotonic() + operation.options.max_seconds * server.scale
    with tracer_for(server, [halts]):
        while not halts.deaths and ops <= 3 * finding.ops and time.monotonic() < deadline:
            if not (done := perform(operation, 3 * finding.ops + 1 - ops)):
                break
            ops += done
    return [
        Traced(death.described(), ops, "master" if death.in_master else "worker", (finding,))
        for death in halts.deaths[:1]
    ]


def _hang(server: OwnServer, finding: Finding) -> list[Traced]:
    halts, master = Halts(), server.master()
    workers = procfs.children(master) or [master]
    stuck = [pid for pid in workers if incidents.stuck_workers([pid], 0.05 * server.scale)]
    with Tracer(master, stuck, [halts]):
        stacks = dict.fromkeys(halts.where_stuck(pid, server.timeout) for pid in stuck)
    return [Traced(Halt("hang", describe(places)), finding.ops, "worker", (finding,)) for places in stacks if places]
