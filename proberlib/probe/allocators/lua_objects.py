"""Marks what a LuaJIT machine can still reach, as its collector would, in a copy of its heap.

A value is a word whose top 17 bits give its type. For an object, the rest is its address.
"""

from __future__ import annotations

import mmap
import struct
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby

from proberlib.probe.allocators.luajit import Machine, UnknownLua
from proberlib.probe.memory import Memory, UnknownLayout, require
from proberlib.probe.spans import Span

NIL = (1 << 64) - 1
ADDRESS = (1 << 47) - 1
STRING, UPVALUE, THREAD, PROTOTYPE, FUNCTION, CDATA, TABLE, USERDATA = (
    ~number << 47 & NIL for number in (4, 5, 6, 7, 8, 10, 11, 12)
)
_OBJECTS = range(USERDATA, STRING + ADDRESS)
_SLOT, _NODE, _C_TYPE = 8, 24, 24
PROTOTYPE_SIZE = 104
_STATE_WORDS = 80
_MAP_NORESERVE = 0x4000
_BATCH = 4096
# A table is listed in the inventory from this many entries on.
_LISTED = 32

# Each starts at the object's address. The byte at 9 is its type.
_STRING = struct.Struct("9xB10xI")  # length
_TABLE = struct.Struct("9xB6xQ8xQQII")  # array, metatable, nodes, array size, node mask
_FUNCTION = struct.Struct("10xBB4xQ8xQ")  # kind (0 for Lua), upvalue count, environment, bytecode
_THREAD = struct.Struct("40xQ8xQ8xQ")  # top, stack, environment
_USERDATA = struct.Struct("10xB5xQI4xQ")  # kind, environment, length, metatable
_CDATA = struct.Struct("8xBxH")  # flags, C type
_CONSTANTS = struct.Struct("32xQ8xI")  # of a prototype: the address after the objects among them, and their count
_STRING_BUFFER = 3


