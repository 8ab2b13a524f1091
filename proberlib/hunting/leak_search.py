"""Repeats an operation under the ledgers until they account for the growth that the gauges saw, and no longer."""

from __future__ import annotations

import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

from proberlib.errors import CheckFailed
from proberlib.hunting.findings import Finding, Key
from proberlib.hunting.operations.base import Operation
from proberlib.hunting.sampler import GRACE_SECONDS, Sample, Sampler
from proberlib.hunting.schedule import QUIET_OPS
from proberlib.oracles.pending import time_to_last_timer
from proberlib.probe import procfs
from proberlib.probe.snapshot import NoSnapshot
from proberlib.server.target import Target
from proberlib.trace.belongings import fold
from proberlib.trace.connections import Connections
from proberlib.trace.growth import Accumulation, Holdings
from proberlib.trace.halts import Halts
from proberlib.trace.handle_ledgers import Descriptors, Files, Offspring, PendingTimers
from proberlib.trace.ledger import Ledger, Taking
from proberlib.trace.memory_ledgers import HeapBlocks, Mappings, Pools, Zones
from proberlib.trace.tracee import Watcher
from proberlib.trace.tracer import Tracer
from proberlib.waiting import pause, wait_until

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
_AWAITED_OPS = 32
# Beside a leak of large blocks, one of this many bytes must still be noticed.
_COARSEST = 8


class Found(NamedTuple):
    growth: Accumulation
    findings: list[Finding]

    def moves(self, finding: Finding) -> bool:
        return finding in self.findings or finding.gauge in self.growth.moves


def tracer_for(
    server: Target, watchers: Sequence[Watcher], processes: Collection[str] = ("worker", "master")
) -> Tracer:
    master = server.master()
    snapshot = server.snapshot(["pid"])
    workers = [worker.pid for worker in snapshot.workers] if "worker" in processes else []
    return Tracer(master, workers, watchers, watch_master="master" in processes)


def perform(operation: Operation, count: int) -> int:
    """The number of operations done, or 0 if the server can do no more. The trial has already told of that."""
    try:
        return operation.perform(count)
    except ConnectionError:
        return int(procfs.is_alive(operation.target.master()))
    except (OSError, CheckFailed, NoSnapshot):
        return 0


