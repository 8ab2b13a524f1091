"""What a process has mapped, beside its stack and the heaps that other gauges count."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress

from proberlib.probe import procfs, spans
from proberlib.probe.allocators import asan, luajit
from proberlib.probe.evidence import Change, EvidenceKind, without_numbers
from proberlib.probe.procfs import Mapping
from proberlib.probe.sections import Process, Reading
from proberlib.probe.snapshot import Item
from proberlib.probe.spans import Span


def read(process: Process) -> Reading:
    mappings = _mappings(process)
    sanitized = asan.is_loaded(mappings)
    writable = [m for m in mappings if m.is_anonymous and "w" in m.permissions]
    private = unmanaged(process, (m for m in writable if m.permissions == "rw-p"))
    size = sum(span.size for span in private) + sum(m.end - m.start for m in writable if m.permissions != "rw-p")

    others: Counter[Item] = Counter()
    for m in mappings:
        if not m.is_anonymous and not m.path.startswith("["):
            others[Item("mapping", m.path)] += (m.end - m.start) >> 10
        # A JIT compiler's code is bounded, and ASan's heap grows into what it has reserved.
        elif m.is_anonymous and m.permissions[1:3] == "--" and not sanitized:
            others[Item("mapping", "")] += (m.end - m.start) >> 10
    values = {"mapped_kb": size >> 10, "mapped_other_kb": others.total()}
    return Reading(values, others)


def _mappings(process: Process) -> list[Mapping]:
    try:
        return process.raw_memory.mappings
    except PermissionError:
        # The list takes less privilege than the memory.
        return procfs.mappings(process.pid)


def unmanaged(process: Process, mappings: Iterable[Mapping]) -> list[Span]:
    """Without the heaps of ASan and Lua, whose size follows their garbage."""
    parts = [Span(mapping.start, mapping.end) for mapping in mappings]
    with suppress(PermissionError, luajit.UnknownLua):
        if asan.is_loaded(process.raw_memory.mappings):
            asan_heap = spans.without(parts, process.once(asan.survey).unmanaged)
            parts = list(spans.without(parts, asan_heap))
        if luajit.is_loaded(process.raw_memory):
            parts = list(spans.without(parts, process.once(luajit.heap_spans)))
    return parts


def _grouped(change: Change) -> Counter[Item]:
    gained = change.gained("mapping")
    patterns = Counter(without_numbers(item.label) for item in gained)
    grouped: Counter[Item] = Counter()
    for item, size in gained.items():
        pattern = without_numbers(item.label)
        grouped[Item("mapping", pattern) if patterns[pattern] > 1 else item] += size
    return grouped


def _words(item: Item, size: int) -> str:
    return f"{size} kB mapped from {item.label}" if item.label else f"{size} kB mapped without write access"


KINDS = {"mapping": EvidenceKind(_words, _grouped)}
