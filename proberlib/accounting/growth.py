"""Says of the blocks that a hunt or a watch saw multiply whether they are lost, or what holds them.

There is no earlier account to compare with. But only a holder that has enough blocks of that size can have gained them.
If several have, the master's blocks are taken off, since a worker starts as a copy of it. For the master
itself, that leaves no answer.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from contextlib import closing, suppress

import numpy as np

from proberlib.accounting import regions
from proberlib.accounting.blocks import BlockState
from proberlib.accounting.held_heap import HeldHeap
from proberlib.accounting.pages import ProcessPages
from proberlib.accounting.parts import PartKind
from proberlib.probe import cycle, procfs
from proberlib.probe.allocators import luajit
from proberlib.probe.allocators.chunks import MAX_PADDING
from proberlib.probe.evidence import LOST
from proberlib.probe.memory import Memory, Unreadable
from proberlib.probe.outside import master_of

# Some of the blocks that were gained may be in flight, or seem held by a stale pointer.
_ENOUGH = 0.5
_MOST_NAMED = 3


def fate_of_blocks(pids: Sequence[int], size: int, gained: int) -> str | None:
    """Such as "held by foo_cache in ngx_http_foo_module.so". None if it cannot be told."""
    with suppress(procfs.Gone, PermissionError, Unreadable, FileNotFoundError):
        counts: Counter[str] = Counter()
        for pid in pids:
            counts += _blocks_by_fate(pid, size)
        fates = with_enough(counts, gained)
        if len(fates) > 1:
            master = master_of(pids[0])
            if master == pids[0]:
                return None
            inherited = _blocks_by_fate(master, size)
            counts -= Counter({fate: count * len(pids) for fate, count in inherited.items()})
            fates = with_enough(counts, gained)
        if 0 < len(fates) <= _MOST_NAMED:
            return ", or ".join(fates)
    return None


def with_enough(counts: Counter[str], gained: int) -> list[str]:
    return [fate for fate, count in counts.most_common() if count >= _ENOUGH * gained]


def _blocks_by_fate(pid: int, size: int) -> Counter[str]:
    fates: Counter[str] = Counter()
    with closing(Memory(pid)) as memory:
        located = cycle.locate(memory)
        if not (main := regions.main_heap(memory, located.pool)):
            return fates
        heap = HeldHeap(ProcessPages(memory), located, main, luajit.heap_spans(memory))
    if not heap.is_traced:
        return fates
    holders = heap.holders.by_number()
    for blocks in heap.table.batches():
        padding = heap.table.sizes(blocks) - size
        owners = heap.table.owners[blocks[(padding >= 0) & (padding <= MAX_PADDING)]]
        for owner, count in zip(*np.unique(owners, return_counts=True), strict=True):
            if owner == BlockState.UNREACHED:
                fates[LOST] += int(count)
            elif holder := holders.get(int(owner)):
                fates[f"{'held by' if holder.kind is PartKind.HEAP else 'part of'} {holder.name}"] += int(count)
    return fates
