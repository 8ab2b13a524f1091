"""What `chunks` does, with numpy, for a heap of millions of blocks.

Each chunk leads to the next, which is no job for whole arrays. So every word that could be a size is taken for one, and
gets a link to where its chunk would end. Following all links at once gives the links that skip a chunk, then those that
skip three, and so on. With each of these rounds, the known part of the true chain becomes twice as long.
"""

from __future__ import annotations

from collections import Counter

import numpy as np
from numpy.typing import NDArray

from proberlib.probe.allocators import chunks
from proberlib.probe.allocators.blocks import ALIGNED, LARGE, SMALLEST_POOL
from proberlib.probe.allocators.chunks import HEADER, MAX_CHUNK, MAX_PADDING, MIN_CHUNK, Window
from proberlib.probe.spans import Span

# The bits of a size below 4 kB. A window has room for only a few larger chunks.
_SMALL_SIZE = 0xFF0


def size_indexes(words: NDArray[np.int64]) -> NDArray[np.int64]:
    # A chunk can start at every second word. These are the slots.
    slots = words[1::2].copy()
    possible = np.flatnonzero((slots >= MIN_CHUNK) & (slots < MAX_CHUNK) & (slots & 8 == 0))
    if not len(possible) or possible[0] != 0:
        return np.empty(0, np.int64)

    # The possible chunks are numbered. One more number stands for anything else, and leads to itself.
    nowhere = len(possible)
    number_at = np.full(len(slots) + 1, nowhere)
    number_at[possible] = np.arange(nowhere)
    links = np.append(number_at.take(possible + (slots[possible] >> 4), mode="clip"), nowhere)
    chain = np.zeros(1, np.int64)
    while chain[-1] != nowhere:
        chain = np.concatenate([chain, links.take(chain)])
        links = links.take(links)
    return 2 * possible.take(chain[: chain.searchsorted(nowhere)]) + 1


def summarize(start: int, view: memoryview) -> Window:
    words = np.asarray(view)
    indexes = size_indexes(np.asarray(chunks.with_headers(view)))
    chunks.require_whole(view, int(indexes[-1]) if len(indexes) else None)
    headers = words.take(indexes)
    sizes = headers & ~7
    counts = _counted(sizes)
    counts.subtract(_counted(words.take(indexes[headers & 1 == 0] - 1)))
    aligned = _counted(sizes.compress(indexes & (ALIGNED // 8 - 1) == chunks.first_aligned(start)))

    roomy = indexes[headers > SMALLEST_POOL]
    starts = start + 8 * (roomy - 1)
    ends = starts + (words[roomy] & ~7)
    unused = ends + 8 - words[roomy + 2]
    is_pool = (unused >= 0) & (unused <= HEADER + MAX_PADDING)
    is_large = ~is_pool & (ends - starts >= LARGE)
    return Window(
        dict(counts),
        dict(aligned),
        (starts[is_pool] + HEADER).tolist(),
        list(map(Span, starts[is_large].tolist(), ends[is_large].tolist())),
        chunks.chunk_at(start, view, int(indexes[-1])),
    )


def _counted(sizes: NDArray[np.int64]) -> Counter[int]:
    """Sorting them would take longer than the whole walk."""
    is_small = sizes & ~_SMALL_SIZE == 0
    counts = Counter(sizes[~is_small].tolist())
    by_step = np.bincount(sizes[is_small] >> 4)
    for step in np.flatnonzero(by_step).tolist():
        counts[step << 4] = int(by_step[step])
    return counts
