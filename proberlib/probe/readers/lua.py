"""What Lua would still hold after a full collection."""

from __future__ import annotations

import re
import struct
from collections import Counter, deque
from collections.abc import Collection, Iterator
from contextlib import closing, suppress
from itertools import islice

from proberlib.probe import procfs
from proberlib.probe.allocators import luajit
from proberlib.probe.allocators.lua_objects import ADDRESS, FUNCTION, STRING, TABLE, Census, LuaHeap
from proberlib.probe.evidence import Change, EvidenceKind, counted
from proberlib.probe.memory import Memory, UnknownLayout, Unreadable
from proberlib.probe.sections import Process, Reading
from proberlib.probe.snapshot import Item

_UNNAMED = "a table"
_IDENTIFIER = re.compile(rb"[A-Za-z_][\w.]{0,31}")
# Names are short paths through small tables, so the search for one need not go far.
_MAX_SEARCHED = 50_000
_MAX_ENTRIES_SEARCHED = 2000
_PROTOTYPE = struct.Struct("64xQI12xQ")  # the chunk's name, the first line, the upvalues' names


def read(process: Process) -> Reading:
    if not (spans := process.once(luajit.heap_spans)):
        return Reading({"lua_bytes": 0})
    heap = LuaHeap(process.memory, spans)
    sizes: Counter[str] = Counter()
    entries: dict[int, int] = {}
    try:
        for machine in luajit.machines(process.memory):
            census = Census(heap, machine)
            sizes.update(census.bytes)
            entries |= census.entries
    except (struct.error, IndexError, TypeError):
        raise UnknownLayout("Lua's objects to lie in its heap") from None
    items = {Item("lua table", hex(address)): count for address, count in entries.items()}
    items |= {Item("lua", kind): size for kind, size in sizes.items()}
    return Reading({"lua_bytes": sizes.total()}, items)


def _grown_tables(change: Change) -> Counter[Item]:
    """By name, since each worker may have its own at another address."""
    earlier = {process.pid: process for process in change.before}
    named: Counter[Item] = Counter()
    for process in change.after:
        before = [earlier[process.pid]] if process.pid in earlier else change.before[:1]
        grown = {int(item.label, 16): n for item, n in Change(before, [process]).gained("lua table").items()}
        if not grown:
            continue
        names = _names(process.pid)
        for address, count in grown.items():
            named[Item("lua table", names.get(TABLE | address, _UNNAMED))] += count
    return named


def _names(pid: int) -> dict[int, str]:
    """The shortest way to each table and function from a global, a module or a function's local variable."""
    names: dict[int, str] = {}
    with suppress(procfs.Gone, PermissionError, Unreadable, struct.error, IndexError), closing(Memory(pid)) as memory:
        if not (spans := luajit.heap_spans(memory)):
            return names
        heap = LuaHeap(memory, spans)
        for machine in luajit.machines(memory):
            names |= _paths(heap, machine, _words_of_the_program(heap, machine))
    return names


def _words_of_the_program(heap: LuaHeap, machine: luajit.Machine) -> set[bytes]:
    """The names of its modules, and those in its code. Any other key is data, such as a client's token."""
    words = {b"package", b"loaded", b"_LOADED"}
    for key, _ in heap.entries(heap.field(heap.registry(machine), b"_LOADED")):
        if key & ~ADDRESS == STRING:
            words.add(heap.text(key))
    functions = [value for value in _paths(heap, machine, ()) if value & ~ADDRESS == FUNCTION]
    for prototype in {heap.closure(function)[1] for function in functions}:
        if prototype:
            words.update(heap.string_constants(prototype))
    return set(filter(_IDENTIFIER.fullmatch, words))


def _paths(heap: LuaHeap, machine: luajit.Machine, shown_keys: Collection[bytes]) -> dict[int, str]:
    names: dict[int, str] = {}
    for root, name in ((heap.globals(machine), "_G"), (heap.registry(machine), "registry")):
        names[root] = name
        pending, most = deque([root]), len(names) + _MAX_SEARCHED
        while pending and len(names) < most:
            parent = pending.popleft()
            for value, name in _children(heap, parent, names[parent], shown_keys):
                if value & ~ADDRESS in (TABLE, FUNCTION) and value not in names:
                    names[value] = name
                    pending.append(value)
    return names


def _children(heap: LuaHeap, value: int, name: str, shown_keys: Collection[bytes]) -> Iterator[tuple[int, str]]:
    if value & ~ADDRESS == TABLE:
        for key, child in islice(heap.entries(value), _MAX_ENTRIES_SEARCHED):
            if key & ~ADDRESS == STRING and (text := heap.text(key)) in shown_keys:
                yield child, f"{name}.{text.decode()}"
            else:
                yield child, f"{name}[...]"
        if metatable := heap.metatable(value):
            yield TABLE | metatable, f"getmetatable({name})"
        return
    _, prototype, upvalues = heap.closure(value)
    if prototype:
        chunk, line, variables = heap.fields(_PROTOTYPE, prototype)
        place = f"{heap.text(chunk).lstrip(b'@=')[:200].decode(errors='replace')}:{line}"
        for upvalue, variable in zip(upvalues, heap.read(variables, 4096).split(b"\0"), strict=False):
            yield heap.held_by(upvalue), f"(local {variable.decode(errors='replace')}, used at {place})"


KINDS = {
    "lua table": EvidenceKind(
        lambda item, n: f"{counted(n, 'more entry', 'more entries')} in {item.label}", _grown_tables
    ),
    "lua": EvidenceKind(lambda item, n: f"{n} bytes in Lua objects of type {item.label}"),
}
