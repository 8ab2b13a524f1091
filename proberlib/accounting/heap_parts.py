"""Adds up the blocks of a heap by their holders, and the lost ones by their size."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from enum import IntEnum

import numpy as np

from proberlib.accounting import holders
from proberlib.accounting.blocks import BlockState
from proberlib.accounting.held_heap import HeldHeap
from proberlib.accounting.holders import Holder
from proberlib.accounting.pages import Numbers
from proberlib.accounting.parts import MemoryPart, PartKind
from proberlib.probe.allocators.chunks import HEADER
from proberlib.probe.evidence import counted
from proberlib.probe.memory import printable_runs
from proberlib.text import format_size

_SIZES_NAMED = 5
_BLOCKS_QUOTED, _QUOTATIONS = 200, 3
_FREE_NAMES = {
    BlockState.FREE: "kept by malloc between live blocks",
    BlockState.CACHED: "kept by malloc in its caches",
    BlockState.TOP: "kept by malloc at the end of its heap",
}


class _Form(IntEnum):
    BLOCK = 0
    POOL = 1
    MAPPING = 2


class _Sums:
    """Resident bytes and counts of blocks, by some key."""

    def __init__(self) -> None:
        self.bytes: Counter[int] = Counter()
        self.counts: Counter[int] = Counter()

    def add(self, keys: Numbers, resident: Numbers) -> None:
        distinct, indexes, counts = np.unique(keys, return_inverse=True, return_counts=True)
        sums = np.bincount(indexes, resident, len(distinct)).astype(np.int64)
        self.bytes.update(dict(zip(distinct.tolist(), sums.tolist(), strict=True)))
        self.counts.update(dict(zip(distinct.tolist(), counts.tolist(), strict=True)))


def parts_of(heap: HeldHeap, *, show_contents: bool) -> Iterator[MemoryPart]:
    """Together they have all that is resident in the heap's regions."""
    table, untraced = heap.table, heap.holders.of(holders.UNTRACED)
    by_owner, by_size = _Sums(), _Sums()
    for blocks in table.batches():
        starts, sizes, owners = table.starts(blocks), table.sizes(blocks), table.owners[blocks].astype(np.int64)
        resident = heap.pages.resident_between(starts, starts + sizes)
        forms = np.where(table.are_mappings(blocks), _Form.MAPPING, heap.is_pool[blocks])
        has_no_holder = (owners == BlockState.UNREACHED) | (owners == untraced)
        by_owner.add((owners * len(_Form) + forms)[~has_no_holder], resident[~has_no_holder])
        by_size.add((sizes * len(_Form) + forms)[has_no_holder], resident[has_no_holder])

    named = heap.holders.by_number()
    for key, size in by_owner.bytes.items():
        owner, form = divmod(key, len(_Form))
        if owner in named:
            yield _held(named[owner], _Form(form), size, by_owner.counts[key])
        elif owner == BlockState.IN_FLUX:
            yield MemoryPart(PartKind.OTHER, "blocks that changed while they were read", size)
        else:
            yield MemoryPart(PartKind.FREE, _FREE_NAMES[BlockState(owner)], size)
    yield from _without_a_holder(heap, by_size, show_contents)


def _held(holder: Holder, form: _Form, size: int, count: int) -> MemoryPart:
    if holder.kind is not PartKind.HEAP:
        return MemoryPart(holder.kind, holder.name, size)
    if form is _Form.POOL:
        return MemoryPart(PartKind.POOL, f"pools held by {holder.name}", size, count, "block")
    if form is _Form.MAPPING:
        return MemoryPart(PartKind.HEAP, f"mappings held by {holder.name}", size)
    return MemoryPart(PartKind.HEAP, f"held by {holder.name}", size, count, "block")


def _without_a_holder(heap: HeldHeap, by_size: _Sums, show_contents: bool) -> Iterator[MemoryPart]:
    kind, fate = PartKind.LOST, "that nothing points to"
    if not heap.is_traced:
        kind, fate = PartKind.OTHER, "whose holders were not traced"
    for rank, (key, size) in enumerate(by_size.bytes.most_common()):
        block_size, form = divmod(key, len(_Form))
        name, contents = "blocks of other sizes", []
        if rank < _SIZES_NAMED:
            name = f"{'pool blocks' if form == _Form.POOL else 'blocks'} of {format_size(block_size)}"
            if show_contents and heap.is_traced:
                contents = _quotations(heap, block_size)
        yield MemoryPart(kind, f"{name} {fate}", size, by_size.counts[key], "block", contents)


def _quotations(heap: HeldHeap, size: int) -> list[str]:
    """The commonest first texts in some lost blocks of that size."""
    table, texts, wanted = heap.table, Counter[str](), _BLOCKS_QUOTED
    for blocks in table.batches():
        lost = blocks[(table.owners[blocks] == BlockState.UNREACHED) & (table.sizes(blocks) == size)][:wanted]
        for start in table.starts(lost).tolist():
            texts.update(printable_runs(heap.pages.memory.read_up_to(start + HEADER, min(size - 8, 1024)))[:1])
        wanted -= len(lost)
        if not wanted:
            break
    sampled = counted(_BLOCKS_QUOTED - wanted, "block")
    return [f'"{text}" in {count} of {sampled}' for text, count in texts.most_common(_QUOTATIONS)]
