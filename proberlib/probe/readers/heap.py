"""Counts live malloc blocks exactly, by walking glibc's chunk headers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from proberlib.probe.evidence import Change, Kind, counted
from proberlib.probe.memory import Memory, Unreadable, printable_runs, require
from proberlib.probe.sections import Process, Reading
from proberlib.probe.snapshot import Item

# With no caches, no mmapped chunks and one arena, every block lies in [heap] and every free shows in a header.
TUNABLES = "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0:glibc.malloc.mmap_max=0:glibc.malloc.arena_max=1"
FOREIGN_ALLOCATOR = "nginx does not allocate from glibc's heap (ASan, jemalloc and valgrind bring their own)"

_WINDOW = 1 << 20
_HEADER = 16
_MALLOC_STEP = 16
_MAX_PREVIEWS = 200_000


def read(process: Process) -> Reading:
    memory, detail = process.memory, process.detail
    spans = [mapping for mapping in memory.mappings if mapping.path == "[heap]"]
    if not spans or not spans[0].start <= process.cycle.pool < spans[-1].end:
        raise Unreadable(FOREIGN_ALLOCATOR)
    break_address = memory.glibc_global("__curbrk")
    if break_address is None:
        raise Unreadable("nginx does not run on glibc, or its libc was replaced on disk after it started")
    if not _started_with_tunables(memory):
        raise Unreadable(f"freed blocks would look live; start nginx with GLIBC_TUNABLES={TUNABLES}")

    blocks = list(_live_chunks(memory, spans[0].start, memory.word(break_address)))
    sizes = Counter(size for _, size in blocks)
    items: Counter[Item] = Counter()
    if detail != "numbers":
        items.update({Item("heap", str(size)): count for size, count in sizes.items()})
    if detail == "contents":
        for address, size in blocks[-_MAX_PREVIEWS:]:
            runs = printable_runs(memory.read(address + _HEADER, min(size - 8, 256)))
            items.update(Item("heap text", str(size), run) for run in runs[:1])
    return Reading({"heap_chunks": len(blocks), "heap_bytes": sum(s * n for s, n in sizes.items())}, items)


def _started_with_tunables(memory: Memory) -> bool:
    # nginx overwrites /proc/PID/environ with its title, but keeps the array after argv pointing at copies.
    argv = memory.word(memory.nginx["ngx_os_argv"])
    entry = argv + 8 * (memory.integer(memory.nginx["ngx_argc"]) + 1)
    while address := memory.word(entry):
        name, _, value = memory.string(address, 1024).decode(errors="replace").partition("=")
        if name == "GLIBC_TUNABLES":
            in_force = dict(setting.partition("=")[::2] for setting in value.split(":"))
            return all(in_force.get(k) == v for k, _, v in (s.partition("=") for s in TUNABLES.split(":")))
        entry += 8
    return False


def _live_chunks(memory: Memory, start: int, end: int) -> Iterator[tuple[int, int]]:
    """The address and size of each. A chunk's liveness is the lowest bit of the next chunk's size word."""
    address, previous_size = start, 0
    while address < end:
        window_start = address
        window_end = min(address + _WINDOW, end)
        require(window_end - address >= _HEADER, "the last heap chunk to end at the break")
        words = memoryview(memory.read(address, (window_end - address) & ~7)).cast("Q")
        while address + _HEADER <= window_end:
            header = words[(address - window_start + 8) >> 3]
            size = header & ~7
            if size < 32 or size & 15:
                require(False, "heap chunks of at least 32 bytes, in multiples of 16")
            if header & 1 and previous_size:
                yield address - previous_size, previous_size
            address += size
            previous_size = size
    require(address == end, "the last heap chunk to end at the break")


def _without_padding(blocks: Counter[Item]) -> Counter[Item]:
    """malloc throws in a remainder that is too small to keep, so a few blocks of any one leak are a size up."""
    merged = blocks.copy()
    for block in sorted(blocks, key=lambda block: int(block.label)):
        padded = Item("heap", str(int(block.label) + _MALLOC_STEP))
        if 0 < 2 * merged[padded] <= merged[block]:
            merged[block] += merged.pop(padded)
    return merged


def _texts(change: Change) -> Counter[Item]:
    """Text also changes in blocks that merely live on, so only sizes that multiplied count."""
    blocks = change.gained("heap")
    return +Counter({text: blocks[Item("heap", text.label)] for text in change.gained("heap text")})


KINDS = {
    "heap": Kind(
        lambda item, n: f"{counted(n, 'block')} of {item.label} bytes",
        lambda change: _without_padding(change.gained("heap")),
    ),
    "heap text": Kind(lambda item, _: f'"{item.note}"', _texts, heading="the blocks hold: "),
}
