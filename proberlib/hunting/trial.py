"""Repeats one operation on one server until it is clear whether it leaks."""

from __future__ import annotations

import time
from collections.abc import Collection
from contextlib import suppress

from proberlib.errors import CheckFailed
from proberlib.hunting import incidents, suspects
from proberlib.hunting.findings import Finding, Key, Settled, Trial
from proberlib.hunting.incidents import Incident, LogWatch
from proberlib.hunting.operations import Call, Operation
from proberlib.hunting.pace import Effort, Pace
from proberlib.hunting.sampler import Sample, Sampler
from proberlib.hunting.series import WINDOWS, Point, Series
from proberlib.probe import procfs
from proberlib.probe.snapshot import Detail, NoSnapshot
from proberlib.server.reload import StillRetiring

# Growth of this size is convicted at once, before it takes the machine down.
_RUNAWAY = {"heap_bytes": 256 << 20, "cycle_used": 256 << 20, "mapped_kb": 256 << 10, "threads": 500}
_OPS_AMID_CRASHES = 60


class _Stop(Exception):
    """The operations cannot go on, because of incidents or else for a reason that leaves doubt."""

    def __init__(self, *found: Incident | None, doubt: str | None = None) -> None:
        self.found = [incident for incident in found if incident]
        self.doubt = doubt


def run_trial(operation: Operation, effort: Effort, ignore: Collection[str], detail: Detail) -> Trial:
    try:
        return _Hunter(operation, effort, Sampler(operation.target, ignore, detail)).run()
    finally:
        operation.close()


def as_findings(trial: Trial, found: Collection[Incident]) -> list[Finding]:
    ops = max(trial.ops, 1)
    return [
        Finding(trial.operation, "worker", gauge, round(n / ops, 6), said, ops, trial.path) for gauge, n, said in found
    ]


