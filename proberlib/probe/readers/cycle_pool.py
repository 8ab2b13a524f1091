"""The cycle pool: memory that nginx gives back only at a reload."""

from __future__ import annotations

from typing import NamedTuple

from proberlib.probe import cycle, ngx_pool
from proberlib.probe.cycle import Cycle
from proberlib.probe.evidence import EvidenceKind, counted, handler_in_words
from proberlib.probe.memory import Memory, Unreadable, printable_runs, require
from proberlib.probe.sections import Process, Reading
from proberlib.probe.snapshot import Item
from proberlib.probe.spans import Span

_LINK = 16
KINDS = {
    "cleanup": EvidenceKind(lambda item, n: f"{counted(n, 'cleanup handler')}: {handler_in_words(item.note)}"),
    "pool text": EvidenceKind(lambda item, _: f'"{item.note}"', heading="new in the cycle pool: "),
}


class _Pool(NamedTuple):
    used: list[Span]
    blocks: int
    large: list[int]
    first_cleanup: int


def read(process: Process) -> Reading:
    memory, located = process.memory, process.cycle
    pool = _without_blocks(memory, located) if located.no_pool else _stock(process)
    handlers = [handler for _, (handler, _, _) in memory.chain(pool.first_cleanup, 3, next_index=2)]

    items = []
    if process.detail != "numbers":
        items += [Item("cleanup", "", memory.code_location(handler)) for handler in handlers]
    if process.detail == "contents":
        texts = (run for part in pool.used for run in printable_runs(memory.read(part.start, part.size)))
        items += [Item("pool text", "", text) for text in texts]
    values = {
        "pool.cycle_used": sum(part.size for part in pool.used),
        "pool.cycle_blocks": pool.blocks,
        "pool.cycle_large": len(pool.large),
        "pool.cycle_cleanup": len(handlers),
    }
    return Reading(values, items)


def _blocks(memory: Memory) -> list[ngx_pool.PoolBlock]:
    return ngx_pool.blocks(memory, cycle.pool_of(memory))


def block_addresses(process: Process) -> set[int]:
    """A large conf has thousands. If they cannot be listed, this has only the first."""
    try:
        return {block.whole.start for block in process.once(_blocks)}
    except Unreadable:
        return {cycle.pool_of(process.memory)}


def _stock(process: Process) -> _Pool:
    memory, located = process.memory, process.cycle
    parts = [block.filled for block in process.once(_blocks)]
    large = ngx_pool.large_allocations(memory, located.pool)
    # With NGX_DEBUG_PALLOC everything goes to the large list, the cycle too.
    require(located.address in (parts[0].start, *large), "ngx_cycle to be its pool's first allocation")
    return _Pool(parts, len(parts), large, ngx_pool.first_cleanup(memory, located.pool))


def _without_blocks(memory: Memory, located: Cycle) -> _Pool:
    """The no-pool patch makes a pool a list of blocks. As with NGX_DEBUG_PALLOC, only the links count as used."""
    words = memory.words(located.pool, 8)
    log = memory.word(located.address + 16)
    require(log in words[2:], "the pool's last member to be the cycle's log")
    links = dict(memory.chain(words[0], 2, next_index=0))
    large = [allocation for _, allocation in links.values() if allocation]
    require(located.address in large, "ngx_cycle to be its pool's first allocation")
    return _Pool([Span(link, link + _LINK) for link in links], 1, large, words[words.index(log) - 1])
