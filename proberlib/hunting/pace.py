"""How long a hunt looks: when it samples, and how much it must see before either verdict."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from proberlib.errors import UsageError

QUIET_OPS = 800
SETTLE_OPS = 2000
MAX_SECONDS = 60


@dataclass(frozen=True)
class Effort:
    """The user's side of the pace. Reloads take a hundred times as long as requests, and get fewer in proportion."""

    ops: int = QUIET_OPS
    settle: int = SETTLE_OPS
    max_seconds: float = MAX_SECONDS

    def __post_init__(self) -> None:
        if not (self.ops >= 1 and self.settle >= 1 and self.max_seconds > 0):
            raise UsageError("ops, settle and max_seconds must all be above 0")


@dataclass(frozen=True)
class Pace:
    warmup: int
    first_checkpoints: tuple[int, ...]
    quiet: int
    """Clean needs this many operations in a row without growth."""
    horizon: int
    """Growth that stops before this many operations is a cache filling, not a leak."""
    heap_bytes_noise: int
    """malloc may hand out a chunk 16 bytes too large, so the bytes wander while the count is exact."""

    @classmethod
    def for_requests(cls, effort: Effort, workers: int) -> Pace:
        # Each worker has its own cache to fill and its own count towards a rare leak.
        quiet = effort.ops * max(4, workers) // 4
        return cls(10, (5, 15, 50, 200, 500, 1000), quiet, effort.settle * workers, heap_bytes_noise=1024)

    @classmethod
    def for_reloads(cls, effort: Effort) -> Pace:
        # The first load differs from every reload, so one reload is the warm-up.
        quiet, horizon = max(2, 5 * effort.ops // QUIET_OPS), max(6, 10 * effort.settle // SETTLE_OPS)
        return cls(1, (1, 3, 6, 11), quiet, horizon, heap_bytes_noise=4096)

    def checkpoints(self) -> Iterator[int]:
        """Windows grow, so that a slow leak shows in each of the late ones and a full cache in none."""
        yield from self.first_checkpoints
        checkpoint = self.first_checkpoints[-1]
        while checkpoint < 8 * max(self.horizon, self.quiet):
            checkpoint *= 2
            yield checkpoint