class LuaHeap:
    """A copy of the heap, in which an object lies at its address less `base`."""

    def __init__(self, memory: Memory, spans: Sequence[Span]) -> None:
        self.base = min(spans).start
        self.data = mmap.mmap(-1, max(spans).end - self.base, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
        for start, end in spans:
            for piece in range(start, end, 1 << 20):
                size = min(1 << 20, end - piece)
                self.data[piece - self.base : piece - self.base + size] = memory.read(piece, size)

    def read(self, address: int, size: int) -> bytes:
        return self.data[address - self.base : address - self.base + size] if address >= self.base else b""

    def words(self, address: int, count: int) -> Sequence[int]:
        return memoryview(self.read(address, 8 * count)).cast("Q")

    def fields(self, layout: struct.Struct, value: int) -> tuple[int, ...]:
        return layout.unpack_from(self.data, (value & ADDRESS) - self.base)

    def text(self, string: int) -> bytes:
        return self.read((string & ADDRESS) + 24, self.fields(_STRING, string)[1])

    def entries(self, table: int) -> Iterator[tuple[int, int]]:
        """Keys and values. A slot of the array has the key NIL."""
        _, array, _, nodes, array_size, mask = self.fields(_TABLE, table)
        yield from ((NIL, value) for value in self.words(array, array_size) if value != NIL)
        words = self.words(nodes, 3 * (mask + 1))
        yield from ((key, value) for key, value in zip(words[1::3], words[::3], strict=True) if value != NIL)

    def field(self, table: int, name: bytes) -> int:
        """The value that a table holds under a string key, or NIL."""
        for key, value in self.entries(table):
            if key & ~ADDRESS == STRING and self.text(key) == name:
                return value
        return NIL

    def metatable(self, table: int) -> int:
        return self.fields(_TABLE, table)[2]

    def closure(self, function: int) -> tuple[int, int | None, Sequence[int]]:
        """Its environment, its prototype unless it is written in C, and its upvalues."""
        kind, count, environment, bytecode = self.fields(_FUNCTION, function)
        if kind:
            return TABLE | environment, None, self.words((function & ADDRESS) + 48, count)
        upvalues = [UPVALUE | address for address in self.words((function & ADDRESS) + 40, count)]
        return TABLE | environment, PROTOTYPE | bytecode - PROTOTYPE_SIZE, upvalues

    def string_constants(self, prototype: int) -> Iterator[bytes]:
        """The strings that stand in the text of a function, or of a function within it."""
        end, count = self.fields(_CONSTANTS, prototype)
        for address in self.words(end - 8 * count, count):
            kind = ~self.read(address + 9, 1)[0] << 47 & NIL
            if kind == STRING:
                yield self.text(address)
            elif kind == PROTOTYPE:
                yield from self.string_constants(address)

    def held_by(self, upvalue: int) -> int:
        return self.words(self.words((upvalue & ADDRESS) + 32, 1)[0], 1)[0]

    def globals(self, machine: Machine) -> int:
        return TABLE | self.fields(_THREAD, machine.main_thread)[2]

    def registry(self, machine: Machine) -> int:
        """It follows the empty node that all empty tables share."""
        words = list(self.words(machine.state, _STATE_WORDS))
        for index, word in enumerate(words[3:]):
            is_registry = words[index : index + 3] == [NIL, NIL, 0] and word & ~ADDRESS == TABLE
            if is_registry and self.field(word, b"_LOADED") != NIL:
                return word
        raise UnknownLua

    def c_types(self, machine: Machine) -> tuple[int, int]:
        """The address and length of the FFI's table of types, which is never collected."""
        for word in self.words(machine.state, _STATE_WORDS):
            if word % 8 == 0 and len(found := self.words(word, 4)) == 4 and found[3] == machine.state:
                # A coroutine also refers to the machine, so the table itself must be there.
                count, room = found[1] & 0xFFFFFFFF, found[1] >> 32
                if 0 < count <= room and self.read(found[0] + _C_TYPE * count - 1, 1):
                    return found[0], count
        return 0, 0


class Census:
    """A table counts by the entries that it holds, since the room that it has for them grows only by doubling."""

    def __init__(self, heap: LuaHeap, machine: Machine) -> None:
        self._heap = heap
        self._c_types, type_count = heap.c_types(machine)
        self.bytes = Counter({"FFI type": _C_TYPE * type_count})
        self.entries: dict[int, int] = {}
        """Of each large table, by its address."""
        self._seen: set[int] = set()
        self._pending: list[int] = []
        self._modes: dict[int, bytes] = {0: b""}
        self._weak_entries: list[tuple[int, int, list[int]]] = []
        self._reach([THREAD | machine.main_thread, heap.registry(machine)])
        while self._pending:
            self._mark()
            self._keep_weak_entries()

    def addresses(self) -> Iterator[int]:
        """Of every live object, and of the two parts in which a table keeps its entries."""
        for value in self._seen:
            yield value & ADDRESS
            if value & ~ADDRESS == TABLE:
                _, array, _, nodes, _, _ = self._heap.fields(_TABLE, value)
                yield from (array, nodes)

    def _reach(self, values: Iterable[int]) -> None:
        first, end = _OBJECTS.start, _OBJECTS.stop
        fresh = {value for value in values if first <= value < end and value & ADDRESS} - self._seen
        self._seen |= fresh
        self._pending += fresh

    def _mark(self) -> None:
        visitors: dict[int, tuple[str, Callable[[list[int]], int]]] = {
            STRING: ("string", self._strings),
            TABLE: ("table", self._tables),
            FUNCTION: ("function", self._functions),
            UPVALUE: ("function", self._upvalues),
            PROTOTYPE: ("function", self._prototypes),
            THREAD: ("coroutine", self._threads),
            USERDATA: ("userdata", self._userdata),
            CDATA: ("cdata", self._cdata),
        }
        while self._pending:
            batch = sorted(self._pending[-_BATCH:])
            del self._pending[-_BATCH:]
            for tag, values in groupby(batch, (~ADDRESS).__and__):
                require(tag in visitors, "Lua values of known types")
                name, visit = visitors[tag]
                self.bytes[name] += visit(list(values))

    def _strings(self, strings: list[int]) -> int:
        unpack, data, base = _STRING.unpack_from, self._heap.data, STRING | self._heap.base
        types, lengths = zip(*[unpack(data, string - base) for string in strings], strict=True)
        require(set(types) == {4}, "a string wherever Lua refers to one")
        return int(sum(lengths)) + 25 * len(strings)

    def _tables(self, tables: list[int]) -> int:
        unpack, data, base = _TABLE.unpack_from, self._heap.data, self._heap.base
        arrays, hashes, metatables, tagged_base = [], [], [], TABLE | base
        for table in tables:
            kind, array, metatable, nodes, array_size, mask = unpack(data, table - tagged_base)
            if kind != 11:
                raise UnknownLayout("a table wherever Lua refers to one")
            if metatable:
                metatables.append(TABLE | metatable)
                if mode := self._mode(metatable):
                    self._set_aside(table, mode)
                    continue
            if array_size:
                arrays.append(data[array - base : array - base + _SLOT * array_size])
            # A mask of 0 stands for the empty node.
            if mask:
                hashes.append(data[nodes - base : nodes - base + _NODE * (mask + 1)])
            if array_size + mask >= _LISTED:
                self._list(table & ADDRESS, arrays[-1] if array_size else b"", hashes[-1] if mask else b"")

        slots = [value for value in memoryview(b"".join(arrays)).cast("Q") if value != NIL]
        words = memoryview(b"".join(hashes)).cast("Q")
        # The key of an empty node may be an object that is long gone.
        keys = [key for key, value in zip(words[1::3], words[::3], strict=True) if value != NIL]
        for values in (slots, set(keys), set(words[::3]), metatables):
            self._reach(values)
        return 64 * len(tables) + _SLOT * len(slots) + _NODE * len(keys)

    def _list(self, address: int, array: bytes, nodes: bytes) -> None:
        parts = (memoryview(array).cast("Q"), memoryview(nodes).cast("Q")[::3])
        self.entries[address] = sum(len(part) - part.tolist().count(NIL) for part in parts)

    def _mode(self, metatable: int) -> bytes:
        """Its `__mode`, which makes keys or values weak."""
        if metatable not in self._modes:
            mode = self._heap.field(metatable, b"__mode")
            self._modes[metatable] = self._heap.text(mode) if mode & ~ADDRESS == STRING else b""
        return self._modes[metatable]

    def _set_aside(self, table: int, mode: bytes) -> None:
        for key, value in self._heap.entries(table):
            weak = [part for letter, part in ((b"k", key), (b"v", value)) if letter in mode]
            # Strings are values to Lua, so it never drops an entry because of one, even from a weak table.
            self._weak_entries.append((key, value, [v for v in weak if v in _OBJECTS and v & ~ADDRESS != STRING]))

    def _keep_weak_entries(self) -> None:
        """Those whose weak parts have turned out to be held elsewhere."""
        waiting, self._weak_entries = self._weak_entries, []
        for key, value, weak in waiting:
            if self._seen.issuperset(weak):
                self.bytes["table"] += _SLOT if key == NIL else _NODE
                self._reach((key, value))
            else:
                self._weak_entries.append((key, value, weak))

    def _functions(self, functions: list[int]) -> int:
        values: list[int] = []
        for environment, prototype, upvalues in map(self._heap.closure, functions):
            values += (environment, prototype or NIL, *upvalues)
        self._reach(values)
        return 24 * len(functions) + 8 * len(values)

    def _upvalues(self, upvalues: list[int]) -> int:
        self._reach(map(self._heap.held_by, upvalues))
        return 48 * len(upvalues)

    def _prototypes(self, prototypes: list[int]) -> int:
        """Their constants cannot grow, and are left out."""
        return sum(self._heap.words((prototype & ADDRESS) + 56, 1)[0] & 0xFFFFFFFF for prototype in prototypes)

    def _threads(self, threads: list[int]) -> int:
        values: list[int] = []
        for top, stack, environment in (self._heap.fields(_THREAD, thread) for thread in threads):
            values += (TABLE | environment, *self._heap.words(stack, (top - stack) // 8))
        self._reach(values)
        return 96 * len(threads) + 8 * len(values)

    def _userdata(self, objects: list[int]) -> int:
        total = 0
        for value in objects:
            kind, environment, length, metatable = self._heap.fields(_USERDATA, value)
            self._reach((TABLE | environment, TABLE | metatable))
            total += 48 + length
            if kind == _STRING_BUFFER:
                written, _, start = self._heap.words((value & ADDRESS) + 48, 3)
                total += written - start
        return total

    def _cdata(self, objects: list[int]) -> int:
        return sum(16 + self._size_of_cdata(value) for value in objects)

    def _size_of_cdata(self, value: int) -> int:
        flags, c_type = self._heap.fields(_CDATA, value)
        # A cdata of variable length keeps that length just before its address.
        if flags & 0x80:
            return self._heap.words((value & ADDRESS) - 8, 1)[0] >> 32
        size = self._heap.words(self._c_types + _C_TYPE * c_type, 1)[0] >> 32
        return size if size < 1 << 31 else 0
