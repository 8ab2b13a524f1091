"""How long a trial looks: when it samples, and how much it must see before either verdict."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

QUIET_OPS = 800
SETTLE_OPS = 2000
BLOCK_OPS = 150
"""For each block of a suite. It shortens only the way to clean: growth still gets all of SETTLE_OPS to stop."""


@dataclass(frozen=True)
class Schedule:
    warmup: int
    first_checkpoints: tuple[int, ...]
    quiet: int
    """Clean needs this many operations in a row without growth."""
    horizon: int
    """Growth that stops before this many operations is a cache filling, not a leak."""
    heap_bytes_noise: int
    """malloc may hand out a chunk 16 bytes too large, so the bytes wander while the count is exact."""
    replaces_workers: bool = False
    is_shortened: bool = False
    """Each operation takes so long that there is time for fewer than were asked for."""

    @classmethod
    def for_requests(cls, ops: int = QUIET_OPS, settle: int = SETTLE_OPS, workers: int = 1) -> Schedule:
        # Each worker has its own cache to fill and its own count towards a rare leak.
        quiet = ops * max(4, workers) // 4
        return cls(10, (5, 15, 50, 200, 500, 1000), quiet, settle * workers, heap_bytes_noise=1024)

    @classmethod
    def for_reloads(cls, ops: int = QUIET_OPS, settle: int = SETTLE_OPS) -> Schedule:
        """A reload takes a hundred times as long as a request, so there are fewer in proportion."""
        quiet, horizon = max(2, 5 * ops // QUIET_OPS), max(6, 10 * settle // SETTLE_OPS)
        # The first load differs from every reload, so one reload is the warm-up.
        return cls(1, (1, 3, 6, 11), quiet, horizon, heap_bytes_noise=4096, replaces_workers=True)

    def checkpoints(self) -> Iterator[int]:
        """Windows grow, so that a slow leak shows in each of the late ones and a full cache in none."""
        yield from self.first_checkpoints
        checkpoint = self.first_checkpoints[-1]
        while checkpoint < 8 * max(self.horizon, self.quiet):
            checkpoint *= 2
            yield checkpoint
