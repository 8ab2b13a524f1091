"""Live malloc blocks, counted exactly under our tunables, and roughly without."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import islice

from proberlib.probe import cycle
from proberlib.probe.allocators import asan, glibc
from proberlib.probe.allocators.blocks import Blocks
from proberlib.probe.allocators.chunks import MAX_PADDING
from proberlib.probe.evidence import Change, EvidenceKind, counted
from proberlib.probe.gauges import Value
from proberlib.probe.memory import Memory, Unreadable, printable_runs
from proberlib.probe.sections import Process, Reading, unavailable
from proberlib.probe.snapshot import Item

_MALLOC_STEP = 16
_FEW_BLOCKS = 4
_MAX_PREVIEWS = 200_000


def read(process: Process) -> Reading:
    memory, blocks = process.memory, live_blocks(process)
    values: dict[str, Value] = {}
    values["heap_chunks"] = values["rough_heap_chunks"] = blocks.sizes.total()
    values["heap_bytes"] = values["rough_heap_bytes"] = sum(size * count for size, count in blocks.sizes.items())
    try:
        if not asan.is_loaded(memory.mappings):
            glibc.require_tunables(memory)
    except Unreadable as error:
        values["heap_chunks"] = values["heap_bytes"] = unavailable(error, process.pid)

    items: Counter[Item] = Counter()
    if process.detail != "numbers":
        items.update({Item("heap", str(size)): count for size, count in blocks.sizes.items()})
        items.update({Item("aligned", str(size)): count for size, count in blocks.aligned.items()})
    if process.detail == "contents":
        for block, size in islice(blocks.backwards(), _MAX_PREVIEWS):
            runs = printable_runs(memory.read(block.start, min(block.size, 256)))
            items.update(Item("heap text", str(size), run) for run in runs[:1])
    return Reading(values, items)


def live_blocks(process: Process) -> Blocks:
    if asan.is_loaded(process.memory.mappings):
        return asan.live_blocks(process.memory, process.once(asan.survey).blocks, process.cycle.pool)
    return process.once(_glibc_blocks)


def _glibc_blocks(memory: Memory) -> Blocks:
    return glibc.live_blocks(memory, cycle.pool_of(memory))


def padding(change: Change) -> int:
    """How far `heap_bytes` may have moved merely because blocks were replaced by ones with other padding."""
    return MAX_PADDING * min(change.gained("heap").total(), change.lost("heap").total())


def bytes_of_padding(change: Change) -> int:
    """The bytes that were gained, or if negative lost, because the same blocks were allocated anew.

    Which blocks malloc pads depends on the free chunks that it finds. So among millions, thousands move to a
    neighbouring size and back. A single block that grows is no such move, and neither is a new block.
    """
    counts = {int(block.label): count for block, count in change.gained("heap").items()}
    counts |= {int(block.label): -count for block, count in change.lost("heap").items()}
    total = 0
    for sizes in _neighbours(sorted(counts)):
        gained = sum(counts[size] for size in sizes if counts[size] > 0)
        lost = -sum(counts[size] for size in sizes if counts[size] < 0)
        moved = min(gained, lost)
        added = sum(counts[size] * (size - sizes[0]) for size in sizes)
        if moved > _FEW_BLOCKS and abs(added) <= MAX_PADDING * moved:
            total += added
    return total


def _neighbours(sizes: Sequence[int]) -> list[list[int]]:
    """The sorted sizes, divided wherever padding could not lead from one to the next."""
    groups: list[list[int]] = []
    for size in sizes:
        if groups and size - groups[-1][-1] <= MAX_PADDING:
            groups[-1].append(size)
        else:
            groups.append([size])
    return groups


def _multiplied(change: Change) -> Counter[Item]:
    """Count the padded blocks of a leak with its other blocks. malloc pads a few blocks, and memalign may pad all."""
    blocks, aligned = change.gained("heap"), change.gained("aligned")
    many = [block for block, count in blocks.items() if count > _FEW_BLOCKS]
    from_memalign = {block for block in many if aligned[Item("aligned", block.label)] > 0.9 * blocks[block]}
    for block in sorted(blocks, key=lambda block: int(block.label)):
        exact = blocks[block]
        if not exact:
            # It was counted with a smaller size.
            continue
        for extra in range(_MALLOC_STEP, MAX_PADDING + 1, _MALLOC_STEP):
            padded = Item("heap", str(int(block.label) + extra))
            if {block, padded} <= from_memalign or (extra == _MALLOC_STEP and 2 * blocks[padded] <= exact):
                blocks[block] += blocks.pop(padded, 0)
    return blocks


def _texts(change: Change) -> Counter[Item]:
    """Text also changes in blocks that merely live on, so only sizes that multiplied count."""
    blocks = change.gained("heap")
    return +Counter({text: blocks[Item("heap", text.label)] for text in change.gained("heap text")})


KINDS = {
    "heap": EvidenceKind(lambda item, n: f"{counted(n, 'block')} of {item.label} bytes", _multiplied),
    "heap fate": EvidenceKind(lambda item, _: f"{item.label} are {item.note}"),
    "heap text": EvidenceKind(lambda item, _: f'"{item.note}"', _texts, heading="the blocks hold: "),
}