class _Hunter:
    def __init__(self, operation: Operation, effort: Effort, sampler: Sampler) -> None:
        self._operation = operation
        self._target = operation.target
        self._effort = effort
        self._sampler = sampler
        self._trial = Trial(operation.name, operation.path, statuses=operation.statuses)
        self._log = LogWatch(self._target.log_path(self._target.master()))
        self._began = time.monotonic()
        self._start = sampler.look(0)
        self._pace = Pace.for_requests(effort, len(self._start.snapshot.workers))
        self._reloads = False
        self._samples: list[Sample] = []
        self._done = 0
        self._patient = False

    def run(self) -> Trial:
        trial = self._trial
        try:
            self._warm_up()
            self._measure()
        except _Stop as stop:
            trial.doubt = stop.doubt
            self._after_incidents(stop.found)
        except NoSnapshot as error:
            trial.findings += as_findings(trial, self._log.poll() or [Incident("crashes", 1, [str(error)])])
        trial.doubt = trial.doubt or (self._sampler.blind and f"nginx's memory cannot be read: {self._sampler.blind}")
        trial.series = {key: [(p.ops, p.total) for p in series.points] for key, series in self._series().items()}
        trial.not_measured, trial.logged = self._sampler.not_measured, self._log.other_severe
        trial.seconds = time.monotonic() - self._began
        return trial

    def _warm_up(self) -> None:
        self._advance(1)
        now = self._sampler.look(0).snapshot
        with suppress(CheckFailed):
            self._reloads = now.number("config_generation") != self._start.snapshot.number("config_generation")
        if self._reloads or self._operation.name == "reload":
            self._reloads, self._pace = True, Pace.for_reloads(self._effort)
        self._advance(self._pace.warmup)
        self._done = 0
        self._samples = [self._sample(self._start)]

    def _measure(self) -> None:
        awakenings = self._awakenings()
        for checkpoint in self._pace.checkpoints():
            if checkpoint <= self._done:
                continue
            self._advance(checkpoint)
            self._samples.append(self._sample(self._samples[-1]))
            series = self._series()
            if all(one.is_quiet(self._pace.quiet, self._pace.horizon) for one in series.values()):
                self._acquit(series, self._awakenings() - awakenings)
                return
            runaway = any(
                one.growth > _RUNAWAY.get(key.gauge, one.growth) and one.persists(2) for key, one in series.items()
            )
            if runaway:
                self._convict(self._persisting(2), 2)
                return
            if self._done >= self._pace.horizon and self._persisting():
                if not self._patient and self._was_only_waiting_for_a_sweep():
                    self._measure()
                    return
                if confirmed := self._confirmed(self._persisting()):
                    self._convict(confirmed)
                    return
        raise _Stop(doubt=self._undecided(f"after {self._done} operations"))

    def _advance(self, until: int) -> None:
        while self._done < until:
            if time.monotonic() - self._began > self._effort.max_seconds * self._target.scale:
                raise _Stop(doubt=self._undecided(f"when the time ran out, after {self._done} operations"))
            try:
                count = self._operation.perform(until - self._done)
            except StillRetiring as error:
                self._trial.ops += 1
                snapshot = self._target.snapshot(["timers", "connections_used"], "inventory")
                raise _Stop(incidents.retiring_workers(snapshot, str(error))) from None
            except (OSError, CheckFailed) as error:
                self._explain_failure(error)
                raise
            self._done += count
            self._trial.ops += count
            if found := self._log.poll():
                raise _Stop(*found)

    def _explain_failure(self, error: Exception) -> None:
        """Returns only for an error of the user's own operation that nothing in the server accounts for."""
        self._trial.ops += 1
        workers = [worker.pid for worker in self._start.snapshot.workers]
        stuck = incidents.stuck_workers(workers, 0.5 * self._target.scale)
        if not stuck:
            # Once the master rests again, it has logged any death.
            self._target.snapshot(["pid"])
        if stuck or self._log.poll():
            raise _Stop(stuck, *self._log.poll()) from None
        if not isinstance(self._operation, Call):
            hint = "; for a slow handler, raise PROBER_PROBE_TIMEOUT" if isinstance(error, TimeoutError) else ""
            raise _Stop(doubt=f"operation {self._trial.ops} failed: {error}{hint}") from None

    def _sample(self, previous: Sample, *, patient: bool = False) -> Sample:
        sample = self._sampler.take(self._done, previous, self._operation.latency, patient=patient or self._patient)
        found = self._log.poll()
        if not found and not self._reloads:
            found = incidents.unlogged(previous.snapshot, sample.snapshot)
        if found:
            raise _Stop(*found)
        return sample

    def _series(self) -> dict[Key, Series]:
        def points(key: Key) -> list[Point]:
            # Across reloads there is no "same worker" to follow.
            values = [(sum(s.values[key]),) if self._reloads else s.values[key] for s in self._samples]
            return [Point(sample.ops, value) for sample, value in zip(self._samples, values, strict=True)]

        keys = [key for key in self._start.values if self._samples and all(key in s.values for s in self._samples)]
        return {key: Series(points(key), self._pace.heap_bytes_noise * (key.gauge == "heap_bytes")) for key in keys}

    def _persisting(self, windows: int = WINDOWS) -> set[Key]:
        return {key for key, series in self._series().items() if series.persists(windows)}

    def _was_only_waiting_for_a_sweep(self) -> bool:
        """If a timer freed a suspect, every sample so far was too early. Start again, and wait each time."""
        rested = self._sample(self._samples[-2], patient=True)
        if self._samples[-1].above(rested) & self._persisting():
            self._patient, self._done, self._samples = True, 0, [rested._replace(ops=0)]
        return self._patient

    def _confirmed(self, keys: set[Key]) -> set[Key]:
        """The suspects that still grow, unlike a cache that filled somewhere within the last window."""
        last, extra, grown = self._samples[-1], 1 if self._reloads else 10, set[Key]()
        # A buffer that doubles may not move again soon, but no cache is given this long.
        if last.ops >= 4 * self._pace.horizon:
            return keys
        while grown != keys and self._done - last.ops < self._pace.quiet:
            self._advance(last.ops + min(extra, self._pace.quiet))
            grown, extra = keys & self._sample(last).above(last), extra * 4
        return grown

    def _convict(self, keys: set[Key], windows: int = WINDOWS) -> None:
        first, last = self._samples[-1 - windows], self._samples[-1]
        self._trial.findings += suspects.convict(self._trial, keys, first, last, reloads=self._reloads)

    def _acquit(self, series: dict[Key, Series], awakenings: int) -> None:
        trial = self._trial
        if not self._reloads and awakenings * 50 < self._done:
            raise _Stop(doubt=f"the workers woke {awakenings} times in {self._done} operations, which must miss nginx")
        flat = [self._done - one.flat_since for one in series.values()]
        trial.quiet_ops = max(min(flat, default=0), self._pace.quiet)
        # With no event in N tries, the rate is below 3/N at 95% confidence. Each worker counts by itself.
        trial.rules_out_one_in = max(1, trial.quiet_ops // max(3, len(self._start.snapshot.workers)))
        trial.settled = [Settled(key, one.growth, one.flat_since) for key, one in series.items() if one.flat_since]

    def _awakenings(self) -> int:
        with suppress(procfs.Gone):
            return sum(procfs.status(worker.pid).switches for worker in self._start.snapshot.workers)
        return 0

    def _undecided(self, when: str) -> str:
        moving = [
            f"{key.process} {key.gauge}"
            for key, one in self._series().items()
            if one.flat_since == one.points[-1].ops > 0
        ]
        return f"no verdict {when}" + (f"; still growing: {', '.join(moving)}" if moving else "")

    def _after_incidents(self, found: list[Incident]) -> None:
        """An incident is often the end of a leak, or hides one. Name that too."""
        gauges = {incident.gauge for incident in found}
        incident_findings = as_findings(self._trial, found)
        if gauges & {"crashes", "exhaustion"} and (keys := self._persisting(2)):
            self._convict(keys, 2)
        elif "exhaustion" in gauges:
            with suppress(NoSnapshot):
                first, last = self._start, self._sampler.look(self._trial.ops)
                keys = {key for key in last.above(first) if not key.gauge.startswith(("heap", "cycle", "mapped"))}
                self._trial.findings += suspects.convict(self._trial, keys, first, last)
        elif "crashes" in gauges and not self._reloads:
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
