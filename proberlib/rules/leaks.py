"""`delta` judges one case. `probe_baseline` judges the run so far, and so sees a drip that each delta allows."""

from __future__ import annotations

from typing import NamedTuple

from proberlib.errors import CheckFailed
from proberlib.oracles.growth import every_growth, evidence, growth
from proberlib.probe.gauges import EVERY
from proberlib.probe.snapshot import Snapshot, Source
from proberlib.rules.comparisons import double, holds, want
from proberlib.rules.model import Comparison
from proberlib.rules.snapshots import comparable, paths_of
from proberlib.waiting import pause

# A worker may still be closing the case's connections, so a failure stands only if it lasts.
SETTLE_TRIES = 8
SETTLE_SECONDS = 0.025


class Reference(NamedTuple):
    """The lines of one directive, and the snapshot that they subtract."""

    directive: str
    comparisons: list[Comparison]
    snapshot: Snapshot
    may_be_replaced: bool


class FailedCheck(NamedTuple):
    text: str
    path: str
    pair: tuple[Snapshot, Snapshot] | None = None

    def evidence(self) -> list[str]:
        return evidence(*self.pair, [self.path]) if self.pair else []


def lasting_failure(source: Source, references: list[Reference], tries: int) -> FailedCheck | None:
    paths = paths_of(comparison for reference in references for comparison in reference.comparisons)
    failure = None
    for attempt in range(tries):
        if attempt:
            pause(SETTLE_SECONDS)
        after = source.snapshot(paths, "inventory")
        failures = (_first_failure(source, reference, after, paths) for reference in references)
        if (failure := next(filter(None, failures), None)) is None:
            break
    return failure


def _first_failure(source: Source, reference: Reference, after: Snapshot, paths: list[str]) -> FailedCheck | None:
    pair = None
    for comparison in reference.comparisons:
        path = comparison.path
        try:
            pair = pair or comparable(
                source, reference.snapshot, after, paths, may_be_replaced=reference.may_be_replaced
            )
            growths = every_growth(*pair) if path == EVERY else [growth(*pair, path)]
            for grown in growths:
                old, new = double(grown.before), double(grown.after)
                if not holds(new - old, comparison):
                    change = f"{old:g} -> {new:g} is {new - old:+g}, {want(comparison)}"
                    return FailedCheck(f"{reference.directive} {grown.gauge}: {change}", grown.gauge, pair)
        except CheckFailed as error:
            return FailedCheck(f"{reference.directive} {path}: {error}", path)
    return None
