"""One gauge over a trial, and the two questions asked of it: has it stopped growing, or does growth persist?"""

from __future__ import annotations

import operator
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
        """The operations after which it set no new high. A pool that fills and empties sets few."""
        high = self.points[0]
        for point in self.points:
            if point.total - high.total > self._noise:
                high = point
        return high.ops

    def is_quiet(self, quiet: int, horizon: int) -> bool:
        now = self.points[-1].ops
        if now >= max(horizon, 2 * quiet) and self._grew_in_last(1) and not self._leader_grew():
            return True
        # After a drop, a leak climbs for a while without setting a high.
        return now - self.flat_since >= quiet and not self._grew_in_last(2)

    def persists(self, windows: int = WINDOWS) -> bool:
        if not self._grew_in_last(windows) or self.points[-2].total <= max(point.total for point in self.points[:-2]):
            return False
        earlier, latest = ((b.total - a.total) / (b.ops - a.ops) for a, b in pairwise(self.points[-3:]))
        return latest * _SLOWDOWN >= earlier and self._leader_grew()

    def _grew_in_last(self, windows: int) -> bool:
        last = list(pairwise(self.points))[-windows:]
        return len(last) == windows and all(b.total - a.total > self._noise for a, b in last)

    def _leader_grew(self) -> bool:
        """Workers with less traffic fill their caches long after the busiest, but never past it."""
        origin = self.points[0].values
        before, last = (max(map(operator.sub, point.values, origin)) for point in self.points[-2:])
        return bool(last > before)
