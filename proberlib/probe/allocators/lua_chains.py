"""Runs ahead along chains of Lua objects, such as a linked list.

A census takes a step from all the objects that it has just found at once. Each step has a fixed cost, which a list of a
million nodes would pay a million times. Here we follow one reference at a time, and only find objects. The census then
checks and counts them together.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from proberlib.probe.allocators.lua_objects import ADDRESS, FUNCTION, LOW_HALF, NIL, TABLE, LuaHeap, tagged
from proberlib.probe.allocators.lua_pages import Marks

# Few enough that their pages are still in the cache when the census comes to them.
_MOST_FOUND = 4096
# A table with more room than this is left to the census.
_WIDEST = 4096
_FIRST_TABLE, _LAST_TABLE = tagged(TABLE, 0), tagged(TABLE, ADDRESS)
_FIRST_FUNCTION, _LAST_FUNCTION = tagged(FUNCTION, 0), tagged(FUNCTION, ADDRESS)


def ahead(heap: LuaHeap, marks: Marks, starts: Iterable[tuple[int, int]]) -> dict[int, int]:
    """Unmarked tables and functions that the `starts` hold strongly. Both are pairs of a value and its holder."""
    found: dict[int, int] = {}
    is_weak = {0: False}
    for start, holder in starts:
        pending = [start]
        while pending and len(found) < _MOST_FOUND:
            value = pending.pop()
            if _FIRST_TABLE <= value <= _LAST_TABLE:
                children = _in_table(heap, value & ADDRESS, is_weak)
            elif _FIRST_FUNCTION <= value <= _LAST_FUNCTION:
                children = _in_upvalues(heap, value & ADDRESS)
            else:
                break
            for child in children:
                if child > _LAST_FUNCTION or child < _FIRST_TABLE or _LAST_TABLE < child < _FIRST_FUNCTION:
                    continue
                if child not in found and not marks.has_one(child & ADDRESS):
                    found[child] = holder
                    pending.append(child)
    return found


def _in_table(heap: LuaHeap, address: int, is_weak: dict[int, bool]) -> Sequence[int]:
    flags, array, _, metatable, nodes, sizes = heap.words(address + 8, 6)
    slots, mask = sizes & LOW_HALF, sizes >> 32 & LOW_HALF
    if flags >> 8 & 0xFF != TABLE or slots + mask > _WIDEST:
        return ()
    if metatable not in is_weak:
        is_weak[metatable] = heap.weakness(metatable) != 0
    if is_weak[metatable]:
        return ()
    values = []
    if mask:
        values = heap.words(nodes, 3 * mask + 3)
        # The key of an empty node may be an object that is long gone. The links between nodes pass for numbers.
        if NIL in values:
            for index in range(0, len(values), 3):
                if values[index] == NIL:
                    values[index + 1] = NIL
    if slots:
        values += heap.words(array, slots)
    if metatable:
        values.append(_FIRST_TABLE | metatable & ADDRESS)
    return values


def _in_upvalues(heap: LuaHeap, address: int) -> Sequence[int]:
    flags = heap.word(address + 8)
    is_written_in_lua = flags >> 8 & 0xFFFF == FUNCTION
    if not is_written_in_lua:
        return ()
    return [heap.word(heap.word(upvalue + 32)) for upvalue in heap.words(address + 40, flags >> 24 & 0xFF)]
