"""Finds the stacks of a trial's leaks, by repeating its operation under the ledgers.

A ledger notes each thing that nginx takes, with its stack, and strikes it off when it is given back. What is left are
the survivors. An origin whose survivors come from both halves of the run is piling things up, which a warm-up or a
cache that has filled does not.

The gauges have already said how fast the leak is, so the search knows when it is done: as soon as the origins' rates
add up to the gauges' (see accounts.py). A leak on every request takes eight operations that way. If the rates fall
short, a second leak may be hiding, and the search goes on. What it still cannot account for stays a finding without a
stack, so that accepting the origins that were found cannot excuse it.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

from proberlib.hunting.explain.accounts import Accounts, process_of
from proberlib.hunting.explain.traced_run import TracedRun
from proberlib.hunting.measure.sampler import GRACE_SECONDS, LAG_SECONDS, Sample, Sampler
from proberlib.hunting.operations.base import Operation
from proberlib.oracles.pending import time_to_last_timer
from proberlib.probe.gauges import WATCHED
from proberlib.probe.snapshot import NoSnapshot
from proberlib.trace.belongings import fold
from proberlib.trace.connections import CONNECTION, REQUEST, Connections
from proberlib.trace.frames import describe_caller
from proberlib.trace.growth import Accumulation, Holdings
from proberlib.trace.handle_ledgers import Descriptors, Files, Offspring, PendingTimers
from proberlib.trace.ledger import Ledger, Taking
from proberlib.trace.lua_compiler import InterpretedLua
from proberlib.trace.memory_ledgers import HeapBlocks, Mappings, Pools, Zones
from proberlib.trace.stack import Leak
from proberlib.trace.tracee import Watcher
from proberlib.verdict.causes import Sighting
from proberlib.verdict.findings import Finding, Incident
from proberlib.waiting import pause

# Causes before their effects: a thread also maps a stack, and a pool takes its blocks from the heap.
LEDGERS: tuple[type[Ledger], ...] = (
    Connections,
    Offspring,
    Descriptors,
    Files,
    PendingTimers,
    Pools,
    Zones,
    HeapBlocks,
    Mappings,
)
_FEWEST_REQUESTS, _FEWEST_RELOADS = 8, 2
_OPS_AMID_CRASHES = 60


class Found(NamedTuple):
    growth: Accumulation
    findings: list[Finding]
    """Those that it accounts for."""

    def moves(self, finding: Finding) -> bool:
        return finding in self.findings or finding.gauge in self.growth.moves

    def sighting(self, of_trial: Sequence[Finding]) -> Sighting:
        """It also accounts for those of the trial's incidents that such a leak ends in."""
        resource, latest = self.growth.origin.resource, self.growth.takings[-1]
        effects = set()
        if any(WATCHED[finding.gauge].runs_out for finding in self.findings):
            effects.add(Incident.EXHAUSTION)
        if resource in (CONNECTION, REQUEST):
            effects |= {Incident.OPEN_SOCKETS, Incident.RETIRING_WORKER}
        explained = [finding for finding in of_trial if finding in self.findings or finding.incident in effects]
        size = None if latest.size is None else self.growth.size
        leak = Leak(resource, describe_caller(latest.trail.places), self.growth.taken, size, latest.detail)
        if latest.handler:
            leak = leak._replace(handler=describe_caller(latest.handler.places))
        return Sighting(leak, self.growth.ops, process_of(self.growth), explained)


def has_a_ledger(finding: Finding) -> bool:
    return any(finding.gauge in ledger.gauges for ledger in LEDGERS)


