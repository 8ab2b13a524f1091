"""Reads .eh_frame, which says for every instruction where the registers of its caller are.

Each function has a program there. Running it up to an instruction gives the rule for the frame's address, and one for
each register that was saved. Functions share a common entry, whose program runs first.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from enum import Enum, IntEnum, auto
from typing import NamedTuple

from proberlib.probe.elf import open_elf
from proberlib.trace.dwarf_cursor import DwarfCursor

# The version and encodings that every linker gives .eh_frame_hdr: 32-bit offsets, sorted by address.
_USUAL_INDEX = b"\x01\x1b\x03\x3b"
# The bytes of an address, by the lower half of its encoding.
_ADDRESS_SIZES = {0x0: 8, 0x2: 2, 0x3: 4, 0x4: 8, 0xA: 2, 0xB: 4, 0xC: 8}
# These three have their opcode in the upper two bits of a byte, and an argument in the rest.
_ADVANCE, _SAVE, _RESTORE = 1, 2, 3


class FrameRule(NamedTuple):
    """The frame's address is a register plus an offset, unless there is an expression."""

    register: int
    offset: int
    expression: bytes = b""


class SavedIn(Enum):
    FRAME = auto()
    """The number is the offset from the frame's address."""
    REGISTER = auto()
    MEMORY = auto()
    """The expression gives the address."""


class SaveRule(NamedTuple):
    place: SavedIn
    number: int = 0
    expression: bytes = b""


class FrameRow(NamedTuple):
    """How to get from one instruction's registers to its caller's."""

    frame: FrameRule
    saved: dict[int, SaveRule]
    """By DWARF's number for the register."""
    was_interrupted: bool = False
    """The caller was stopped by a signal, so its address is that of an instruction yet to run."""


class _Opcode(IntEnum):
    NOTHING = 0x00
    ADVANCE_1 = 0x02
    ADVANCE_2 = 0x03
    ADVANCE_4 = 0x04
    SAVE = 0x05
    RESTORE = 0x06
    UNDEFINED = 0x07
    SAME_VALUE = 0x08
    SAVE_IN_REGISTER = 0x09
    REMEMBER_STATE = 0x0A
    RESTORE_STATE = 0x0B
    FRAME = 0x0C
    FRAME_REGISTER = 0x0D
    FRAME_OFFSET = 0x0E
    FRAME_EXPRESSION = 0x0F
    SAVE_BY_EXPRESSION = 0x10
    SAVE_SIGNED = 0x11
    FRAME_SIGNED = 0x12
    FRAME_OFFSET_SIGNED = 0x13
    VALUE = 0x14
    VALUE_SIGNED = 0x15
    VALUE_BY_EXPRESSION = 0x16
    SIZE_OF_ARGUMENTS = 0x2E


_ADVANCE_SIZES = {_Opcode.ADVANCE_1: 1, _Opcode.ADVANCE_2: 2, _Opcode.ADVANCE_4: 4}


class CallFrames:
    """One object's table. Only the entries that are asked for are parsed. Raises OSError."""

    def __init__(self, path: str) -> None:
        self._rows: dict[int, FrameRow | None] = {}
        self._starts: Sequence[int] = ()
        with open_elf(path) as elf:
            index, self._data = elf.contents(".eh_frame_hdr"), elf.contents(".eh_frame")
        if not (self._data and index.startswith(_USUAL_INDEX) and len(index) % 8 == 4):
            return
        self._index_offset = elf.sections[".eh_frame_hdr"].address - elf.first_address
        self._index_to_data = elf.sections[".eh_frame_hdr"].address - elf.sections[".eh_frame"].address
        pairs = memoryview(index)[12:].cast("i")
        self._starts, self._entries = pairs[::2], pairs[1::2]

    def row_at(self, offset: int) -> FrameRow | None:
        """None for an instruction that the table does not describe, or describes in a way that we do not know."""
        if offset not in self._rows:
            try:
                self._rows[offset] = self._parse(offset) if self._starts else None
            except (LookupError, ValueError):
                self._rows[offset] = None
        return self._rows[offset]

    def _parse(self, offset: int) -> FrameRow | None:
        number = bisect_right(self._starts, offset - self._index_offset) - 1
        if number < 0:
            return None
        distance = offset - self._index_offset - self._starts[number]
        cursor = DwarfCursor(self._data, self._entries[number] + self._index_to_data)
        end, _ = cursor.extent()
        link = cursor.position
        common = _CommonEntry(DwarfCursor(self._data, link - cursor.fixed(4)))
        _start, size = cursor.take(common.address_size), cursor.fixed(common.address_size)
        if distance >= size:
            return None
        if common.has_extras:
            cursor.take(cursor.unsigned())
        return _Machine(common).row_at(distance, self._data[cursor.position : end])


