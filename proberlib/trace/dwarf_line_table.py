"""A unit's line table: its source files, and the line of each instruction.

The table is stored as a program for a small machine, whose registers are an address, a file and a line. Most opcodes
move the address and the line at once, and add a row.
"""

from __future__ import annotations

import os
from functools import cached_property, lru_cache
from typing import NamedTuple

from proberlib.trace.dwarf_cursor import DwarfCursor
from proberlib.trace.dwarf_entries import Attribute, DwarfUnit
from proberlib.trace.dwarf_forms import Forms, Stored

# What a column of the tables of folders and files holds, since DWARF 5.
_PATH, _FOLDER_NUMBER = 1, 2
_END_SEQUENCE, _SET_ADDRESS = 1, 2


class _Opcode:
    EXTENDED = 0
    ADD_ROW = 1
    ADVANCE_ADDRESS = 2
    ADVANCE_LINE = 3
    SET_FILE = 4
    NEGATE_STATEMENT = 6
    ADVANCE_ADDRESS_BY_CONSTANT = 8
    ADVANCE_ADDRESS_BY_FIXED = 9


class LineRow(NamedTuple):
    address: int
    file: int
    line: int
    is_statement: bool


class LineSequence(NamedTuple):
    """A stretch of code. Each row holds up to the next."""

    addresses: range
    rows: list[LineRow]


class UnitFile(NamedTuple):
    name: str
    """As it was given to the compiler."""
    path: str | None
    """The absolute path, if that is known."""


class LineTable:
    """Empty for a unit that has none."""

    def __init__(self, unit: DwarfUnit) -> None:
        self._unit = unit
        self.files: dict[int, UnitFile] = {}
        """By their numbers."""
        self._program = range(0)
        offset = unit.top.number(Attribute.LINE_TABLE)
        if offset is None:
            return
        cursor = DwarfCursor(unit.info.sections["line"], offset)
        end, offset_size = cursor.extent()
        version = cursor.fixed(2)
        if version >= 5:
            # The sizes of an address and of a segment.
            cursor.take(2)
        header_size = cursor.fixed(offset_size)
        self._program = range(cursor.position + header_size, end)
        self._instruction_size = cursor.byte()
        if version >= 4:
            # The operations in one instruction, of which x86 has one.
            cursor.byte()
        self._starts_as_statement = bool(cursor.byte())
        self._least_line_step, self._line_steps = cursor.fixed(1, signed=True), cursor.byte()
        self._first_special = cursor.byte()
        if not (self._line_steps and self._first_special):
            raise ValueError("a line table is damaged")
        self._argument_counts = cursor.take(self._first_special - 1)

        names = self._names(cursor, Forms(version, offset_size)) if version >= 5 else _old_names(cursor)
        build_folder = os.fsdecode(unit.top.text(Attribute.BUILD_FOLDER) or b"")
        for number, stored_name in names.items():
            name = os.path.normpath(os.fsdecode(stored_name))
            path = os.path.normpath(os.path.join(build_folder, name))
            self.files[number] = UnitFile(name, path if os.path.isabs(path) else None)

    def _names(self, cursor: DwarfCursor, forms: Forms) -> dict[int, bytes]:
        folders = [self._unit.text_of(folder[_PATH], "line") or b"" for folder in _records(cursor, forms)]
        names = {}
        for number, file in enumerate(_records(cursor, forms)):
            # Folder 0 is that of the build.
            folder = file[_FOLDER_NUMBER].number if _FOLDER_NUMBER in file else 0
            name = self._unit.text_of(file[_PATH], "line") or b""
            names[number] = os.path.join(folders[folder], name) if folder else name
        return names

    @cached_property
    def sequences(self) -> list[LineSequence]:
        """The linker leaves those of the functions that it dropped, counted from address 0. They are left out."""
        cursor = DwarfCursor(self._unit.info.sections["line"], self._program.start)
        found = []
        while cursor.position < self._program.stop and (sequence := self._next_sequence(cursor)):
            if sequence.addresses.start:
                found.append(sequence)
        return found

    def _next_sequence(self, cursor: DwarfCursor) -> LineSequence | None:
        rows: list[LineRow] = []
        address, file, line, is_statement = 0, 1, 1, self._starts_as_statement
        while cursor.position < self._program.stop:
            opcode = cursor.byte()
            if opcode >= self._first_special:
                instructions, line_step = divmod(opcode - self._first_special, self._line_steps)
                address += instructions * self._instruction_size
                line += self._least_line_step + line_step
                rows.append(LineRow(address, file, line, is_statement))
            elif opcode == _Opcode.ADD_ROW:
                rows.append(LineRow(address, file, line, is_statement))
            elif opcode == _Opcode.NEGATE_STATEMENT:
                is_statement = not is_statement
            elif opcode == _Opcode.ADVANCE_LINE:
                line += cursor.signed()
            elif opcode == _Opcode.SET_FILE:
                file = cursor.unsigned()
            elif opcode == _Opcode.ADVANCE_ADDRESS:
                address += cursor.unsigned() * self._instruction_size
            elif opcode == _Opcode.ADVANCE_ADDRESS_BY_CONSTANT:
                address += (255 - self._first_special) // self._line_steps * self._instruction_size
            elif opcode == _Opcode.ADVANCE_ADDRESS_BY_FIXED:
                address += cursor.fixed(2)
            elif opcode == _Opcode.EXTENDED:
                extended = cursor.take(cursor.unsigned())
                if extended[0] == _END_SEQUENCE:
                    return LineSequence(range(rows[0].address if rows else 0, address), rows)
                if extended[0] == _SET_ADDRESS:
                    address = int.from_bytes(extended[1:], "little")
            else:
                for _ in range(self._argument_counts[opcode - 1]):
                    cursor.unsigned()
        return None


@lru_cache(maxsize=64)
def line_table_of(unit: DwarfUnit) -> LineTable:
    return LineTable(unit)


def _records(cursor: DwarfCursor, forms: Forms) -> list[dict[int, Stored]]:
    columns = [(cursor.unsigned(), cursor.unsigned()) for _ in range(cursor.byte())]
    count = cursor.unsigned()
    if count > len(cursor.data):
        raise ValueError("a line table is damaged")
    return [{content: forms.read(cursor, form) for content, form in columns} for _ in range(count)]


def _old_names(cursor: DwarfCursor) -> dict[int, bytes]:
    """Before DWARF 5 both tables count from 1, and folder 0 stands for that of the build."""
    folders = [b"", *iter(cursor.text, b"")]
    names = {}
    for number, name in enumerate(iter(cursor.text, b""), 1):
        folder, _modified, _size = cursor.unsigned(), cursor.unsigned(), cursor.unsigned()
        names[number] = os.path.join(folders[folder], name)
    return names
