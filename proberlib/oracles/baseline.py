"""Compares gauges now with the same gauges earlier: over one step, or against a fixed baseline."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from proberlib.errors import CheckFailed
from proberlib.oracles.growth import Growth, every_growth, evidence, growth, require_same_workers, unreadable
from proberlib.oracles.pending import await_short_timers
from proberlib.probe import gauges
from proberlib.probe.snapshot import Snapshot
from proberlib.server.server import Server, target_of
from proberlib.waiting import wait_until

# Exact on every build, and not moved by what nginx rightly keeps, as the heap and the shared zones are.
_MASTER_GAUGES = ("fds", "cycle_used", "cycle_blocks", "cycle_large", "cycle_cleanup")
_WORKER_GAUGES = (*_MASTER_GAUGES, "connections_used", "timers")
# Time for nginx to finish with connections that were just closed.
_GIVE_BACK_SECONDS = 1.0


def delta(before: Snapshot, after: Snapshot, gauge: str) -> int:
    """After minus before. Fails if either lacks the gauge, or if a worker was replaced in between."""
    require_same_workers(before, after)
    return growth(before, after, gauge).amount


class Baseline:
    """The gauges as they are now. Checking against it repeatedly finds a leak too slow for any one `delta` to show.

    It follows the workers, or with `master` the master. A change of workers fails it, unless `across_reloads`.
    The name "*" stands for every gauge that can be read, and `not_measured` then says which cannot, and why.
    """

    def __init__(self, server: Server, *names: str, master: bool = False, across_reloads: bool = False) -> None:
        self._target = target_of(server)
        self._names = names or (_MASTER_GAUGES if master else _WORKER_GAUGES)
        self._master = master
        self._across_reloads = across_reloads
        if not master:
            await_short_timers(self._target.outside)
        self._start = self._look()
        self.not_measured = unreadable(self._start) if gauges.EVERY in names else {}
        if master:
            self.not_measured = {n: why for n, why in self.not_measured.items() if gauges.WATCHED[n].scope != "worker"}
        # This fails at once if a gauge cannot be read.
        self._changes(self._start)

    def _changes(self, now: Snapshot) -> list[Growth]:
        changes = [growth(self._start, now, name) for name in self._names if name != gauges.EVERY]
        if gauges.EVERY in self._names:
            changes += every_growth(self._start, now)
        return changes

    def _look(self) -> Snapshot:
        snapshot = self._target.snapshot(gauges.spelled_out(self._names), "inventory")
        return snapshot.of_master() if self._master else snapshot

    def check(self, *, at_most: int = 0, exact: bool = False) -> dict[str, int]:
        """Return each gauge's growth. Fail if one stays above `at_most` or, with `exact`, differs at all."""
        now = self._start

        def offenders() -> list[Growth]:
            if exact:
                return [change for change in self._changes(now) if change.amount != 0]
            return [change for change in self._changes(now) if _leaked(change) > at_most]

        def given_back() -> bool:
            nonlocal now
            now = self._look()
            if not self._across_reloads:
                require_same_workers(self._start, now)
            return not offenders()

        if not wait_until(given_back, _GIVE_BACK_SECONDS * self._target.scale, interval=0.01):
            want = f"at most +{at_most}" if at_most else "no growth"
            if exact:
                want = "no change"
            named = evidence(self._start, now, [change.gauge for change in offenders()])
            raise CheckFailed("\n".join(f"{change}, want {want}" for change in offenders()), named)
        return {change.gauge: change.amount for change in self._changes(now)}


def _leaked(change: Growth) -> int:
    gauge = gauges.find(change.gauge)
    return -change.amount if gauge and gauge.rising else change.amount


@contextmanager
def no_growth(server: Server, *names: str, at_most: int = 0) -> Iterator[None]:
    """Fail if the block leaves any of the gauges higher than it found them, and name what was left."""
    baseline = Baseline(server, *names)
    for name, reason in baseline.not_measured.items():
        warnings.warn(f"{name} is not measured: {reason}", stacklevel=3)
    yield
    baseline.check(at_most=at_most)