class LeakSearch:
    def __init__(self, operation: Operation, findings: Sequence[Finding], all_gauges: Collection[str]) -> None:
        """`all_gauges` are those of all the trial's findings, incidents included."""
        self._operation = operation
        self._server = operation.target
        self._findings = findings
        gauges = {finding.gauge for finding in findings}
        # A request's heap blocks are what leads to the rest of its belongings.
        gauges |= {"heap_chunks"} if "connections_used" in gauges else set()
        self._ledgers = [kind() for kind in LEDGERS if gauges.intersection(kind.gauges)]
        self._halts = Halts()
        watchers = [*operation.watchers(), *self._ledgers, self._halts]
        self._tracer = tracer_for(self._server, watchers, {finding.process for finding in findings})
        self._deadline = time.monotonic() + operation.options.max_seconds * self._server.scale
        self._sampler = Sampler(self._server, (), "inventory")
        self._ops = 0

        schedule = operation.schedule(len(self._server.snapshot(["pid"]).workers))
        self._fewest = _FEWEST_RELOADS if schedule.replaces_workers else _FEWEST_REQUESTS
        self._thorough, self._heap_bytes_noise = schedule.quiet, schedule.heap_bytes_noise
        self._most = max(self._thorough, *(finding.ops for finding in findings))
        self._amid_crashes = "crashes" in all_gauges
        if "exhaustion" in all_gauges:
            self._most = max(self._fewest, max(finding.ops for finding in findings) * 7 // 8)

    def run(self) -> list[Found]:
        before = self._sampler.look(0)
        with self._tracer:
            growths = self._search()
            with self._tracer.lock:
                survivors = self._survivors()
                folded = fold(growths, survivors)
        doubtful = [finding for finding in self._findings if not self._adds_up(finding, growths)]
        hidden = self._partly_unseen(doubtful, growths, survivors, before)
        found = [
            Found(whole, [one for one in self._explained_by(parts) if one not in hidden]) for whole, parts in folded
        ]
        return [one for one in found if one.findings or hidden]

    def _partly_unseen(
        self, findings: Sequence[Finding], growths: Sequence[Accumulation], survivors: Sequence[Taking], before: Sample
    ) -> list[Finding]:
        """Those that may hold a leak beside the ones found, so that accepting these must not excuse them.

        A trial's rate can include a cache that has filled since. So the gauge is read again, around the tracing.
        """
        short = [finding for finding in findings if self._unexplained(finding, growths) > 0]
        if not short or self._amid_crashes:
            return []
        if self._ops < min(self._ops_needed(growths), self._most):
            return short
        # Bytes that grew with no new blocks may be a buffer that doubles, and did not happen to just now.
        if (
            self._operation.options.accept
            and [finding.gauge for finding in short] == ["heap_bytes"]
            and self._unexplained(short[0], growths) * short[0].ops > self._heap_bytes_noise
        ):
            return short
        after = self._sampler.take(self._ops, before, self._operation.latency, patient=False)

        def is_unseen(finding: Finding) -> bool:
            key, in_master = Key(finding.process, finding.gauge), finding.process == "master"
            grown = sum(after.values.get(key, ())) - sum(before.values.get(key, ()))
            seen = sum(one.moves.get(finding.gauge, 0) for one in survivors if one.process.is_master == in_master)
            return grown - seen > max(2, self._unexplained(finding, growths) * self._ops / 2)

        return list(filter(is_unseen, short))

    def _search(self) -> list[Accumulation]:
        history, deaths, growths = Holdings(), 0, list[Accumulation]()
        while self._ops < self._most + _OPS_AMID_CRASHES * self._amid_crashes:
            life = self._ops - history.origin
            if not self._advance(1 if self._amid_crashes else max(1, life // 8)):
                break
            if len(self._halts.deaths) > deaths:
                # What a worker held went with it, so the count begins again.
                history, deaths = Holdings(self._ops), len(self._halts.deaths)
                continue
            growths = self._growths(history)
            if self._ops - history.origin >= self._ops_needed(growths) or (growths and deaths and life >= 3):
                break
        if any(self._unexplained(finding, growths) < -finding.per_op / 4 for finding in self._findings):
            self._let_timers_run()
            growths = self._growths(history)
        # Two survivors could be a coincidence, unless their rate is the gauge's.
        is_exact = all(self._is_exact(finding, growths) for finding in self._findings)
        return [growth for growth in growths if is_exact or growth.occasions > 2] or growths

    def _advance(self, count: int) -> bool:
        until = self._ops + count
        while self._ops < until:
            for ledger in self._ledgers:
                ledger.op = self._ops + 1
            if time.monotonic() > self._deadline or not (done := perform(self._operation, until - self._ops)):
                return False
            self._ops += done
            # What a worker does after its reply belongs to the same operation. Later on, one more or less is no matter.
            if self._ops < _AWAITED_OPS or self._ops >= until:
                wait_until(self._tracer.is_at_rest, self._server.timeout, interval=0.0001)
        return True

    def _survivors(self) -> list[Taking]:
        return [taking for ledger in self._ledgers for taking in ledger.survivors()]

    def _growths(self, history: Holdings) -> list[Accumulation]:
        with self._tracer.lock:
            return [growth for growth in history.growths(self._survivors(), self._ops) if self._explained_by([growth])]

    def _let_timers_run(self) -> None:
        """More is held than the gauges saw. They waited for timers, which may give the rest back."""
        with suppress(NoSnapshot):
            workers = self._server.snapshot(["timers"], "inventory").workers
            pause(time_to_last_timer(workers, GRACE_SECONDS * self._server.scale) + 0.03 * self._server.scale)

    def _explained_by(self, growths: Sequence[Accumulation]) -> list[Finding]:
        """A trial leaves out a gauge that seems the effect of another, so a leak may move none of those found."""
        process = "master" if growths[0].site.in_master else "worker"
        moved = {gauge for growth in growths for gauge in growth.moves}
        akin = {gauge for ledger in self._ledgers if moved.intersection(ledger.gauges) for gauge in ledger.gauges}
        findings = [finding for finding in self._findings if finding.process == process]
        return [one for one in findings if one.gauge in moved] or [one for one in findings if one.gauge in akin]

    def _moving(self, finding: Finding, growths: Sequence[Accumulation]) -> list[Accumulation]:
        return [
            one for one in growths if one.moves[finding.gauge] and one.site.in_master == (finding.process == "master")
        ]

    def _unexplained(self, finding: Finding, growths: Sequence[Accumulation]) -> float:
        """The part of the finding's rate that the ledgers do not show. Negative if they show more."""
        return finding.per_op - sum(one.moves[finding.gauge] / one.ops for one in self._moving(finding, growths))

    def _adds_up(self, finding: Finding, growths: Sequence[Accumulation]) -> bool:
        """Whether the rates leave no room for another leak that a hunt could convict."""
        moving = self._moving(finding, growths)
        # A leak on every Nth operation may fall once more or less within the trial's window.
        slack = sum(one.moves[finding.gauge] / one.ops * ((one.period or 1) - 1) for one in moving)
        smallest = min((taking.moves.get(finding.gauge, 0) for one in moving for taking in one.takings[:1]), default=0)
        slack += 0.5 + min(smallest, _COARSEST) * finding.ops / max(self._thorough, QUIET_OPS)
        return bool(moving) and abs(self._unexplained(finding, growths)) * finding.ops <= slack

    def _is_exact(self, finding: Finding, growths: Sequence[Accumulation]) -> bool:
        return all(one.period for one in self._moving(finding, growths)) and self._adds_up(finding, growths)

    def _ops_needed(self, growths: Sequence[Accumulation]) -> int:
        needed = self._fewest
        for finding in self._findings:
            if not self._is_exact(finding, growths):
                # With rates that are near, look as far as a clean verdict does. Otherwise a cache may yet fill.
                is_near = abs(self._unexplained(finding, growths)) < finding.per_op / 2
                needed = max(needed, self._thorough if is_near else self._most)
        return needed
