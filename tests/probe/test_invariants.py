"""A layout other than the expected one must give "unavailable", never a plausible figure."""

import struct
from contextlib import closing

import pytest

from proberlib.probe import cycle
from proberlib.probe.gauges import Unavailable
from proberlib.probe.memory import Memory, Unreadable
from proberlib.probe.readers import connections, cycle_pool, heap, timers, zones
from proberlib.probe.sections import Process


class Distorted(Memory):
    """A real worker's memory in which one word reads differently. The worker itself is not touched."""

    at = None

    def read(self, address, size):
        data = bytearray(super().read(address, size))
        if self.at is not None and address <= self.at <= address + size - 8:
            struct.pack_into(
                "Q", data, self.at - address, self.change(struct.unpack_from("Q", data, self.at - address)[0])
            )
        return bytes(data)


def first_zone(memory, located):
    return memory.word(memory.word(located.zone_list + 8) + 8)


def heap_start(memory, _):
    return next(mapping.start for mapping in memory.mappings if mapping.path == "[heap]")


WORDS = {
    "an anchor in the cycle": (cycle_pool, lambda _, c: c.zone_list + 48),
    "the pool's end": (cycle_pool, lambda _, c: c.pool + 8),
    "the pool's max": (cycle_pool, lambda _, c: c.pool + 32),
    "the pool's current block": (cycle_pool, lambda _, c: c.pool + 40),
    "the second block's end": (cycle_pool, lambda m, c: m.word(c.pool + 16) + 8),
    "slot 0's read event": (connections, lambda _, c: c.connections + 8),
    "a link of the free list": (connections, lambda _, c: c.free_connections),
    "the number of slots": (connections, lambda _, c: c.zone_list + 56),
    "the timer tree's insert": (timers, lambda m, _: m.nginx["ngx_event_timer_rbtree"] + 16),
    "the slab's min_size": (zones, lambda m, c: first_zone(m, c) + 16),
    "the slab's stats": (zones, lambda m, c: first_zone(m, c) + 72),
    "the slab's free count": (zones, lambda m, c: first_zone(m, c) + 80),
    "the slab's end": (zones, lambda m, c: first_zone(m, c) + 96),
    "the first chunk's size": (heap, lambda m, c: heap_start(m, c) + 8),
    "the break": (heap, lambda m, _: m.glibc_global("__curbrk")),
}


def read(reader, memory):
    process = Process(memory.pid, "numbers")
    process.raw_memory = memory
    return reader.read(process)


def is_rejected(reader, memory):
    try:
        return any(isinstance(value, Unavailable) for value in read(reader, memory).values.values())
    except Unreadable:
        return True


@pytest.fixture
def memory(serve):
    server = serve(http="limit_conn_zone $uri zone=z:1m;")
    with closing(Distorted(server.snapshot("pid")["pid"])) as memory:
        yield memory


def test_each_shifted_word_is_noticed(memory):
    located = cycle.locate(memory)
    addresses = {name: find(memory, located) for name, (_, find) in WORDS.items()}
    assert not [name for name, (reader, _) in WORDS.items() if is_rejected(reader, memory)]

    memory.change = lambda word: word - 8
    accepted = []
    for name, (reader, _) in WORDS.items():
        memory.at = addresses[name]
        if not is_rejected(reader, memory):
            accepted.append(name)
    assert accepted == []


def test_a_list_that_loops_ends_the_walk(memory):
    first_block = cycle.locate(memory).pool
    memory.at, memory.change = memory.word(first_block + 16) + 16, lambda _: first_block
    with pytest.raises(Unreadable, match="a list that ends"):
        read(cycle_pool, memory)