class LeakSearch:
    def __init__(
        self,
        operation: Operation,
        findings: Sequence[Finding],
        happened: Collection[Incident] = (),
        watchers: Sequence[Watcher] = (),
    ) -> None:
        """`happened` are the incidents of the same trial. `watchers` go under the tracer beside the ledgers."""
        self._operation = operation
        self._server = operation.target
        self._findings = findings
        self._is_amid_crashes = Incident.CRASH in happened
        self._sampler = Sampler(self._server, (), "inventory")
        self._schedule = schedule = operation.schedule(len(self._server.snapshot(["pid"]).workers))

        gauges = {finding.gauge for finding in findings}
        if "connections_used" in gauges:
            # A request's heap blocks are what leads to the rest of its belongings.
            gauges.add("heap_chunks")
        ledgers = [kind() for kind in LEDGERS if gauges.intersection(kind.gauges)]
        self._run = TracedRun(
            operation, [*ledgers, *watchers, InterpretedLua()], {finding.process for finding in findings}
        )

        fewest = _FEWEST_RELOADS if schedule.replaces_workers else _FEWEST_REQUESTS
        longest_window = max(finding.ops for finding in findings)
        most = max(schedule.quiet, longest_window)
        if Incident.EXHAUSTION in happened:
            # It must end before the supply runs out again.
            most = max(fewest, longest_window * 7 // 8)
        self._accounts = Accounts(findings, [ledger.gauges for ledger in ledgers], fewest, schedule.quiet, most)

    def run(self) -> list[Found]:
        before = self._sampler.look(0)
        with self._run:
            growths = self._search()
            with self._run.lock:
                survivors = self._run.survivors()
                folded = fold(growths, survivors)
        hidden = self._partly_unseen(growths, survivors, before)
        found = []
        for whole, parts in folded:
            explained = [finding for finding in self._accounts.explained_by(parts) if finding not in hidden]
            if explained or hidden:
                found.append(Found(whole, explained))
        return found

    def _search(self) -> list[Accumulation]:
        run, accounts = self._run, self._accounts
        history, deaths = Holdings(), 0
        growths: list[Accumulation] = []
        most = accounts.most_ops + (_OPS_AMID_CRASHES if self._is_amid_crashes else 0)
        while run.ops < most:
            life = run.ops - history.ignored_ops
            if not run.advance(1 if self._is_amid_crashes else max(1, life // 8)):
                break
            if len(run.halts.deaths) > deaths:
                # What a worker held went with it, so the count begins again.
                history, deaths = Holdings(run.ops), len(run.halts.deaths)
                continue
            growths = self._growths(history)
            if run.ops - history.ignored_ops >= accounts.ops_needed(growths) or (growths and deaths and life >= 3):
                break
        if accounts.show_too_much(growths):
            self._let_timers_run()
            growths = self._growths(history)
        return accounts.convincing(growths)

    def _growths(self, history: Holdings) -> list[Accumulation]:
        with self._run.lock:
            growths = history.growths(self._run.survivors(), self._run.ops)
        return [growth for growth in growths if self._accounts.explained_by([growth])]

    def _let_timers_run(self) -> None:
        """More is held than the gauges saw. They waited for timers, which may give the rest back."""
        with suppress(NoSnapshot):
            workers, scale = self._server.snapshot(["timers"], "inventory").workers, self._server.scale
            pause(time_to_last_timer(workers, GRACE_SECONDS * scale) + LAG_SECONDS * scale)

    def _partly_unseen(
        self, growths: Sequence[Accumulation], survivors: Sequence[Taking], before: Sample
    ) -> list[Finding]:
        """The findings that may hold another leak beside those that were found."""
        accounts, ops = self._accounts, self._run.ops
        missing = {finding.key: accounts.unexplained_rate(finding, growths) for finding in self._findings}
        short = [one for one in self._findings if missing[one.key] > 0 and not accounts.add_up(one, growths)]
        if not short or self._is_amid_crashes:
            return []
        if ops < min(accounts.ops_needed(growths), accounts.most_ops):
            return short
        # Bytes that grew with no new blocks may be a buffer that doubles, and did not happen to just now.
        is_only_bytes = [finding.gauge for finding in short] == ["heap_bytes"]
        is_beyond_noise = missing[short[0].key] * short[0].ops > self._schedule.heap_bytes_noise
        if is_only_bytes and is_beyond_noise and self._operation.may_be_excused(self._schedule):
            return short

        # The trial's rate can include a cache that has filled since. So the gauge is read again, around the tracing.
        after = self._sampler.take(ops, before, self._operation.latency, patient=False)
        unseen = []
        for finding in short:
            grown = sum(after.values.get(finding.key, ())) - sum(before.values.get(finding.key, ()))
            in_master = finding.process == "master"
            seen = sum(one.moves.get(finding.gauge, 0) for one in survivors if one.process.is_master == in_master)
            if grown - seen > max(2, missing[finding.key] * ops / 2):
                unseen.append(finding)
        return unseen
