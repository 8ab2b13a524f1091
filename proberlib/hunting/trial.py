"""Repeats one operation on one server for the judge, and looks out for incidents meanwhile."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Collection
from contextlib import suppress

from proberlib.errors import CheckFailed
from proberlib.hunting import incidents, statuses, suspects
from proberlib.hunting.findings import Finding, Key
from proberlib.hunting.incidents import Incident, LogWatch
from proberlib.hunting.judge import Acquittal, Conviction, Judge
from proberlib.hunting.operations.base import Operation
from proberlib.hunting.operations.call import Call
from proberlib.hunting.results import Settled, Trial
from proberlib.hunting.sampler import Sample, Sampler
from proberlib.probe import procfs
from proberlib.probe.snapshot import NoSnapshot
from proberlib.server.reload import StillRetiring

_OPS_AMID_CRASHES = 60
# Workers that wake less often than once in this many operations are not what the operation talks to.
_OPS_PER_AWAKENING = 50


class _Stop(Exception):
    """The operations cannot go on, because of incidents or else for a reason that leaves doubt."""

    def __init__(self, *found: Incident | None, doubt: str | None = None) -> None:
        self.found = [incident for incident in found if incident]
        self.doubt = doubt


def run_trial(operation: Operation, familiar: Collection[Key] = ()) -> Trial:
    """Raises DoesNotApply. The caller closes the operation."""
    return _TrialRun(operation, familiar).run()


def as_findings(trial: Trial, found: Collection[Incident]) -> list[Finding]:
    return [trial.finding(Key("worker", gauge), times, said, max(trial.ops, 1)) for gauge, times, said in found]


class _TrialRun:
    """The judge's `Subject`."""

    def __init__(self, operation: Operation, familiar: Collection[Key]) -> None:
        step, options = operation.step, operation.options
        self._operation = operation
        self._familiar = familiar
        self._may_accept = bool(options.accept) and not options.no_trace
        self._target = operation.target
        self._deadline = time.monotonic() + options.max_seconds * self._target.scale
        self._trial = Trial(
            step.operation, step.path, step.way, step.workload.path, operation.unit, statuses=operation.statuses
        )
        self._trial.statuses_of_parts, self._trial.places = (
            operation.statuses_of_parts,
            step.workload.places if step.path else (),
        )
        self._log = LogWatch(self._target.log_path(self._target.master()))
        self._sampler = Sampler(self._target, options.ignore, options.detail, operation.watches)
        self._start = self._sampler.look(0)
        self._judge: Judge | None = None
        self._replaces_workers = False
        self._statuses_by: dict[int, Counter[int]] = {}

    def run(self) -> Trial:
        trial, began = self._trial, time.monotonic()
        try:
            self._measure()
        except _Stop as stop:
            trial.doubt = stop.doubt
            self._after_incidents(stop.found)
        except NoSnapshot as error:
            trial.findings += as_findings(trial, self._log.poll() or [Incident("crashes", 1, [str(error)])])
        trial.doubt = trial.doubt or self._sampler.doubt()
        for key, series in (self._judge.series() if self._judge else {}).items():
            trial.series[key] = [(point.ops, point.total) for point in series.points]
        trial.not_measured, trial.logged = self._sampler.not_measured, self._log.other_severe
        trial.seconds = time.monotonic() - began
        return trial

    def _measure(self) -> None:
        self._advance(1)
        schedule = self._operation.schedule(len(self._start.snapshot.workers))
        self._replaces_workers = schedule.replaces_workers
        origin = self.sample_after(schedule.warmup - self._trial.ops, self._start, patient=False)
        judge = self._judge = Judge(schedule, origin, familiar=self._familiar, thorough=self._may_accept)
        awakenings = self._awakenings()
        match judge.decide(self):
            case Conviction() as conviction:
                self._convict(conviction)
                # It matters only if the leak is accepted.
                self._judge_statuses(self._trial.statuses)
            case Acquittal(quiet_since):
                woke = self._awakenings() - awakenings
                if not self._replaces_workers and woke * _OPS_PER_AWAKENING < judge.ops:
                    raise _Stop(doubt=f"the workers woke {woke} times in {judge.ops} operations, which must miss nginx")
                self._acquit(judge, quiet_since)
            case None:
                raise _Stop(doubt=self._undecided("after"))

    def sample_after(self, more_ops: int, previous: Sample, *, patient: bool) -> Sample:
        self._advance(more_ops)
        sample = self._sampler.take(self._trial.ops, previous, self._operation.latency, patient=patient)
        self._statuses_by[sample.ops] = self._trial.statuses.copy()
        found = self._log.poll()
        if not found and not self._replaces_workers:
            found = incidents.unlogged(previous.snapshot, sample.snapshot)
        if found:
            raise _Stop(*found)
        return sample

    def _advance(self, more_ops: int) -> None:
        until = self._trial.ops + more_ops
        while self._trial.ops < until:
            if time.monotonic() > self._deadline:
                raise _Stop(doubt=self._undecided("when the time ran out, after"))
            try:
                self._trial.ops += self._operation.perform(until - self._trial.ops)
            except StillRetiring as error:
                self._trial.ops += 1
                snapshot = self._target.snapshot(["timers", "connections_used"], "inventory")
                raise _Stop(incidents.retiring_workers(snapshot, str(error))) from None
            except (OSError, CheckFailed) as error:
                self._explain_failure(error)
                raise
            if found := self._log.poll():
                raise _Stop(*found)

    def _explain_failure(self, error: Exception) -> None:
        """Returns only for an error of the user's own operation that nothing in the server accounts for."""
        self._trial.ops += 1
        workers = [worker.pid for worker in self._start.snapshot.workers]
        stuck = incidents.stuck_workers(workers, 0.5 * self._target.scale)
        if not stuck:
            # A snapshot waits for the master to rest, and by then it has logged any death.
            self._target.snapshot(["pid"])
        if stuck or self._log.poll():
            raise _Stop(stuck, *self._log.poll()) from None
        if not isinstance(self._operation, Call):
            hint = "; for a slow handler, raise PROBER_PROBE_TIMEOUT" if isinstance(error, TimeoutError) else ""
            raise _Stop(doubt=f"operation {self._trial.ops} failed: {error}{hint}") from None

    def _convict(self, conviction: Conviction) -> None:
        keys, first, last, self._trial.is_provisional = conviction
        self._trial.findings += suspects.convict(
            self._trial,
            keys,
            first,
            last,
            reloads=self._replaces_workers,
            thorough=self._may_accept,
        )

    def _acquit(self, judge: Judge, quiet_since: int) -> None:
        trial = self._trial
        trial.quiet_ops = judge.ops - quiet_since
        trial.settled = [Settled(key, s.growth, s.flat_since) for key, s in judge.series().items() if s.flat_since]
        quiet_from = max(ops for ops in self._statuses_by if ops <= judge.samples[0].ops + quiet_since)
        # An operation such as `abort` learns its statuses only in the warm-up.
        share_served = self._judge_statuses(trial.statuses - self._statuses_by[quiet_from] or trial.statuses)
        # With no event in N tries, the rate is below 3/N at 95% confidence. Each worker counts by itself.
        trial.rules_out_one_in = max(
            1, int(trial.quiet_ops * share_served) // max(3, len(self._start.snapshot.workers))
        )

    def _judge_statuses(self, decisive: Counter[int]) -> float:
        """Doubt the trial if most of its requests, or most of the `decisive` ones, were refused.

        Return the share of those that was served.
        """
        trial, operation = self._trial, self._operation
        expected = {*operation.options.expect_status, *operation.step.workload.expected, *operation.expected}
        trial.served = statuses.served(trial.statuses, expected)
        trial.doubt = statuses.refusal(trial.statuses, expected) or statuses.refusal(decisive, expected)
        if trial.doubt and operation.step.workload.is_guessed:
            trial.unexercised = f"it answered {trial.statuses_seen}"
        operation.review(trial)
        return statuses.served(decisive, expected) / decisive.total() if decisive else 1

    def _awakenings(self) -> int:
        with suppress(procfs.Gone):
            return sum(procfs.status(worker.pid).switches for worker in self._start.snapshot.workers)
        return 0

    def _undecided(self, when: str) -> str:
        series = self._judge.series() if self._judge else {}
        moving = [
            f"{key.process} {key.gauge}" for key, one in series.items() if one.flat_since == one.points[-1].ops > 0
        ]
        return f"no verdict {when} {self._trial.ops} operations" + (
            f"; still growing: {', '.join(moving)}" if moving else ""
        )

    def _after_incidents(self, found: list[Incident]) -> None:
        """An incident is often the end of a leak, or hides one. Name that too."""
        gauges = {incident.gauge for incident in found}
        incident_findings = as_findings(self._trial, found)
        if gauges & {"crashes", "exhaustion"} and self._judge and (conviction := self._judge.conviction(2)):
            self._convict(conviction)
        elif "exhaustion" in gauges:
            with suppress(NoSnapshot):
                first, last = self._start, self._sampler.look(self._trial.ops)
                keys = {key for key in last.above(first) if not key.gauge.startswith(("heap", "cycle", "mapped"))}
                self._convict(Conviction(frozenset(keys), first, last))
        elif "crashes" in gauges and not self._replaces_workers:
            self._trial.findings += suspects.between_crashes(self._trial, self._samples_amid_crashes())
        self._trial.findings += incident_findings

    def _samples_amid_crashes(self) -> list[Sample]:
        samples = [self._start]
        with suppress(NoSnapshot, TimeoutError):
            for ops in range(1, _OPS_AMID_CRASHES + 1):
                self._trial.ops += 1
                with suppress(ConnectionError):
                    self._operation.perform(1)
                samples.append(self._sampler.look(ops))
        return samples
