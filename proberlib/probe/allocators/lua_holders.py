"""Says what holds the memory of a process's Lua, in a few parts that an operator can act on."""

from __future__ import annotations

from typing import NamedTuple

from proberlib.probe.memory import Memory
from proberlib.probe.spans import Span

STRING_INDEX = "(LuaJIT's index of all strings)"
OTHERS = "(other Lua objects)"

_MOST_PARTS = 12
# A holder is a part of its own from this share of its machine's heap on, and from this many bytes.
_LEAST_SHARE, _LEAST_BYTES = 0.01, 64 << 10
# A worker may be stopped, or have dumped its core, in the middle of changing a few objects.
_TORN_SHARE = 0.01


class LuaPart(NamedTuple):
    name: str
    bytes: int
    """Of its blocks in LuaJIT's allocator, with their headers and all the room of its tables."""
    count: int  # type: ignore[assignment]
    """The entries of that table or cache, or the number of those coroutines. 0 for anything else."""


class LuaHolders(NamedTuple):
    parts: list[LuaPart]
    """The largest first. They do not overlap, and they add up to `live_bytes`."""
    live_bytes: int
    torn: int
    """The number of objects that changed while they were read. They are left out, with all that only they hold."""


def holders(memory: Memory, spans: list[Span], *, show_contents: bool) -> LuaHolders:
    """`spans` is the heap, as `luajit.heap_spans` gives it. Raises Unreadable for a Lua that we do not know."""
    if not spans:
        return LuaHolders([], 0, 0)
    from proberlib.probe.allocators import lua_census, lua_paths

    parts = []
    live_bytes = index_bytes = torn = 0
    for census in lua_census.take(memory, spans, torn_share=_TORN_SHARE):
        total = int(census.tree.occupied.sum())
        least = max(int(_LEAST_SHARE * total), _LEAST_BYTES)
        names = lua_paths.named(census, census.tree.occupied, least, show_contents=show_contents)
        parents = {held.parent for held in names}
        for held in names:
            if held.bytes >= least:
                name = f"the rest of {held.name}" if held.name in parents else held.name
                parts.append(LuaPart(name, held.bytes, held.entries))
        live_bytes += total
        index_bytes += census.heap.string_index_bytes
        torn += census.torn

    live_bytes += index_bytes
    if index_bytes >= max(_LEAST_SHARE * live_bytes, _LEAST_BYTES):
        parts.append(LuaPart(STRING_INDEX, index_bytes, 0))
    parts = sorted(parts, key=lambda part: -part.bytes)[:_MOST_PARTS]
    if others := live_bytes - sum(part.bytes for part in parts):
        parts.append(LuaPart(OTHERS, others, 0))
    return LuaHolders(sorted(parts, key=lambda part: -part.bytes), live_bytes, torn)
