"""Every pool but the cycle's. One that exists while nginx rests is long-lived: a module's own, or a connection's."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress

from proberlib.probe import ngx_pool
from proberlib.probe.evidence import Change, EvidenceKind, counted
from proberlib.probe.memory import Unreadable
from proberlib.probe.readers import cycle_pool, heap
from proberlib.probe.sections import Process, Reading
from proberlib.probe.snapshot import Item


def read(process: Process) -> Reading:
    used: dict[Item, int] = {}
    of_the_cycle = cycle_pool.block_addresses(process)
    for address in heap.live_blocks(process).pool_blocks:
        # Only the first block of a pool passes the checks.
        with suppress(Unreadable):
            if address not in of_the_cycle:
                blocks = ngx_pool.blocks(process.memory, address)
                used[Item("pool", hex(address))] = sum(block.filled.size for block in blocks)
    return Reading({"pool_bytes": sum(used.values())}, used)


def _grown(change: Change) -> Counter[Item]:
    """Pools that are new are counted together. Their addresses would tell nothing."""
    known = {item for process in change.before for item in process.inventory}
    gained = change.gained("pool")
    new = [item for item in gained if item not in known]
    grown = Counter({item: size for item, size in gained.items() if item in known})
    grown[Item("pool", "", str(len(new)))] = sum(gained[item] for item in new)
    return +grown


def _words(item: Item, size: int) -> str:
    if item.label:
        return f"{counted(size, 'byte')} in the pool at {item.label}, which outlives requests"
    return f"{counted(size, 'byte')} in {counted(int(item.note), 'new pool')}"


KINDS = {"pool": EvidenceKind(_words, _grown)}
