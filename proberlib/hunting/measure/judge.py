"""Decides from samples alone whether an operation leaks. It touches no server, file or clock.

The gauges are exact, so the question is never whether one grew, but whether it will stop. Caches, pools and lazy
set-up all grow at first. The judge therefore samples at checkpoints that lie ever further apart, and calls the stretch
between two of them a window.

- It acquits once no gauge has set a new high for `schedule.quiet` operations.
- It suspects a gauge that has grown in three windows in a row, without slowing down much.
- It convicts a suspect only past `schedule.horizon` operations, by when a cache should have filled, and only after two
  more checks. Timers that are due soon get to run, since a sweeper may free it all. Then a few more operations must
  make it grow again, since a cache may have filled within the last window.

Two things convict sooner: growth so large that it endangers the machine, and growth that another trial has explained.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple, Protocol

from proberlib.hunting.measure.sampler import Sample
from proberlib.hunting.measure.series import WINDOWS, Point, Series
from proberlib.hunting.schedule import Schedule
from proberlib.probe.gauges import WATCHED
from proberlib.verdict.findings import Key

# Enough for a second, rarer leak beside a familiar one to show.
_FAMILIAR_OPS = 200
# No cache gets more than this many horizons to fill.
_LAST_CHANCE = 4


class Subject(Protocol):
    """What the judge examines: an operation on a real server or, in tests, a formula."""

    def sample_after(self, more_ops: int, previous: Sample, *, patient: bool) -> Sample:
        """Do at least that many operations, then sample. `patient` lets all timers that are due soon run first."""


class Conviction(NamedTuple):
    """The gauges that kept growing, and the two samples between which their evidence lies."""

    keys: frozenset[Key]
    first: Sample
    last: Sample
    is_provisional: bool = False
    """Too early to rule out a cache."""


class Acquittal(NamedTuple):
    quiet_since: int
    """The operations after which no gauge set a new high."""


class Judge:
    """`familiar` gauges are known to leak in another trial, so growth in them alone is convicted early.

    A `thorough` judge does not stop at a leak while other gauges are in doubt, since that leak may be an accepted one.
    """

    def __init__(
        self, schedule: Schedule, origin: Sample, *, familiar: Collection[Key] = (), thorough: bool = False
    ) -> None:
        self._schedule = schedule
        self._familiar = frozenset(familiar)
        self._thorough = thorough
        self._patient = False
        self.samples = [origin]
        self._latest = origin

    def decide(self, subject: Subject) -> Conviction | Acquittal | None:
        """None if the samples ran out before either was clear."""
        for checkpoint in self._schedule.checkpoints():
            if checkpoint <= self.ops:
                continue
            self.samples.append(self._sample_at(subject, checkpoint, self.samples[-1]))
            if acquittal := self._acquittal():
                return acquittal
            if self._is_runaway():
                return self.conviction(2)
            if not (suspects := self.conviction()):
                continue
            if self.ops < self._schedule.horizon:
                if self.ops >= _FAMILIAR_OPS and self._are_familiar(suspects.keys):
                    return suspects._replace(is_provisional=True)
            elif not (self._thorough and self._are_others_in_doubt(suspects.keys)):
                if not self._patient and self._was_freed_by_a_timer(subject, suspects.keys):
                    return self.decide(subject)
                if confirmed := self._still_growing(subject, suspects.keys):
                    return suspects._replace(keys=confirmed)
        return None

    @property
    def ops(self) -> int:
        """The operations since the origin."""
        return self._latest.ops - self.samples[0].ops

    @property
    def quiet_share(self) -> float:
        """The operations since any gauge set a new high, as a share of those that an acquittal needs."""
        flat_since = max((one.flat_since for one in self.series().values()), default=0)
        return (self.samples[-1].ops - self.samples[0].ops - flat_since) / self._schedule.quiet

    def series(self) -> dict[Key, Series]:
        """One for each gauge that every sample holds."""
        return {
            key: Series([self._point(sample, key) for sample in self.samples], self._noise(key))
            for key in self.samples[0].values
            if all(key in sample.values for sample in self.samples)
        }

    def _point(self, sample: Sample, key: Key) -> Point:
        origin = self.samples[0]
        if not self._schedule.replaces_workers:
            return Point(sample.ops - origin.ops, sample.values[key])
        # Across reloads there is no "same worker" to follow, and a module allocates all of its blocks anew.
        total = sum(sample.values[key])
        if key.gauge == "heap_bytes":
            total -= sample.bytes_of_padding_since(origin, key)
        return Point(sample.ops - origin.ops, (total,))

    def _noise(self, key: Key) -> int:
        """Where few blocks changed their size, padding explains little, and one that grows by a byte stands out."""
        if key.gauge != "heap_bytes" or len(self.samples) == 1:
            return 0
        padding = self.samples[-1].padding_since(self.samples[-2], key)
        return min(padding, self._schedule.heap_bytes_noise) or self._schedule.heap_bytes_noise

    def conviction(self, windows: int = WINDOWS) -> Conviction | None:
        """What has grown in that many windows in a row, up to the last sample."""
        series = self.series().items()
        keys = frozenset(key for key, one in series if one.persists(windows) and not self._may_be_a_fixed_buffer(key))
        return Conviction(keys, self.samples[-1 - windows], self.samples[-1]) if keys else None

    def _may_be_a_fixed_buffer(self, key: Key) -> bool:
        """A fixed buffer fills just as an arena does. Only an arena then takes more memory, so wait for that."""

        def gained(gauge: str) -> int:
            before, after = (sum(sample.values.get(Key(key.process, gauge), ())) for sample in self.samples[-2:])
            return after - before

        return key.gauge == "arena_kb" and gained("heap_bytes") // 1024 + gained("mapped_kb") < gained("arena_kb") / 2

    def _sample_at(self, subject: Subject, ops: int, previous: Sample) -> Sample:
        self._latest = subject.sample_after(ops - self.ops, previous, patient=self._patient)
        return self._latest

    def _acquittal(self) -> Acquittal | None:
        series = self.series().values()
        if not all(one.is_quiet(self._schedule.quiet, self._schedule.horizon) for one in series):
            return None
        flat_since = max((one.flat_since for one in series), default=0)
        return Acquittal(min(flat_since, self.ops - self._schedule.quiet))

    def _are_familiar(self, suspects: frozenset[Key]) -> bool:
        """A gauge that grows as the effect of another is no finding, so it can be familiar only through that one."""
        familiar = suspects & self._familiar
        for key in suspects - familiar:
            if familiar.isdisjoint(Key(key.process, cause) for cause in WATCHED[key.gauge].effect_of):
                return False
        return True

    def _are_others_in_doubt(self, suspects: frozenset[Key]) -> bool:
        others = [series for key, series in self.series().items() if key not in suspects]
        are_quiet = all(series.is_quiet(self._schedule.quiet, self._schedule.horizon) for series in others)
        return not are_quiet and self.ops < _LAST_CHANCE * self._schedule.horizon

    def _is_runaway(self) -> bool:
        for key, series in self.series().items():
            runaway = WATCHED[key.gauge].runaway
            if runaway and series.growth > runaway and series.persists(2):
                return True
        return False

    def _was_freed_by_a_timer(self, subject: Subject, suspects: Collection[Key]) -> bool:
        """If so, every sample so far was too early. The trial starts again, and waits for the timers each time."""
        rested = subject.sample_after(0, self.samples[-2], patient=True)
        if self.samples[-1].above(rested).intersection(suspects):
            self._patient, self.samples, self._latest = True, [rested], rested
        return self._patient

    def _still_growing(self, subject: Subject, suspects: frozenset[Key]) -> frozenset[Key]:
        """A cache that filled somewhere within the last window grows no further."""
        last, checkpoint = self.samples[-1], self.ops
        # A buffer that doubles may not move again soon.
        if checkpoint >= _LAST_CHANCE * self._schedule.horizon:
            return suspects
        extra, grown = self._schedule.warmup, frozenset[Key]()
        while grown != suspects and self.ops - checkpoint < self._schedule.quiet:
            sample = self._sample_at(subject, checkpoint + min(extra, self._schedule.quiet), last)
            grown, extra = suspects & sample.above(last), extra * 4
        return grown
