"""The cycle pool: memory that nginx gives back only at a reload."""

from __future__ import annotations

from proberlib.probe.evidence import Kind, counted, handler_in_words
from proberlib.probe.memory import PAGE_SIZE, printable_runs, require
from proberlib.probe.sections import Process, Reading
from proberlib.probe.snapshot import Item

_FIRST_HEADER = 80
_LATER_HEADER = 32
KINDS = {
    "cleanup": Kind(lambda item, n: f"{counted(n, 'cleanup handler')}: {handler_in_words(item.note)}"),
    "pool text": Kind(lambda item, _: f'"{item.note}"', heading="new in the cycle pool: "),
}


def read(process: Process) -> Reading:
    memory, located, detail = process.memory, process.cycle, process.detail
    pool = located.pool
    _, end, _, _, largest_small, current, _, large, cleanup = memory.words(pool, 9)
    size = end - pool
    require(largest_small == min(size - _FIRST_HEADER, PAGE_SIZE - 1), "the pool's max to follow from its size")

    used = {}
    for block, (last, end, _) in memory.chain(pool, 3, next_index=2):
        start = block + (_FIRST_HEADER if block == pool else _LATER_HEADER)
        require(end - block == size and start <= last <= end, "pool blocks of one size, filled within bounds")
        used[block] = (start, last - start)
    require(current in used, "the pool's current block to be one of its blocks")

    allocations = [allocation for _, (_, allocation) in memory.chain(large, 2, next_index=0) if allocation]
    # With NGX_DEBUG_PALLOC everything goes to the large list, the cycle too.
    require(located.address in (pool + _FIRST_HEADER, *allocations), "ngx_cycle to be its pool's first allocation")
    handlers = [handler for _, (handler, _, _) in memory.chain(cleanup, 3, next_index=2)]

    items = []
    if detail != "numbers":
        items += [Item("cleanup", "", memory.code_location(handler)) for handler in handlers]
    if detail == "contents":
        items += [Item("pool text", "", run) for span in used.values() for run in printable_runs(memory.read(*span))]
    values = {
        "pool.cycle_used": sum(length for _, length in used.values()),
        "pool.cycle_blocks": len(used),
        "pool.cycle_large": len(allocations),
        "pool.cycle_cleanup": len(handlers),
    }
    return Reading(values, items)
