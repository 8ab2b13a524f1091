"""One gauge over a trial, and the two questions asked of it: has it stopped growing, or does growth persist?"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

# A leak grows in this many windows in a row. Two could be a cache and a lazy allocation.
WINDOWS = 3
# A window that grows this much slower than the one before is a cache nearly full.
_SLOWDOWN = 4


class Point(NamedTuple):
    ops: int
    values: tuple[int, ...]
    """One for each process, always in the same order."""

    @property
    def total(self) -> int:
        return sum(self.values)


class Series:
    def __init__(self, points: Sequence[Point], noise: int = 0) -> None:
        self.points = points
        self._noise = noise

    @property
    def growth(self) -> int:
        return self.points[-1].total - self.points[0].total

    @property
    def flat_since(self) -> int:
        """The operations after which it has gained nothing more."""
        since = self.points[-1]
        for point in reversed(self.points):
            if self.points[-1].total - point.total > self._noise:
                break
            since = point
        return since.ops

    def is_quiet(self, quiet: int, horizon: int) -> bool:
        now = self.points[-1].ops
        return now - self.flat_since >= quiet or (now >= max(horizon, 2 * quiet) and not self._leader_grew())

    def persists(self, windows: int = WINDOWS) -> bool:
        last = list(pairwise(self.points))[-windows:]
        if len(last) < windows or any(b.total - a.total <= self._noise for a, b in last):
            return False
        earlier, latest = ((b.total - a.total) / (b.ops - a.ops) for a, b in last[-2:])
        return latest * _SLOWDOWN >= earlier and self._leader_grew()

    def _leader_grew(self) -> bool:
        """Workers with less traffic fill their caches long after the busiest, but never past it."""
        first, before, last = self.points[0].values, self.points[-2].values, self.points[-1].values
        gains = [(now - origin, now - then) for origin, then, now in zip(first, before, last, strict=True)]
        return max(gains)[1] > 0
