"""Runs cases, step by step, and prints their TAP. That holds no timing, so two runs can be compared with diff."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import BinaryIO, NamedTuple

from proberlib import tap
from proberlib.errors import CheckFailed, UsageError
from proberlib.oracles.growth import unreadable
from proberlib.oracles.pending import await_short_timers
from proberlib.probe import document, gauges
from proberlib.probe.snapshot import NoSnapshot, OutsideSource, Snapshot
from proberlib.rules import leaks, shared_state
from proberlib.rules.comparisons import probe_failure
from proberlib.rules.expectations import log_failures
from proberlib.rules.model import Case, CaseResult, Fanout
from proberlib.rules.snapshots import StrictProbeSource, paths_of, pids_of
from proberlib.rules.wire import Wire, failing_as
from proberlib.server.error_log import LogCursor
from proberlib.text import printable
from proberlib.traffic.connection import Endpoint
from proberlib.traffic.dial import fetch
from proberlib.traffic.held import HeldConnections


class RunOptions(NamedTuple):
    endpoint: Endpoint
    timeout: float
    probe_uri: str = document.PROBE_URI
    error_log: str | None = None
    outside: OutsideSource | None = None
    timeout_scale: int = 1
    verbose: bool = False


def run_cases(cases: Sequence[Case], options: RunOptions, stdout: BinaryIO, stderr: BinaryIO) -> int:
    """Returns how many cases failed, `xfail` cases aside."""
    runner = Runner(cases, options)
    _write(stdout, [tap.plan(len(cases))])
    failed = 0
    for number, case in enumerate(cases, 1):
        result = runner.run(case)
        if result.failed and case.xfail is None:
            failed += 1
        line = tap.result(not result.failed, number, case.name, todo=case.xfail, verbatim=True)
        _write(stdout, [*tap.comments(*map(printable, result.diagnostics)), line])
        _write(stderr, tap.comments(*result.evidence, indent=2))
    if failed:
        _write(stdout, tap.comments(f"{failed} of {len(cases)} cases failed"))
    return failed


def _write(stream: BinaryIO, lines: Iterable[str]) -> None:
    """As bytes, so that a name comes out as it was written, whatever its encoding and the locale."""
    stream.write("".join(f"{line}\n" for line in lines).encode(errors="surrogateescape"))
    stream.flush()


class Runner:
    def __init__(self, cases: Sequence[Case], options: RunOptions) -> None:
        """Takes the origin snapshot if any case needs one. Raises NoSnapshot."""
        self._options = options
        self._source = StrictProbeSource(options.endpoint, options.timeout, options.outside, uri=options.probe_uri)
        paths = paths_of(comparison for case in cases for comparison in case.baselines)
        try:
            if "timers" in paths:
                await_short_timers(options.outside)
            self._origin = self._source.snapshot(paths, "inventory") if paths else Snapshot([])
        except NoSnapshot as error:
            raise NoSnapshot(f"no origin snapshot for probe_baseline: {error}") from None
        self._may_have_exited: set[int] = set()
        """Workers last seen in a case with `pid_may_change`."""

    def run(self, case: Case) -> CaseResult:
        result = CaseResult(verbose=self._options.verbose)
        try:
            self._run_steps(case, result)
        except CheckFailed as error:
            result.fail(str(error))
        except NoSnapshot as error:
            result.fail(f"no snapshot: {error}")
        if result.failed and case.hint:
            result.fail(f"note: {case.hint}")
        return result

    def _run_steps(self, case: Case, result: CaseResult) -> None:
        if not case.exchanges[0].length:
            raise CheckFailed("this case sends nothing; it needs a send line")
        if case.log_checks and not self._options.error_log:
            raise CheckFailed("this case judges the error log; name it with -e or PROBER_ERROR_LOG")
        log = LogCursor(self._options.error_log or "")
        if case.fault:
            self._arm(case)
        before = self._source.snapshot(paths_of(case.deltas), "inventory" if case.deltas else "numbers")
        if case.pid_may_change:
            self._may_have_exited |= pids_of(before)
        else:
            self._may_have_exited -= pids_of(before)

        self._send(case, result)
        if case.fanout and case.invariants:
            self._quiesce(case)
            result.fail_each(shared_state.invariant_failures(self._source, case.invariants, case.fanout.legs))
        self._probe(case, result)
        self._judge_pid(case, before, result)
        if case.deltas or case.baselines:
            self._judge_growth(case, before, result)
        if case.log_checks:
            result.fail_each(log_failures(log, case.log_checks))

    def _arm(self, case: Case) -> None:
        options, step = self._options, f"arming the fault {case.fault}"
        try:
            with failing_as(step):
                uri = f"{options.probe_uri}?{case.fault}"
                response = fetch(options.endpoint, uri, options.timeout, source=case.source)
        except UsageError as error:
            raise CheckFailed(f"{step} failed: {error}") from None
        if response.status != 200:
            raise CheckFailed(f"{step} failed: the probe answered {response.status}")
        # A module may answer an arming request with anything it likes.
        with suppress(NoSnapshot):
            if document.is_stub(document.parse(response.body)):
                raise CheckFailed(f"{step} failed: only a module's own probe can, and this server has none")

    def _send(self, case: Case, result: CaseResult) -> None:
        wire = Wire(case, self._options.endpoint, self._options.timeout, result)
        if case.has_blocks:
            wire.blocks()
        elif case.concurrent:
            wire.concurrent()
        elif case.fanout:
            self._fan_out(wire, case.fanout, result)
        else:
            wire.single()

    def _fan_out(self, wire: Wire, fanout: Fanout, result: CaseResult) -> None:
        legs, pids = fanout.legs, set()
        for leg in range(1, legs + 1):
            wire.single(f"fanout leg {leg}/{legs}: ")
            pids.add(self._source.ask()[1].pid)
        if len(pids) < fanout.min_workers:
            result.fail(
                f"fanout coverage: {legs} of {legs} responses came from {len(pids)} distinct "
                f"worker{'' if len(pids) == 1 else 's'}, need >= {fanout.min_workers} "
                "(`listen ... reuseport` spreads connections over the workers)"
            )

    def _quiesce(self, case: Case) -> None:
        if case.quiesce:
            if case.quiesce.path == "timers":
                await_short_timers(self._options.outside)
            shared_state.quiesce(self._source, case.quiesce)

    def _probe(self, case: Case, result: CaseResult) -> None:
        with HeldConnections(self._options.endpoint, self._options.timeout) as held:
            for number in range(1, case.open_conns + 1):
                with failing_as(f"open_conns: connection {number} of {case.open_conns}"):
                    held.open(source=case.source)
            if not case.invariants:
                self._quiesce(case)
            if not case.probes:
                return
            worker = self._source.snapshot(paths_of(case.probes)).answering
        result.fail_each(filter(None, (probe_failure(worker, probe) for probe in case.probes)))

    def _judge_pid(self, case: Case, before: Snapshot, result: CaseResult) -> None:
        """nginx replaces a crashed worker at once, so without this a crash would pass."""
        after = self._source.snapshot([])
        key = "ppid" if case.pid_may_change else "pid"
        try:
            old, new = before.answering.number(key), after.answering.number(key)
        except CheckFailed as error:
            result.fail(f"{key}: {error}")
            return
        if old != new and case.pid_may_change:
            result.fail(f"ppid changed from {old} to {new}: the master was replaced")
        elif old != new:
            result.fail(
                f"pid changed from {old} to {new}: the worker died or was replaced "
                "(with several workers or a reload, the case needs pid_may_change)"
            )

    def _judge_growth(self, case: Case, before: Snapshot, result: CaseResult) -> None:
        excused = case.pid_may_change or pids_of(self._origin) <= self._may_have_exited
        references = [
            leaks.Reference("delta", case.deltas, before, case.pid_may_change),
            leaks.Reference("probe_baseline", case.baselines, self._origin, excused),
        ]
        for reference in references:
            judges_every_gauge = any(one.path == gauges.EVERY for one in reference.comparisons)
            if judges_every_gauge and (unread := unreadable(reference.snapshot)):
                result.evidence.append(f"{reference.directive} * leaves out {', '.join(unread)}")
        tries = leaks.SETTLE_TRIES * self._options.timeout_scale
        if failure := leaks.lasting_failure(self._source, references, tries):
            result.fail(f"{failure.text} (after {tries} tries)")
            result.evidence += failure.evidence()
