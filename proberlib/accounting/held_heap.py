"""Gives every live block of a heap to the thing that holds it. A block that nothing leads to is lost.

In nginx nearly everything leads to everything else, through the cycle, the confs and the connections. So the cycle pool
and the connections are given away first, and no path goes through what has an owner. The other roots then take turns,
from the most telling to the least, and each takes what is still free. Within a turn, a block goes to the root that is
the fewest pointers away.

A busy worker moves pointers while we read, so a block in use can seem lost. Everything is then read once more. A block
stays lost only if it is still there, its pages are unchanged, and still nothing points to it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from proberlib.accounting import holders, regions, structures
from proberlib.accounting.blocks import BlockState, BlockTable, walk
from proberlib.accounting.graph import claim
from proberlib.accounting.holders import Holder, HolderNumbers
from proberlib.accounting.pages import Numbers, ProcessPages, numbers
from proberlib.accounting.parts import PartKind
from proberlib.accounting.regions import Region, RegionKind
from proberlib.accounting.roots import Root, Roots
from proberlib.accounting.scan import HeapScan
from proberlib.accounting.structures import Clients, PoolMemory
from proberlib.probe.cycle import Cycle
from proberlib.probe.spans import Span


class HeldHeap:
    def __init__(self, pages: ProcessPages, cycle: Cycle, main: Region, lua: Sequence[Span]) -> None:
        mark = pages.memory.rest_mark()
        self.pages, self._cycle, self._lua = pages, cycle, lua
        self.table = BlockTable(pages, regions.all_regions(pages, main, lua))
        self.clients = structures.clients_of(pages.memory, cycle)
        self.holders = HolderNumbers()
        self._scan = HeapScan(pages, self.table)
        self.is_pool = self._scan.is_pool
        self.is_traced = self._scan.links is not None
        """False if the heap has more pointers than we may keep."""

        of_cycle, of_clients = self._give_cycle_pool(), self._give_clients(self.clients)
        self._roots = Roots(pages, cycle, self.table, self.holders)
        if self.is_traced:
            self._take_turns(of_cycle, of_clients)
        # A stale pointer of malloc's can look like the start of a fast bin, so only what nothing holds may be in one.
        claim(self.table.owners, self._scan.freed.in_fast_bins(), BlockState.CACHED)
        if not self.is_traced:
            self.table.owners[self.table.owners == BlockState.UNREACHED] = self.holders.of(holders.UNTRACED)
        elif mark is None or mark != pages.memory.rest_mark():
            self._doubt_the_lost()

    def _give_cycle_pool(self) -> Numbers:
        pool = structures.pool_at(self.pages.memory, self._cycle.pool)
        blocks = pool.blocks if pool else []
        return self._give(
            [self._cycle.pool, self._cycle.address, *(block.start for block in blocks)], holders.CYCLE_POOL
        )

    def _give_clients(self, clients: Clients) -> Numbers:
        """Returns the pools. The slots are left out, since the free ones are full of stale pointers."""
        self._give([array.start for array in clients.arrays], holders.SLOTS)
        of_connections = self._give(_allocations(clients.connection_pools), holders.CONNECTION_POOLS)
        return np.concatenate([of_connections, self._give(_allocations(clients.request_pools), holders.REQUEST_POOLS)])

    def _take_turns(self, of_cycle: Numbers, of_clients: Numbers) -> None:
        roots = self._roots
        self._follow(roots.in_modules())
        self._follow(roots.in_confs())
        self._follow_from(of_cycle, "the cycle pool")
        self._follow(roots.in_other_files())
        self._follow_from(of_clients, "open connections")
        self._follow(roots.in_spans(self.clients.slots, "open connections"))
        self._follow(roots.in_timers(self._scan.timer_nodes))
        self._follow(roots.in_lua(self._lua))
        self._follow_doubtful_links()
        self._follow(roots.in_doubtful_places(self._lua))
        # A mapping is never called lost, since its address is often kept in a form that we would not know.
        mappings = numbers(one.start for one in self.table.regions if one.kind is RegionKind.PLAIN_MAPPING)
        self._follow_from(self._give(mappings, Holder(PartKind.OTHER, "anonymous mappings")), "an anonymous mapping")

    def _give(self, addresses: Iterable[int], holder: Holder) -> Numbers:
        _, blocks = self.table.pointed_at(numbers(addresses))
        return claim(self.table.owners, blocks, self.holders.of(holder))

    def _follow(self, roots: Iterable[Root]) -> None:
        taken = [np.empty(0, np.uint32)]
        for words, owners in roots:
            indexes, blocks = self._scan.pointed_at(words)
            claimants = np.broadcast_to(owners, words.shape)[indexes]
            taken.append(claim(self.table.owners, blocks, claimants).astype(np.uint32))
        self._spread(np.concatenate(taken))

    def _follow_from(self, blocks: Numbers, name: str) -> None:
        """What these blocks lead to is held by `name`. They keep their own owners."""
        own = self.table.owners[blocks]
        self.table.owners[blocks] = self.holders.held_by(name)
        self._spread(blocks)
        self.table.owners[blocks] = own

    def _follow_doubtful_links(self) -> None:
        assert self._scan.links is not None
        sources = self._scan.links.trust_all()
        self._spread(sources[self.table.owners[sources] != BlockState.UNREACHED])

    def _spread(self, blocks: Numbers) -> None:
        assert self._scan.links is not None
        self._scan.links.spread(self.table.owners, blocks)

    def _doubt_the_lost(self) -> None:
        if self.table.owners.all():
            return
        for blocks in self._gone_since():
            claim(self.table.owners, blocks, BlockState.IN_FLUX)
        for blocks in self._scan.stirred_blocks():
            self._spread(claim(self.table.owners, blocks, BlockState.IN_FLUX))
        roots = self._roots
        clients = structures.clients_of(self.pages.memory, self._cycle)
        in_slots = roots.in_spans(clients.slots, "open connections")
        for again in roots.in_modules(), roots.in_other_files(), in_slots, roots.in_lua(self._lua):
            self._follow(again)
        self._follow(roots.in_doubtful_places(self._lua))

    def _gone_since(self) -> Iterator[Numbers]:
        """The blocks at whose place a second walk finds no block in use."""
        is_still_there = np.zeros(len(self.table), np.bool_)
        for region in self.table.regions:
            for starts, states in walk(self.pages, region):
                in_use = starts[states == BlockState.UNREACHED]
                blocks = self.table.containing(in_use)
                is_still_there[blocks[self.table.starts(blocks) == in_use]] = True
        for blocks in self.table.batches():
            yield blocks[~is_still_there[blocks]]


def _allocations(pools: Iterable[PoolMemory]) -> Iterator[int]:
    for pool in pools:
        yield from (block.start for block in pool.blocks)
        yield from pool.large
