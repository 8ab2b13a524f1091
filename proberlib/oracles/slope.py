"""Growth per operation, after a warm-up. Nothing is fitted or rounded: the bound is compared in whole numbers."""

from __future__ import annotations

import math
import re
from collections import Counter
from typing import NamedTuple

from proberlib.errors import CheckFailed, UsageError
from proberlib.oracles.slope_readings import Readings, readings_for
from proberlib.probe import gauges
from proberlib.server.server import Server, target_of
from proberlib.server.target import Target
from proberlib.traffic.request import NO_STATUS, build_request


class Slope(NamedTuple):
    gauge: str
    baseline: int
    last: int
    ops: int
    max_per_op: str
    notes: tuple[str, ...]
    """Reasons to doubt that the check tested what was meant."""

    @property
    def growth(self) -> int:
        return self.last - self.baseline

    @property
    def passed(self) -> bool:
        whole, _, decimals = self.max_per_op.partition(".")
        return bool(self.growth * 10 ** len(decimals) <= int(whole + decimals) * self.ops)

    def __str__(self) -> str:
        total = f"{self.growth:+}" if self.growth > 0 else str(self.growth)
        line = (
            f'slope: "{self.gauge}" {self.baseline} -> {self.last} over {self.ops} ops = {total} total '
            f"(~{math.ceil(self.growth / self.ops)}/op), "
            f"{'within' if self.passed else 'want <='} {self.max_per_op}/op over {self.ops} ops"
        )
        return "\n".join([line, *(f"slope: {note}" for note in self.notes)])


def slope_check(
    server: Server, gauge: str, path: str = "/", *, warmup: int = 10, ops: int = 60, max_per_op: float | str = 0
) -> Slope:
    """GET `path` `warmup` times, then `ops` times, and fail if `gauge` grew by more than `max_per_op` each."""
    bound = str(max_per_op).strip()
    if isinstance(max_per_op, float):
        bound = f"{max_per_op:.12f}".rstrip("0").rstrip(".")
    if not re.fullmatch(r"[-+]?([0-9]{1,30}(\.[0-9]{1,30})?|\.[0-9]{1,30})", bound):
        raise UsageError(f"the bound per operation must be a number such as 0, 4 or 0.5, not {max_per_op!r}")
    if not gauge or warmup < 0:
        raise UsageError("the slope check needs the name of a gauge, and a warm-up of 0 or more")
    build_request(path)
    if ops < 1:
        raise CheckFailed(f"slope: SAMPLES must be >= 1 (got {ops})")

    target = target_of(server)
    readings = readings_for(target, gauge, ops)
    for _ in range(warmup):
        _stimulate(target, path, readings, 0)
    readings.take(0)
    statuses: Counter[int] = Counter()
    for sample in range(1, ops + 1):
        statuses[_stimulate(target, path, readings, sample)] += 1
        if readings.is_due(sample):
            readings.take(sample)

    notes = (*_status_notes(path, statuses), *_direction_notes(gauge), *readings.notes())
    slope = Slope(gauge, *readings.totals(), ops, bound, notes)
    if not slope.passed:
        raise CheckFailed(str(slope), readings.evidence())
    return slope


def _stimulate(target: Target, path: str, readings: Readings, sample: int) -> int:
    try:
        return target.get(path).status
    except OSError as error:
        # A server that is gone, or a worker that was replaced, is the better explanation.
        readings.take(sample)
        when = f"at sample {sample}" if sample else "during the warm-up"
        raise CheckFailed(f"slope: stimulus GET {path} failed {when}: {error}") from None


def _status_notes(path: str, statuses: Counter[int]) -> list[str]:
    if all(200 <= status < 400 for status in statuses):
        return []
    seen = (f"{'nothing' if status == NO_STATUS else status} x{count}" for status, count in sorted(statuses.items()))
    return [f"stimulus GET {path} answered {', '.join(seen)}; is that the code you meant to test?"]


def _direction_notes(name: str) -> list[str]:
    gauge = gauges.find(name)
    if gauge and gauge.rising:
        return [f'"{name}" falls when it leaks, so this bound cannot see a leak; check "{gauge.rising}"']
    return []
