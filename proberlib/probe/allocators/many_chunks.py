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
from proberlib.probe.allocators.chunks import HEADER, MAX_PADDING, MIN_CHUNK, Window
from proberlib.probe.spans import Span

# A pointer or a piece of text would pass for the header of a chunk of this size or more.
_HUGE = 256 << 10
# Sizes are multiples of 16, and the three lowest bits are flags.
_NEVER_SET = 8
# Sizes from here on are counted one by one. A window has room for only a few such chunks.
_FEW_FROM = 4096


def size_indexes(words: NDArray[np.int64]) -> NDArray[np.int64]:
    # A chunk can start at every second word. These are the slots.
    slots = words[1::2]
    possible = np.flatnonzero((slots >= MIN_CHUNK) & (slots < _HUGE))
    headers = slots[possible]
    if np.bitwise_or.reduce(headers) & _NEVER_SET:
        possible = possible[headers & _NEVER_SET == 0]
        headers = slots[possible]
    found, end = np.empty(0, np.int64), 0
    if len(possible) and possible[0] == 0:
        found = _chain(possible, possible + (headers >> 4), len(slots))
        end = int(found[-1] + (slots[found[-1]] >> 4))
    # A huge chunk may follow.
    rest = [2 * end + index for index in chunks.size_indexes(words[2 * end :].data)]
    return np.concatenate([2 * found + 1, np.array(rest, np.int64)])


def _chain(starts: NDArray[np.int64], ends: NDArray[np.int64], slots: int) -> NDArray[np.int64]:
    """Those of the starts that can be reached from the first."""
    if np.array_equal(starts[1:], ends[:-1]):
        return starts
    # The starts are numbered. One more number stands for any other slot, and leads to itself.
    nowhere = len(starts)
    number_at = np.full(slots + 1, nowhere)
    number_at[starts] = np.arange(nowhere)
    links = np.append(number_at.take(ends, mode="clip"), nowhere)
    chain = np.zeros(1, np.int64)
    while chain[-1] != nowhere:
        chain = np.concatenate([chain, links.take(chain)])
        links = links.take(links)
    return starts.take(chain[: chain.searchsorted(nowhere)])


def summarize(start: int, view: memoryview) -> Window:
    words = np.asarray(view)
    indexes = size_indexes(np.asarray(chunks.with_headers(view)))
    chunks.require_whole(view, int(indexes[-1]) if len(indexes) else None)
    headers = words.take(indexes)
    sizes = headers & ~7
    counts = _counted(sizes)
    after_free = indexes[headers & 1 == 0]
    counts.subtract(Counter(words.take(after_free - 1).tolist()))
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
        bool(len(after_free)),
    )


def _counted(sizes: NDArray[np.int64]) -> Counter[int]:
    """Sorting them would take longer than the whole walk."""
    counts = Counter(sizes[sizes >= _FEW_FROM].tolist())
    by_step = np.bincount(np.minimum(sizes, _FEW_FROM) >> 4)[: _FEW_FROM >> 4]
    for step in np.flatnonzero(by_step).tolist():
        counts[step << 4] = int(by_step[step])
    return counts
