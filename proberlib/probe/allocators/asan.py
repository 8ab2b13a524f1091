"""Reads ASan's heap from its shadow memory, where one byte tells the state of every 8.

Compiled code depends on the shadow's place and values, so unlike the allocator's own structures they do not change.
"""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from proberlib.probe.allocators.blocks import LARGE, SMALLEST_POOL, Blocks
from proberlib.probe.memory import PAGE_SIZE, Memory, require
from proberlib.probe.procfs import Mapping
from proberlib.probe.spans import Span, private_anonymous

_SHADOW_OFFSET = {"x86_64": 0x7FFF8000, "aarch64": 1 << 36}.get(os.uname().machine, 0)
SHADOW = Span(_SHADOW_OFFSET - PAGE_SIZE, _SHADOW_OFFSET + (1 << 45))
# The heap's red zones and freed blocks become ".", and all that the program may use becomes "U".
_USABLE = bytes(ord("." if value in (0xFA, 0xFD) else "U") for value in range(256))
# Written so that the search can skip to the first "U".
_USABLE_RUN = re.compile(rb"UU*")
_CHUNK_HEADER = 16
_ALLOCATED = b"\2"


class HeapLayout(NamedTuple):
    blocks: list[Span]
    unmanaged: list[Span]
    """The private anonymous memory that is no part of ASan's heap."""


def is_loaded(mappings: Sequence[Mapping]) -> bool:
    """Nothing else maps a terabyte for writing at that place."""
    return any(m.end - m.start > 1 << 40 and m.start < SHADOW.end and "w" in m.permissions for m in mappings)


def survey(memory: Memory) -> HeapLayout:
    found = HeapLayout([], [])
    for mapping in private_anonymous(memory):
        if not SHADOW.start <= mapping.start < SHADOW.end:
            for run in _usable_runs(memory, mapping):
                if _is_block(memory, run, mapping):
                    found.blocks.append(run)
                else:
                    found.unmanaged.append(run)
    return found


def _usable_runs(memory: Memory, mapping: Span) -> Iterator[Span]:
    shadow = memory.read((mapping.start >> 3) + _SHADOW_OFFSET, mapping.size >> 3)
    for run in _USABLE_RUN.finditer(shadow.translate(_USABLE)):
        # A value from 1 to 7 says that only so many of the 8 bytes belong to the block.
        last = shadow[run.end() - 1]
        unused = 8 - last if 0 < last < 8 else 0
        yield Span(mapping.start + 8 * run.start(), mapping.start + 8 * run.end() - unused)


def _is_block(memory: Memory, run: Span, mapping: Span) -> bool:
    """A mapping of the program's own may lie next to the heap, and then follows a red zone as a block does."""
    if run.start % PAGE_SIZE:
        return True
    return run.start != mapping.start and memory.read(run.start - _CHUNK_HEADER, 1) == _ALLOCATED


def live_blocks(memory: Memory, blocks: list[Span], cycle_pool: int) -> Blocks:
    require(any(block.start == cycle_pool for block in blocks), "the cycle's pool among ASan's blocks")
    pool_blocks = {b.start for b in blocks if b.size >= SMALLEST_POOL and memory.word(b.start + 8) == b.end}
    return Blocks(
        Counter(block.size for block in blocks),
        Counter(),
        sorted(pool_blocks),
        [block for block in blocks if block.size >= LARGE and block.start not in pool_blocks],
        lambda: ((block, block.size) for block in reversed(blocks)),
    )
