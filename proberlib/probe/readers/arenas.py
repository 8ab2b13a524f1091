"""How much of each large block and mapping is written. That shows a module's own allocator filling them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise

from proberlib.probe import spans
from proberlib.probe.evidence import Change, EvidenceKind
from proberlib.probe.memory import PAGE_SIZE, Memory
from proberlib.probe.procfs import Mapping
from proberlib.probe.readers import heap, mappings
from proberlib.probe.sections import Process, Reading
from proberlib.probe.snapshot import Item
from proberlib.probe.spans import Span

_ZEROED = bytes(PAGE_SIZE)
# malloc fills a new block with this byte under the MALLOC_PERTURB_ that proberlib sets.
_PERTURBED = b"\x5a" * PAGE_SIZE
_HUGE_PAGE = 2 << 20
_PIECE = 1 << 20
_MAX_GUARD = 64 << 10
_OPEN_FILE_DATA = 32


def read(process: Process) -> Reading:
    memory = process.memory
    log_buffers = set(_log_buffers(memory, process.cycle.open_file_list))
    written: Counter[Item] = Counter()
    for block in heap.live_blocks(process).large:
        if block.start not in log_buffers:
            written[Item("arena", hex(block.start), "block")] = _written_kb(memory, block, [_PERTURBED, _ZEROED])
    for run in spans.touched(memory, mappings.unmanaged(process, _allocated(memory.mappings))):
        # The kernel may supply a huge page at the first touch, so only the contents of a long run can tell.
        size = run.size // 1024
        if run.size >= _HUGE_PAGE:
            size = _written_kb(memory, run, [_ZEROED])
        written[Item("arena", hex(run.start), "mapping")] = size
    return Reading({"arena_kb": written.total()}, written)


def _log_buffers(memory: Memory, open_file_list: int) -> Iterator[int]:
    """`access_log buffer=` fills slowly too, but is known to be used again."""
    for file in memory.elements(open_file_list):
        if data := memory.word(file + _OPEN_FILE_DATA):
            yield memory.word(data)


def _allocated(all_mappings: list[Mapping]) -> Iterator[Mapping]:
    """Not static variables, which follow their file's data, nor a thread's stack, which follows its guard page."""
    for below, mapping in pairwise(all_mappings):
        is_static = below.permissions == "rw-p" and below.path.startswith("/")
        is_stack = below.permissions == "---p" and below.end - below.start <= _MAX_GUARD < mapping.end - mapping.start
        is_fixed = below.end == mapping.start and (is_static or is_stack)
        if mapping.is_anonymous and mapping.permissions == "rw-p" and not is_fixed:
            yield mapping


def _written_kb(memory: Memory, span: Span, blanks: Sequence[bytes]) -> int:
    """`blanks` are what an unwritten page may hold. Only the first of them that occurs in the span counts.

    So a page of zeros is written in a block that malloc filled, and unwritten in one from calloc. The whole span is
    searched, since an allocator may start at either end of it.
    """
    pages = span.size // PAGE_SIZE
    end = span.start + pages * PAGE_SIZE
    counts = dict.fromkeys(blanks, 0)
    for start in range(span.start, end, _PIECE):
        data = memory.read(start, min(_PIECE, end - start))
        for blank in blanks:
            counts[blank] += sum(data.startswith(blank, offset) for offset in range(0, len(data), PAGE_SIZE))
    unwritten = next((count for count in counts.values() if count), 0)
    return (pages - unwritten) * PAGE_SIZE // 1024


def _by_place(change: Change) -> Counter[Item]:
    places: Counter[Item] = Counter()
    for item, size in change.gained("arena").items():
        places[Item("arena", "", item.note)] += size
    for item, size in change.lost("arena").items():
        places[Item("arena", "", item.note)] -= size
    return +places


def _words(item: Item, size: int) -> str:
    place = "large heap blocks" if item.note == "block" else "anonymous mappings"
    return f"{size} kB more written in {place}, as when a module's own allocator hands them out in pieces"


KINDS = {"arena": EvidenceKind(_words, _by_place)}
