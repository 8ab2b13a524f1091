"""The walk of glibc's heap, on made-up heaps whose blocks are known."""

import random
import sys
from array import array
from collections import Counter

import numpy as np
import pytest

from proberlib.probe.allocators import chunks, glibc, many_chunks
from proberlib.probe.memory import Memory, UnknownLayout
from proberlib.probe.procfs import Mapping

START = 0x5600_0000_0000
BREAK = 8
SIZES = [32] * 60 + [48] * 60 + [64, 112, 128, 144, 1040, 4080, 4096, 4112] * 6 + [16384, 16400]


class Heap(Memory):
    """Its blocks are full of words that could be sizes. `live` has the size of each block in use, by its header."""

    pid = 0

    def __init__(self, chance, sizes):
        total = sum(sizes)
        filling = [0, 32, 33, 48, 49, 65, 97, 24, 4097, -15, START, 1 << 62]
        self.contents = array("q", chance.choices(filling, k=997)) * (total // 8 // 997 + 1)
        del self.contents[total // 8 :]
        self.mappings = [Mapping(START, START + total, "rw-p", "[heap]")]
        self.live, self.pools, self.headers = {}, [], []
        address, is_after_free = START, False
        for size in sizes:
            self.headers.append(address)
            self.put(address + 8, size + (not is_after_free))
            self.put(address + 24, 0)
            is_top = address + size == START + total
            is_after_free = not (is_after_free or is_top) and chance.random() < 0.1
            if is_after_free:
                self.put(address + size, size)
            elif not is_top:
                self.live[address] = size
                if size > 112 and chance.random() < 0.3:
                    self.put(address + 24, address + size)
                    self.pools.append(address + 16)
            address += size

    def put(self, address, word):
        self.contents[(address - START) // 8] = word

    def glibc_global(self, _):
        return BREAK

    def read_up_to(self, address, size):
        if address == BREAK:
            return array("q", [self.mappings[0].end]).tobytes()
        return bytes(memoryview(self.contents).cast("B")[address - START : address - START + size])


def summary(module, words):
    try:
        return module.summarize(START, words)
    except UnknownLayout as error:
        return str(error)


def test_numpy_finds_what_a_plain_loop_finds_also_in_a_damaged_heap():
    chance, outcomes = random.Random(1), Counter()
    for _ in range(300):
        heap = Heap(chance, chance.choices(SIZES, k=chance.choice([1, 2, 3, 8, 9, 64, 200])))
        for header in chance.choices(heap.headers, k=chance.choice([0, 0, 1, 3])):
            wrong = chance.choice(
                [0, 17, 1 << 18, 32, 41, 64, 81, -1, -(1 << 63), (1 << 47) - 15, 1 << 47, (1 << 63) - 15]
            )
            heap.put(header + chance.choice([0, 8, 24]), wrong)
        words = memoryview(heap.contents)[: chance.randint(0, len(heap.contents))]

        assert many_chunks.size_indexes(np.asarray(words)).tolist() == chunks.size_indexes(words)
        plain = summary(chunks, words)
        assert summary(many_chunks, words) == plain
        outcomes[type(plain)] += 1
    assert min(outcomes[str], outcomes[chunks.Window]) > 30


@pytest.fixture
def large_heap():
    """It is read in narrow windows, in wide ones, and with numpy. A narrow one follows each huge chunk."""
    chance = random.Random(2)
    sizes = [*chance.choices(SIZES, k=10_000), *[32] * 30_000, *chance.choices(SIZES, k=5_000)]
    sizes[-3000] = sizes[-3001] = sizes[-2000] = 300_000
    return Heap(chance, sizes)


def test_every_block_of_a_large_heap_is_counted(large_heap):
    live, pools = large_heap.live, large_heap.pools
    blocks = glibc.live_blocks(large_heap, START)
    assert blocks.sizes == Counter(live.values())
    assert blocks.pool_blocks == pools
    large = [header + 16 for header, size in live.items() if size >= 16384]
    assert [span.start for span in blocks.large] == [block for block in large if block not in pools]
    assert [(span.start - 16, size) for span, size in blocks.backwards()] == list(reversed(live.items()))


def test_a_change_deep_in_a_large_heap_shows_in_the_next_reading(large_heap):
    before = glibc.live_blocks(large_heap, START).sizes
    header = [header for header, size in large_heap.live.items() if size == 64][-20]
    large_heap.put(header + 8, large_heap.word(header + 8) - 32)
    large_heap.put(header + 40, 33)
    after = glibc.live_blocks(large_heap, START).sizes
    assert (after - before, before - after) == ({32: 2}, {64: 1})

    large_heap.put(header + 40, 41)
    with pytest.raises(UnknownLayout, match="multiples of 16"):
        glibc.live_blocks(large_heap, START)


def test_only_a_heap_of_many_blocks_needs_numpy(large_heap, monkeypatch):
    monkeypatch.setattr(glibc, "_remembered", {})
    monkeypatch.setattr(many_chunks, "summarize", lambda *_: sys.exit("numpy"))
    assert glibc.live_blocks(Heap(random.Random(3), [16400] * 500), START).sizes.keys() == {16400}
    with pytest.raises(SystemExit, match="numpy"):
        glibc.live_blocks(large_heap, START)
