"""Live malloc blocks, in the one form that both glibc's heap and ASan's are reduced to."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from proberlib.probe.spans import Span

# No nginx pool is smaller.
SMALLEST_POOL = 112
# From this size on, a block may be one that its owner hands out in pieces.
LARGE = 16 << 10
# One block in four from malloc is aligned to this, and every block that memalign was asked to align so far.
ALIGNED = 64


class Blocks(NamedTuple):
    sizes: Counter[int]
    aligned: Counter[int]
    """Those of `sizes` that start at a multiple of ALIGNED."""
    pool_blocks: list[int]
    """The addresses of those that start as a block of an nginx pool does, with a pointer to their own end."""
    large: list[Span]
    """Without the pools' blocks."""
    backwards: Callable[[], Iterable[tuple[Span, int]]]
    """The memory of each block, with the size that it counts under, from the end of the heap."""
