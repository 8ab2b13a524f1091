"""Repeats one operation on one server for the judge, and looks out for incidents meanwhile.

A trial only observes. It ends in one of three ways: the judge convicts some gauges, the judge acquits them all, or
something stops the operations first. Whichever it is, the result is one frozen Observation.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

from proberlib.errors import CheckFailed
from proberlib.hunting.measure import doubts, incidents, progress, suspects
from proberlib.hunting.measure.judge import Acquittal, Conviction, Judge
from proberlib.hunting.measure.log_watch import LogWatch
from proberlib.hunting.measure.sampler import Sample, Sampler
from proberlib.hunting.operations import statuses
from proberlib.hunting.operations.base import DoesNotApply, Misbehaved, Operation
from proberlib.hunting.operations.catalogue import PLAIN_OPERATIONS
from proberlib.hunting.options import SCRIPT_ERRORS
from proberlib.probe import procfs
from proberlib.probe.gauges import WATCHED
from proberlib.probe.snapshot import NoSnapshot, Snapshot
from proberlib.server.boot import OwnServer
from proberlib.server.reload import StillRetiring
from proberlib.verdict.doubts import Doubt, DoubtKind
from proberlib.verdict.findings import Finding, Incident, Key, Occurrence
from proberlib.verdict.observations import Claim, Observation, Quiet, Settled, Traffic

_OPS_AMID_CRASHES = 60
# Workers that wake less often than once in this many operations are not what the operation talks to.
_OPS_PER_AWAKENING = 50
# The share of the quiet stretch that has full TLS handshakes, once a plain request has spoken for the handshake itself.
_SHARE_OF_FULL_HANDSHAKES = 1 / 24


class _Stop(Exception):
    """The operations cannot go on, because of incidents or else for a reason that leaves doubt."""

    def __init__(self, *found: Occurrence | None, doubt: Doubt | None = None) -> None:
        self.found = [occurrence for occurrence in found if occurrence]
        self.doubt = doubt


class _Tally(NamedTuple):
    """What had been counted by the time of one sample."""

    ops: int
    statuses: Counter[int]
    errors: int


class Trial:
    """The judge's `Subject`. `familiar` gauges are known to leak in another trial. The caller closes the operation."""

    def __init__(self, operation: Operation, familiar: Collection[Key] = (), deadline: float | None = None) -> None:
        self._operation = operation
        self._familiar = familiar
        self._target, options = operation.target, operation.options
        self._began = time.monotonic()
        self._deadline = deadline or self._began + options.max_seconds * self._target.scale
        self._log = LogWatch(self._target.log_path(self._target.master()))
        self._sampler = Sampler(self._target, options.ignore, options.detail, operation.watches)
        self._start = self._sampler.look(0)
        self._most_timers = None
        if isinstance(self._target, OwnServer) and "timers" not in options.ignore:
            self._most_timers = incidents.most_lua_timers(self._target.conf)
        self._ops = 0
        self._judge: Judge | None = None
        self._replaces_workers = False
        self._is_thorough = False
        self._tallies = [_Tally(0, Counter(), 0)]

    def run(self) -> Observation:
        """Raises DoesNotApply."""
        try:
            return self._measure()
        except _Stop as stop:
            if stop.doubt:
                return self._observation([], [stop.doubt])
            return self._after_incidents(stop.found)
        except NoSnapshot as error:
            found = self._log.poll() or [Occurrence(Incident.CRASH, 1, [str(error)])]
            findings = [self._operation.label.occurrence(occurrence, self._ops) for occurrence in found]
            return self._observation(findings, [doubts.cut_short(found[0].incident, self._ops)])

    def _measure(self) -> Observation:
        operation = self._operation
        self._advance(1)
        schedule = operation.schedule(len(self._start.snapshot.workers))
        self._replaces_workers = schedule.replaces_workers
        self._is_thorough = operation.may_be_excused(schedule)
        origin = self.sample_after(schedule.warmup - self._ops, self._start, patient=False)
        judge = self._judge = Judge(schedule, origin, familiar=self._familiar, thorough=self._is_thorough)
        awakenings = self._awakenings()

        match judge.decide(self):
            case Conviction() as conviction:
                # The doubts matter only if the leak is excused.
                found, doubted = self._convict(conviction), self._review(operation.statuses, ())
                return self._observation(found, doubted, is_provisional=conviction.is_provisional)
            case Acquittal(quiet_since):
                woke = self._awakenings() - awakenings
                if not self._replaces_workers and woke * _OPS_PER_AWAKENING < judge.ops:
                    text = f"the workers woke {woke} times in {judge.ops} operations, which must miss nginx"
                    raise _Stop(doubt=Doubt(DoubtKind.MISSED, text))
                return self._acquit(judge, quiet_since, schedule.is_shortened)
            case _:
                raise _Stop(doubt=self._undecided("after"))

    def sample_after(self, more_ops: int, previous: Sample, *, patient: bool) -> Sample:
        self._resume_sessions_if_quiet()
        self._advance(more_ops)
        sample = self._sampler.take(self._ops, previous, self._operation.latency, patient=patient)
        self._stop_at_logged_incidents()
        self._tallies.append(_Tally(self._ops, self._operation.statuses.copy(), self._log.errors))
        if not self._replaces_workers and (found := self._unlogged_incident(previous.snapshot, sample.snapshot)):
            raise _Stop(found)
        return sample

    def _resume_sessions_if_quiet(self) -> None:
        """Full TLS handshakes are slow, so they go on only while they could be what makes a gauge grow.

        Thus a leak shows in them at its true rate, and a cache that they fill is full before they end. A rare leak in
        them needs a whole trial, which is that of the plain request.
        """
        operation, judge = self._operation, self._judge
        if operation.step.operation in PLAIN_OPERATIONS or not operation.options.are_plain_requests_clean:
            return
        if judge and operation.repeats_full_handshakes and judge.quiet_share >= _SHARE_OF_FULL_HANDSHAKES:
            operation.resume_sessions()

    def _stop_at_logged_incidents(self) -> None:
        if not self._operation.provokes_incidents and (found := self._log.poll()):
            raise _Stop(*found)

    def _unlogged_incident(self, before: Snapshot, after: Snapshot) -> Occurrence | None:
        for look in (incidents.lost_workers, incidents.full_descriptor_tables, incidents.full_zones):
            if found := look(before, after):
                return found
        if self._most_timers:
            return incidents.full_timer_tables(self._start.snapshot, after, self._most_timers)
        return None

    def _advance(self, more_ops: int) -> None:
        until = self._ops + more_ops
        while self._ops < until:
            if time.monotonic() > self._deadline:
                raise _Stop(doubt=self._undecided("when the time ran out (--max-seconds), after"))
            try:
                self._perform(until - self._ops)
            except progress.NoProcessorTime as error:
                raise _Stop(doubt=Doubt(DoubtKind.LIMIT, str(error))) from None
            self._stop_at_logged_incidents()

    def _perform(self, count: int) -> None:
        try:
            self._ops += self._operation.perform(count)
        except StillRetiring as error:
            self._ops += 1
            snapshot = self._target.snapshot(["timers", "connections_used"], "inventory")
            raise _Stop(incidents.retiring_workers(snapshot, str(error))) from None
        except DoesNotApply:
            # A worker that dies after each reply looks like one that closes its connections.
            self._stop_if_harmed([])
            raise
        except Misbehaved as error:
            self._ops += 1
            # A worker that dies leaves its client with a broken reply too.
            self._stop_if_harmed([])
            raise _Stop(error.occurrence) from None
        except progress.Hung as error:
            self._ops += 1
            self._stop_if_harmed(error.pids)
        except (OSError, CheckFailed) as error:
            self._ops += 1
            workers = [worker.pid for worker in self._start.snapshot.workers]
            self._stop_if_harmed(progress.hung(lambda: progress.at_work(workers), self._target.timeout))
            if self._operation.is_users_own:
                raise
            text = f"operation {self._ops} failed: {error}"
            if isinstance(error, TimeoutError):
                text += "; for a slow handler, raise PROBER_PROBE_TIMEOUT"
            raise _Stop(doubt=Doubt(DoubtKind.CUT_SHORT, text)) from None

    def _stop_if_harmed(self, hung_workers: Sequence[int]) -> None:
        if hung_workers:
            raise _Stop(incidents.hangs(hung_workers), *self._log.poll()) from None
        # A snapshot waits for the master to rest, and by then it has logged any death.
        self._target.snapshot(["pid"])
        self._stop_at_logged_incidents()

    def _convict(self, conviction: Conviction) -> list[Finding]:
        return suspects.convict(
            self._operation.label,
            conviction,
            reloads=self._replaces_workers,
            thorough=self._is_thorough,
            is_reported=not self._operation.only_seeks_suspects,
        )

    def growth_so_far(self) -> list[Finding]:
        """For a trial that was stopped: what had grown in its last two windows."""
        conviction = self._judge and self._judge.conviction(2)
        return self._convict(conviction) if conviction else []

    def _acquit(self, judge: Judge, quiet_since: int, is_shortened: bool) -> Observation:
        operation, workers = self._operation, len(self._start.snapshot.workers)
        settled = [Settled(key, one.growth, one.flat_since) for key, one in judge.series().items() if one.flat_since]
        before_quiet = [tally for tally in self._tallies if tally.ops <= judge.samples[0].ops + quiet_since][-1]
        # An operation such as `abort` learns its statuses only in the warm-up.
        lately = operation.statuses - before_quiet.statuses or operation.statuses
        doubted = self._review(lately, settled)
        if settled and self._began_to_log_errors(before_quiet):
            doubted.append(doubts.growth_until_errors(settled, self._log.last_error))

        quiet_ops = judge.ops - quiet_since
        telling_ops = quiet_ops * operation.share_that_counts()
        if lately:
            telling_ops = telling_ops * statuses.served(lately, operation.meant_statuses) / lately.total()
        # With no event in N tries, the rate is below 3/N at 95% confidence. Each worker counts by itself.
        one_in = max(1, int(telling_ops) // max(3, workers))
        watched = tuple(name for name in WATCHED if name not in self._sampler.not_measured)
        claims = [Claim(watched, operation.label.unit, one_in)]
        return self._observation([], doubted, Quiet(quiet_ops, claims, settled, is_shortened))

    def _began_to_log_errors(self, before_quiet: _Tally) -> bool:
        """Whether most operations of the quiet stretch logged an error, though the first ones logged fewer."""
        warmup, last = self._tallies[1], self._tallies[-1]
        at_first = warmup.errors / warmup.ops
        lately = (last.errors - before_quiet.errors) / max(1, last.ops - before_quiet.ops)
        return not self._operation.provokes_errors and lately - at_first >= 0.5

    def _review(self, lately: Counter[int], settled: Sequence[Settled]) -> list[Doubt]:
        operation, log = self._operation, self._log
        found = operation.review(lately, settled)
        if SCRIPT_ERRORS in operation.options.ignore or operation.step.workload.expects_script_errors:
            return found
        # An error that ends in a 500 is judged by that status, which the user may expect.
        unseen_errors = log.script_errors - operation.statuses[500]
        if log.startup_error:
            return [doubts.script_error_at_startup(log.startup_error), *found]
        if 2 * unseen_errors >= self._ops and not operation.provokes_errors:
            return [doubts.script_errors(log.first_script_error), *found]
        return [doubt._replace(quote=log.first_script_error) for doubt in found]

    def _awakenings(self) -> int:
        with suppress(procfs.Gone):
            return sum(procfs.status(worker.pid).switches for worker in self._start.snapshot.workers)
        return 0

    def _undecided(self, when: str) -> Doubt:
        text = f"no verdict {when} {self._ops} operations"
        series = self._judge.series() if self._judge else {}
        moving = [" ".join(key) for key, one in series.items() if one.flat_since == one.points[-1].ops > 0]
        if moving:
            text += f"; still growing: {', '.join(moving)}"
        return Doubt(DoubtKind.LIMIT, text)

    def _after_incidents(self, found: Sequence[Occurrence]) -> Observation:
        """An incident is often the end of a leak, or hides one. Name that too."""
        happened, label = {occurrence.incident for occurrence in found}, self._operation.label
        findings = [label.occurrence(occurrence, self._ops) for occurrence in found]
        # The user may accept the incident, and then nothing has been shown of what it kept from being measured.
        doubted = [doubts.cut_short(found[0].incident, self._ops)]
        growth = self.growth_so_far() if happened & {Incident.CRASH, Incident.EXHAUSTION} else []
        if growth and happened == {Incident.EXHAUSTION}:
            # This is the natural end of that leak, and the other gauges were judged beside it.
            doubted = []
        elif not growth and Incident.EXHAUSTION in happened:
            growth = self._growth_since_the_start()
        elif not growth and Incident.CRASH in happened and not (self._replaces_workers or self._operation.step.is_mix):
            growth = suspects.between_crashes(label, self._samples_amid_crashes())
        return self._observation([*growth, *findings], doubted)

    def _growth_since_the_start(self) -> list[Finding]:
        """With too few samples for the judge. What a worker's first requests always take is left out."""
        with suppress(NoSnapshot):
            last = self._sampler.look(self._ops)
            keys = {key for key in last.above(self._start) if not key.gauge.startswith(("heap", "cycle", "mapped"))}
            return self._convict(Conviction(frozenset(keys), self._start, last))
        return []

    def _samples_amid_crashes(self) -> list[Sample]:
        samples = [self._start]
        with suppress(NoSnapshot, TimeoutError, DoesNotApply, progress.NoProcessorTime):
            for ops in range(1, _OPS_AMID_CRASHES + 1):
                self._ops += 1
                with suppress(ConnectionError, Misbehaved):
                    self._operation.perform(1)
                samples.append(self._sampler.look(ops))
        return samples

    def _observation(
        self,
        findings: Sequence[Finding],
        doubted: Sequence[Doubt],
        quiet: Quiet | None = None,
        *,
        is_provisional: bool = False,
    ) -> Observation:
        operation = self._operation
        doubted = [*doubts.of_the_surroundings(self._target, operation.options), *doubted, *self._sampler.doubts()]
        served = statuses.served(operation.statuses, operation.meant_statuses)
        landings = operation.landings(reached_the_code=bool(findings))
        series = self._judge.series() if self._judge else {}
        return Observation(
            operation.label,
            self._ops,
            time.monotonic() - self._began,
            findings,
            doubted,
            is_provisional=is_provisional,
            left_out=operation.left_out(),
            traffic=Traffic(operation.step.workload.requests[0].path, operation.statuses.copy(), served, landings),
            quiet=quiet or Quiet(),
            series={key: [(point.ops, point.total) for point in one.points] for key, one in series.items()},
            not_measured=dict(self._sampler.not_measured),
            logged=list(self._log.other_severe),
        )
