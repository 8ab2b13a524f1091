"""What nginx's own structures say about its memory, under any allocator: its pools, its connections and its modules."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from proberlib.accounting.pages import Numbers, as_words
from proberlib.probe import ngx_pool
from proberlib.probe.cycle import Cycle
from proberlib.probe.memory import Memory, Unreadable, require
from proberlib.probe.readers import connections
from proberlib.probe.spans import Span

# In ngx_connection_t, in words. The pool follows the log, and the listener comes before both.
_DESCRIPTOR, _CONNECTION_POOL = 3, 11
_NO_DESCRIPTOR = 0xFFFFFFFF
_MAX_MODULES = 4096
_SLOTS_AT_A_TIME = 4096


class PoolMemory(NamedTuple):
    blocks: list[Span]
    large: list[int]


def pool_at(memory: Memory, address: int) -> PoolMemory | None:
    """None for anything else, and for a pool that a busy worker has destroyed since."""
    try:
        blocks = [block.whole for block in ngx_pool.blocks(memory, address)]
        return PoolMemory(blocks, ngx_pool.large_allocations(memory, address))
    except Unreadable:
        return None


def filled_parts(memory: Memory, cycle: Cycle) -> list[Span]:
    """Of the cycle pool's blocks, the oldest first. OpenResty's no-pool patch leaves it none."""
    if cycle.no_pool:
        return []
    return [block.filled for block in ngx_pool.blocks(memory, cycle.pool)]


class Clients(NamedTuple):
    arrays: list[Span]
    """The slots that `worker_connections` asks for, and their events."""
    slots: list[Span]
    """Those in use."""
    connection_pools: list[PoolMemory]
    request_pools: list[PoolMemory]


def clients_of(memory: Memory, cycle: Cycle) -> Clients:
    """A master has none."""
    found = Clients([], [], [], [])
    if not cycle.connections:
        return found
    slot_words, event_size = connections.strides(memory, cycle)
    count = cycle.connection_count
    found.arrays.append(Span(cycle.connections, cycle.connections + 8 * slot_words * count))
    for events in cycle.read_events, cycle.write_events:
        found.arrays.append(Span(events, events + event_size * count))
    for address, slot in _slots_in_use(memory, found.arrays[0], slot_words):
        found.slots.append(Span(address, address + 8 * slot_words))
        # The channel to the master borrows the cycle pool.
        pool = pool_at(memory, slot[_CONNECTION_POOL]) if slot[_CONNECTION_POOL] != cycle.pool else None
        if pool:
            found.connection_pools.append(pool)
        # A request is the first thing in its own pool. A connection to an upstream leads to the same request.
        if memory.read_up_to(slot[0], 4) == b"HTTP" and memory.read_up_to(slot[0] + 8, 8) == as_bytes(address):
            pool = pool_at(memory, slot[0] - ngx_pool.HEADER)
            if pool:
                found.request_pools.append(pool)
    return found


def as_bytes(word: int) -> bytes:
    return struct.pack("Q", word)


def _slots_in_use(memory: Memory, array: Span, slot_words: int) -> Iterator[tuple[int, list[int]]]:
    step = 8 * slot_words * _SLOTS_AT_A_TIME
    for start in range(array.start, array.end, step):
        slots = as_words(memory.read(start, min(step, array.end - start))).reshape(-1, slot_words)
        for index in (slots[:, _DESCRIPTOR] & _NO_DESCRIPTOR != _NO_DESCRIPTOR).nonzero()[0].tolist():
            yield start + 8 * slot_words * index, slots[index].tolist()


class LoadedModule(NamedTuple):
    name: str
    address: int
    family: bytes
    """Such as b"HTTP" or b"CORE"."""
    place: int
    """Among all modules."""
    place_in_family: int


# Several steps of one account ask for them.
@lru_cache(maxsize=1)
def modules_of(memory: Memory, cycle: Cycle) -> Sequence[LoadedModule]:
    require(cycle.module_count <= _MAX_MODULES, "a plausible number of modules")
    modules = []
    for address in memory.words(cycle.modules, cycle.module_count):
        place_in_family, place, name, *_ = memory.words(address, 3)
        family = memory.read(address + 72, 4)
        text = memory.string(name, 100).decode(errors="replace")
        modules.append(LoadedModule(text, address, family, place, place_in_family))
    return modules


_FAMILIES = {"ngx_http_module": (b"HTTP", 3), "ngx_stream_module": (b"STRM", 2), "ngx_mail_module": (b"MAIL", 2)}


def confs_of(memory: Memory, cycle: Cycle, modules: Sequence[LoadedModule], pool: list[Numbers]) -> dict[int, str]:
    """By its address, the module of each conf struct. `pool` has the words of the cycle pool.

    Every server and location has a context, with an array of confs for each level. All contexts of a family begin
    with the same word, the address of its main confs, and that is how they are found.
    """
    confs: dict[int, str] = {}
    top = memory.words(memory.word(cycle.address), len(modules))
    for parent in modules:
        context = top[parent.place]
        if parent.name not in _FAMILIES:
            confs[context] = parent.name
        elif context:
            family, levels = _FAMILIES[parent.name]
            names = {module.place_in_family: module.name for module in modules if module.family == family}
            in_order = [names[place] for place in sorted(names)]
            arrays = set(memory.words(context, levels))
            main_confs = memory.word(context)
            for words in pool:
                for index in (words == main_confs).nonzero()[0].tolist():
                    arrays.update(words[index : index + levels].tolist())
            for array in sorted(arrays):
                with suppress(Unreadable):
                    confs.update(zip(memory.words(array, len(in_order)), in_order, strict=True))
    confs.pop(0, None)
    return confs