class _CommonEntry:
    def __init__(self, cursor: DwarfCursor) -> None:
        end, _ = cursor.extent()
        _id, _version, letters = cursor.fixed(4), cursor.byte(), cursor.text().decode()
        self.code_unit, self.data_unit = cursor.unsigned(), cursor.signed()
        _return_register = cursor.unsigned()
        self.is_signal_frame = "S" in letters
        self.has_extras = letters.startswith("z")
        self.address_size = 8
        if self.has_extras:
            # Each further letter announces one field.
            extras = DwarfCursor(cursor.take(cursor.unsigned()))
            for letter in letters:
                if letter == "R":
                    self.address_size = _ADDRESS_SIZES[extras.byte() & 0xF]
                elif letter == "P":
                    extras.take(_ADDRESS_SIZES[extras.byte() & 0xF])
                elif letter == "L":
                    extras.byte()
        self.program = cursor.data[cursor.position : end]


class _Machine:
    def __init__(self, common: _CommonEntry) -> None:
        self._common = common
        self._frame = FrameRule(0, 0)
        self._saved: dict[int, SaveRule] = {}
        self._at_entry: dict[int, SaveRule] = {}
        self._remembered: list[tuple[FrameRule, dict[int, SaveRule]]] = []

    def row_at(self, distance: int, program: bytes) -> FrameRow:
        """`distance` counts from the start of the function."""
        self._run(self._common.program, 0)
        self._at_entry = dict(self._saved)
        self._run(program, distance)
        return FrameRow(self._frame, self._saved, self._common.is_signal_frame)

    def _run(self, program: bytes, distance: int) -> None:
        cursor, reached = DwarfCursor(program), 0
        while cursor.position < len(program) and reached * self._common.code_unit <= distance:
            kind, argument = divmod(cursor.byte(), 0x40)
            if kind == _ADVANCE:
                reached += argument
            elif kind == _SAVE:
                self._save(argument, cursor.unsigned())
            elif kind == _RESTORE:
                self._restore(argument)
            elif (opcode := _Opcode(argument)) in _ADVANCE_SIZES:
                reached += cursor.fixed(_ADVANCE_SIZES[opcode])
            elif opcode is _Opcode.REMEMBER_STATE:
                self._remembered.append((self._frame, dict(self._saved)))
            elif opcode is _Opcode.RESTORE_STATE:
                self._frame, self._saved = self._remembered.pop()
            elif opcode is _Opcode.SIZE_OF_ARGUMENTS:
                cursor.unsigned()
            elif frame := self._new_frame(opcode, cursor):
                self._frame = frame
            elif opcode is not _Opcode.NOTHING:
                self._change_register(opcode, cursor.unsigned(), cursor)

    def _new_frame(self, opcode: _Opcode, cursor: DwarfCursor) -> FrameRule | None:
        """None if the opcode is not about the frame's address."""
        if opcode is _Opcode.FRAME:
            return FrameRule(cursor.unsigned(), cursor.unsigned())
        if opcode is _Opcode.FRAME_SIGNED:
            return FrameRule(cursor.unsigned(), cursor.signed() * self._common.data_unit)
        if opcode is _Opcode.FRAME_REGISTER:
            return FrameRule(cursor.unsigned(), self._frame.offset)
        if opcode is _Opcode.FRAME_OFFSET:
            return FrameRule(self._frame.register, cursor.unsigned())
        if opcode is _Opcode.FRAME_OFFSET_SIGNED:
            return FrameRule(self._frame.register, cursor.signed() * self._common.data_unit)
        if opcode is _Opcode.FRAME_EXPRESSION:
            return self._frame._replace(expression=cursor.take(cursor.unsigned()))
        return None

    def _change_register(self, opcode: _Opcode, register: int, cursor: DwarfCursor) -> None:
        if opcode is _Opcode.SAVE:
            self._save(register, cursor.unsigned())
        elif opcode is _Opcode.SAVE_SIGNED:
            self._save(register, cursor.signed())
        elif opcode is _Opcode.SAVE_IN_REGISTER:
            self._saved[register] = SaveRule(SavedIn.REGISTER, cursor.unsigned())
        elif opcode is _Opcode.SAVE_BY_EXPRESSION:
            self._saved[register] = SaveRule(SavedIn.MEMORY, expression=cursor.take(cursor.unsigned()))
        elif opcode is _Opcode.RESTORE:
            self._restore(register)
        else:
            # The caller's value is the present one, is lost, or is one that no stack walk needs.
            self._saved.pop(register, None)
            if opcode in (_Opcode.VALUE, _Opcode.VALUE_SIGNED):
                cursor.unsigned()
            elif opcode is _Opcode.VALUE_BY_EXPRESSION:
                cursor.take(cursor.unsigned())

    def _save(self, register: int, units: int) -> None:
        self._saved[register] = SaveRule(SavedIn.FRAME, units * self._common.data_unit)

    def _restore(self, register: int) -> None:
        self._saved.pop(register, None)
        if register in self._at_entry:
            self._saved[register] = self._at_entry[register]
