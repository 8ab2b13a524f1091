"""Readings of a large heap may leave out what holds still, or read ahead, but must end with the exact numbers."""

import os
import struct
from contextlib import closing

import pytest

from proberlib.probe import checkpoints, cycle
from proberlib.probe.allocators import glibc, read_ahead, still_windows
from proberlib.probe.allocators.glibc import begins_chunks as begins
from proberlib.probe.memory import Memory

BLOCKS = 250_000


@pytest.fixture
def server(serve):
    server = serve("leak malloc size=16;", http=f"leaky_blocks {BLOCKS};")
    server.get()
    return server


def blocks_after_requests(server, count):
    found = []
    for _ in range(count):
        server.get()
        found.append(server.snapshot("heap_chunks").number("heap_chunks"))
    return found


def cut_an_old_block_in_two(pid):
    """As when a module frees a block from its start, and takes two smaller ones that fill the same place."""
    with closing(Memory(pid)) as memory:
        blocks = enumerate(glibc.live_blocks(memory, cycle.pool_of(memory)).backwards())
        block = next(span.start for number, (span, size) in blocks if number > BLOCKS // 8 and size == 64)
    with open(f"/proc/{pid}/mem", "r+b", buffering=0) as file:
        for header in block - 8, block + 24:
            os.pwrite(file.fileno(), struct.pack("Q", 33), header)


def test_a_leak_is_counted_exactly_while_most_of_the_heap_is_left_out(server):
    [before], worker, left_out = blocks_after_requests(server, 1), server.snapshot("pid")["pid"], []

    def series():
        counts = blocks_after_requests(server, 5)
        left_out.append(sum(span.size for span in still_windows.of(worker).left_out))
        return counts

    assert still_windows.left_out_during(series) == list(range(before + 1, before + 6))
    [size] = left_out
    assert size > 24 * BLOCKS


def test_a_series_that_missed_a_change_is_done_again(server):
    [before], worker, runs = blocks_after_requests(server, 1), server.snapshot("pid")["pid"], []

    def series():
        counts = [server.snapshot("heap_chunks").number("heap_chunks"), *blocks_after_requests(server, 3)]
        if not runs:
            cut_an_old_block_in_two(worker)
        runs.append([count - before for count in counts + blocks_after_requests(server, 1)])
        return runs[-1]

    assert still_windows.left_out_during(series) == [5, 6, 7, 8, 9]
    assert runs[0] == [0, 1, 2, 3, 4]


@pytest.mark.skipif(len(os.sched_getaffinity(0)) == 1, reason="one core reads nothing ahead")
def test_a_heap_that_is_read_ahead_shows_each_change(server, monkeypatch):
    monkeypatch.setattr(read_ahead, "_FEWEST_WINDOWS", 1)
    [before], worker = blocks_after_requests(server, 1), server.snapshot("pid")["pid"]
    with closing(Memory(worker)) as memory:
        assert sum(span.size for span in read_ahead.checksums(memory)) > 24 * BLOCKS
        with checkpoints.at_each_checkpoint(lambda: None):
            assert read_ahead.checksums(memory) == {}

    assert blocks_after_requests(server, 2) == [before + 1, before + 2]
    cut_an_old_block_in_two(worker)
    assert blocks_after_requests(server, 1) == [before + 4]


def test_the_widest_windows_count_the_same_blocks(server, monkeypatch):
    def blocks():
        with closing(Memory(server.snapshot("pid")["pid"])) as memory:
            found = glibc.live_blocks(memory, cycle.pool_of(memory))
            return found.sizes, found.aligned, found.pool_blocks, found.large

    usual = blocks()
    monkeypatch.setattr(glibc, "_VERY_WIDE_FROM", glibc._WIDE_FROM)
    assert (blocks(), usual[0].total() > BLOCKS) == (usual, True)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) == 1, reason="one core reads nothing ahead")
@pytest.mark.parametrize("guesses_right", [True, False])
def test_a_first_reading_in_parts_counts_the_same_blocks(server, monkeypatch, guesses_right):
    def blocks():
        monkeypatch.setattr(read_ahead, "_last_windows", {})
        monkeypatch.setattr(glibc, "_remembered", {})
        with closing(Memory(worker)) as memory:
            found = glibc.live_blocks(memory, cycle.pool_of(memory))
            return found.sizes, found.aligned, found.pool_blocks, found.large

    def noting(*arguments):
        walked_ahead.append(walk_ahead(*arguments))
        return walked_ahead[-1]

    worker, walk_ahead, walked_ahead = server.snapshot("pid")["pid"], glibc._walk_ahead, []
    usual = blocks()
    monkeypatch.setattr(glibc, "_VERY_WIDE_FROM", glibc._WIDE_FROM)
    monkeypatch.setattr(read_ahead, "_FEWEST_BYTES", 1)
    monkeypatch.setattr(glibc, "_walk_ahead", noting)
    if not guesses_right:
        monkeypatch.setattr(glibc, "begins_chunks", lambda memory, address, end: not begins(memory, address, end))
    assert blocks() == usual
    assert len(walked_ahead) > 1
    assert all(walked_ahead) or not guesses_right
