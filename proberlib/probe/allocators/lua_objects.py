"""The layout of LuaJIT's objects, and the reading of one object at a time.

A value is a signed word. The complement of its top 17 bits is its type, and for an object the rest is its address.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property

from proberlib.probe import spans
from proberlib.probe.allocators.luajit import Machine, UnknownLua
from proberlib.probe.memory import Memory, Unreadable

NIL = -1
ADDRESS = (1 << 47) - 1
LOW_HALF = (1 << 32) - 1
STRING, UPVALUE, THREAD, PROTOTYPE, FUNCTION, CDATA, TABLE, USERDATA = 4, 5, 6, 7, 8, 10, 11, 12
PROTOTYPE_SIZE = 104
SLOT_SIZE, NODE_SIZE, C_TYPE_SIZE = 8, 24, 24
WEAK_KEYS, WEAK_VALUES = 1, 2

_STATE_WORDS = 80
_LONGEST_TEXT = 4096
_LONGEST_CHAIN = 1000
# No more of a table than this is searched for a field by its name.
_MOST_NODES = 1 << 14


def tagged(kind: int, address: int) -> int:
    return ~kind << 47 | address


def type_of(value: int) -> int:
    return ~(value >> 47)


class LuaHeap:
    """Memory that cannot be read counts as zeros, since a busy worker may give it back at any time."""

    def __init__(self, memory: Memory, machine: Machine, words: Callable[[int, int], list[int]]) -> None:
        """`words` gives so many words from an address on, and may take them from a cache. `read` never does."""
        self.memory = memory
        self.machine = machine
        self.words = words

    def read(self, address: int, size: int) -> bytes:
        try:
            return self.memory.read(address, size)
        except Unreadable:
            return bytes(size)

    def word(self, address: int) -> int:
        return self.words(address, 1)[0]

    def text(self, string: int) -> bytes:
        """The start of a string, given its value or its address. Empty for any other object."""
        address = string & ADDRESS
        _, flags, sizes = self.words(address, 3)
        if flags >> 8 & 0xFF != STRING:
            return b""
        length = min(sizes >> 32 & LOW_HALF, _LONGEST_TEXT)
        return array("q", self.words(address + 24, (length + 7) // 8)).tobytes()[:length]

    def fields(self, table: int) -> Iterator[tuple[bytes, int]]:
        """The entries of a table that have a string as their key."""
        nodes, sizes = self.words((table & ADDRESS) + 40, 2)
        words = self.words(nodes, 3 * min((sizes >> 32 & LOW_HALF) + 1, _MOST_NODES))
        for value, key in zip(words[::3], words[1::3], strict=True):
            if value != NIL and type_of(key) == STRING:
                yield self.text(key), value

    def field(self, table: int, name: bytes) -> int:
        if type_of(table) == TABLE:
            for key, value in self.fields(table):
                if key == name:
                    return value
        return NIL

    def weakness(self, metatable: int) -> int:
        """WEAK_KEYS and WEAK_VALUES, as far as the `__mode` of the table at this address asks for them."""
        key, string_id = self._mode_key
        nodes, sizes = self.words(metatable + 40, 2)
        node = nodes + NODE_SIZE * (string_id & sizes >> 32)
        for _ in range(_LONGEST_CHAIN):
            value, found, node = self.words(node, 3)
            if found == key and type_of(value) == STRING:
                mode = self.text(value)
                return sum(flag for letter, flag in ((b"k", WEAK_KEYS), (b"v", WEAK_VALUES)) if letter in mode)
            if not node:
                break
        return 0

    def prototype(self, function: int) -> int:
        """The address of a function's code, or 0 if it is written in C."""
        _, flags, _, _, bytecode = self.words(function & ADDRESS, 5)
        if flags >> 16 & 0xFF:
            return 0
        return bytecode - PROTOTYPE_SIZE

    def place(self, prototype: int) -> str:
        """The file and line at which a function begins."""
        chunk, lines = self.words(prototype + 64, 2)
        name = self.text(chunk)
        # Code that was loaded from a string and given no name has that string as its name, and it may hold data.
        if not name.startswith((b"@", b"=")):
            name = b"=[string]"
        place = name[1:201].decode(errors="replace")
        if line := lines & LOW_HALF:
            return f"{place}:{line}"
        return place

    def upvalue_name(self, prototype: int, index: int) -> str:
        """Empty for code that was compiled without names."""
        size, _, _, _, names = self.words(prototype + 56, 5)
        length = min(prototype + (size & LOW_HALF) - names, _LONGEST_TEXT)
        if names and length > 0:
            with suppress(IndexError):
                return self.read(names, length).split(b"\0")[index].decode(errors="replace")
        return ""

    # The members of a global_State move between versions, so each is found by its shape.

    @cached_property
    def _state(self) -> list[int]:
        return self.words(self.machine.state, _STATE_WORDS)

    @cached_property
    def _pointers(self) -> list[int]:
        """The words of the state that point into the kind of memory that the heap is made of."""
        anonymous = spans.private_anonymous(self.memory)
        aligned = [word for word in self._state if word > 0 and word % 8 == 0]
        return [word for word in aligned if any(start <= word < end for start, end in anonymous)]

    @property
    def globals(self) -> int:
        return tagged(TABLE, self.word(self.machine.main_thread + 72))

    @cached_property
    def registry_and_modules(self) -> tuple[int, int]:
        """The registry follows the empty node that all empty tables share. It holds `package.loaded`."""
        for index, word in enumerate(self._state[3:]):
            if self._state[index : index + 3] == [NIL, NIL, 0] and (modules := self.field(word, b"_LOADED")) != NIL:
                return word, modules
        raise UnknownLua

    @cached_property
    def _mode_key(self) -> tuple[int, int]:
        """The string `__mode`, and the number by which tables hash it. The names of metamethods end the state."""
        for word in reversed(self._pointers):
            if self.text(word) == b"__mode":
                return tagged(STRING, word), self.word(word + 8) >> 32 & LOW_HALF
        raise UnknownLua

    @cached_property
    def c_types(self) -> tuple[int, int]:
        """The address and length of the FFI's table of types, which is never collected."""
        for word in self._pointers:
            table, sizes, _, state = self.words(word, 4)
            count, room = sizes & LOW_HALF, sizes >> 32
            # A coroutine also refers to the machine, so the table itself must be there.
            if state == self.machine.state and 0 < count <= room and self.word(table - 8) >= C_TYPE_SIZE * room:
                return table, count
        return 0, 0

    @property
    def string_index_bytes(self) -> int:
        """Of the hash table in which the machine looks up every string. It follows the collector's state."""
        for table, sizes in zip(self._state[16:24], self._state[17:25], strict=True):
            slots = (sizes & LOW_HALF) + 1
            is_power_of_two = slots >= 256 and slots.bit_count() == 1
            if is_power_of_two and 0 < table <= ADDRESS and self.word(table - 8) >= SLOT_SIZE * slots:
                return SLOT_SIZE * slots
        return 0
