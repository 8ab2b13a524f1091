"""Walks a stack by each object's .eh_frame, since distributions build without frame pointers.

For every instruction, that table has a row which says how to compute the frame's address from the registers, and where
in the frame the caller's registers were saved. Applying one row after another leads from a function to its callers.
"""

from __future__ import annotations

import io
import struct
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from elftools.common.exceptions import DWARFError, ELFError
from elftools.dwarf.callframe import CallFrameInfo
from elftools.dwarf.dwarf_expr import DWARFExprParser
from elftools.dwarf.structs import DWARFStructs
from elftools.elf.elffile import ELFFile

from proberlib.probe import symbols
from proberlib.trace import x86_64 as cpu
from proberlib.trace import x86_64_luajit
from proberlib.trace.objects import Object, Objects

_MAX_FRAMES = 96
_STRUCTS = DWARFStructs(little_endian=True, dwarf_format=32, address_size=8)
# The version and encodings that every linker gives .eh_frame_hdr: 32-bit offsets, sorted by address.
_USUAL_HEADER = b"\x01\x1b\x03\x3b"


class Place(NamedTuple):
    """An instruction. It is the same in every process that maps the object."""

    object: Object
    offset: int
    lasting_name: str = ""
    """For a line of Lua: see `Frame`."""


class Lua(Protocol):
    """Reads what a process that stands still is doing in Lua. See `lua_frames`."""

    @property
    def luajit(self) -> Object | None: ...

    def interpreted(self, registers: Sequence[int], *, is_interrupted: bool) -> list[Place]: ...

    def compiled(self, address: int, stack_pointer: int) -> tuple[int, list[Place]] | None: ...


class _Row(NamedTuple):
    """How to get from one instruction's registers to its caller's."""

    frame_address: Any
    saved: tuple[tuple[int, Any], ...]
    was_interrupted: bool = False
    """The caller was stopped by a signal, so its address is that of an instruction yet to run."""


_AT_ENTRY = _Row(cpu.FRAME_AT_ENTRY, cpu.SAVED_AT_ENTRY)
_IN_INTERPRETER = _Row(x86_64_luajit.FRAME, x86_64_luajit.SAVED)


class _Table:
    """One object's .eh_frame. Parsing all of it takes seconds, so only the entries that are needed are parsed."""

    def __init__(self, path: str) -> None:
        self._rows: dict[int, _Row | None] = {}
        self._starts: Sequence[int] = ()
        with open(path, "rb") as file:
            elf = ELFFile(file)
            header = elf.get_section_by_name(".eh_frame_hdr")
            frames = elf.get_section_by_name(".eh_frame")
            if header is None or frames is None or not header.data().startswith(_USUAL_HEADER):
                return
            self._first = symbols.first_address(elf)
            self._header = header["sh_addr"]
            pairs = memoryview(header.data())[12:].cast("i")
            self._starts, self._entries = pairs[::2], pairs[1::2]
            data = frames.data()
            self._info = CallFrameInfo(io.BytesIO(data), len(data), frames["sh_addr"], _STRUCTS, for_eh_frame=True)

    def row_at(self, offset: int) -> _Row | None:
        if offset not in self._rows:
            self._rows[offset] = None
            with suppress(DWARFError, ELFError):
                if self._starts:
                    self._rows[offset] = self._parse(offset + self._first)
        return self._rows[offset]

    def _parse(self, address: int) -> _Row | None:
        index = bisect_right(self._starts, address - self._header) - 1
        # pyelftools has no public way to parse one entry, so setup.cfg bounds its version.
        entry: Any = self._info._parse_entry_at(self._header + self._entries[max(index, 0)] - self._info.address)
        if not 0 <= address - entry["initial_location"] < entry["address_range"]:
            return None
        row = [row for row in entry.get_decoded().table if row["pc"] <= address][-1]
        saved = tuple((number, rule) for number, rule in row.items() if number in range(cpu.DWARF_PC + 1))
        return _Row(row["cfa"], saved, was_interrupted=b"S" in entry.cie["augmentation"])


_table = symbols.cached_per_build(_Table)


def _row_at(place: Place) -> _Row | None:
    try:
        return _table(place.object.path).row_at(place.offset)
    except (OSError, ELFError):
        return None


class _Walk:
    def __init__(self, registers: Sequence[int], stack: bytes) -> None:
        self.registers = list(registers)
        self._bottom = registers[cpu.DWARF_SP]
        self._stack = stack

    def _word(self, address: int) -> int:
        if not 0 <= address - self._bottom <= len(self._stack) - 8:
            raise LookupError(address)
        return int(struct.unpack_from("Q", self._stack, address - self._bottom)[0])

    def _evaluate(self, expression: Any) -> int:
        """Only what signal frames and realigned stacks use: a register plus an offset, perhaps dereferenced."""
        value = 0
        for operation in DWARFExprParser(_STRUCTS).parse_expr(expression):
            if operation.op_name == "DW_OP_deref":
                value = self._word(value)
            elif (number := operation.op_name.removeprefix("DW_OP_breg")).isdigit():
                value = self.registers[int(number)] + operation.args[0]
            else:
                raise LookupError(operation.op_name)
        return value

    def to_caller(self, row: _Row) -> None:
        """Raises LookupError where the stack cannot be followed."""
        rule = row.frame_address
        frame = self._evaluate(rule.expr) if rule.expr else self.registers[rule.reg] + rule.offset
        caller = [*self.registers[: cpu.DWARF_PC], 0]
        for number, rule in row.saved:
            # In an epilogue, a register that was already popped lies below the part of the stack that was copied.
            if rule.type == "OFFSET" and frame + rule.arg >= self._bottom:
                caller[number] = self._word(frame + rule.arg)
            elif rule.type == "EXPRESSION":
                caller[number] = self._word(self._evaluate(rule.arg))
            elif rule.type == "REGISTER":
                caller[number] = self.registers[rule.arg]
        caller[cpu.DWARF_SP] = frame
        self.registers = caller


def unwind(objects: Objects, registers: Sequence[int], stack: bytes, lua: Lua | None = None) -> tuple[Place, ...]:
    """Innermost first. `stack` is a copy of the memory from the stack pointer up."""
    walk = _Walk(registers, stack)
    places: list[Place] = []
    is_return = False
    with suppress(LookupError):
        while len(places) < _MAX_FRAMES:
            address = walk.registers[cpu.DWARF_PC]
            if is_return:
                # A return address may already belong to the next line, or even to the next function.
                address -= 1
            row: _Row | None = None
            if address > 0 and (holder := objects.at(address)):
                places.append(Place(holder, address - holder.start))
                row = _row_at(places[-1])
                if lua and holder == lua.luajit:
                    places += lua.interpreted(walk.registers, is_interrupted=not is_return)
                if row is None and holder.is_c_library and not is_return:
                    # glibc leaves its call that starts a thread undescribed, since the new thread has no caller.
                    row = _AT_ENTRY
            elif lua and address > 0 and (compiled := lua.compiled(address, walk.registers[cpu.DWARF_SP])):
                walk.registers[cpu.DWARF_SP], lines = compiled
                places += lines
                row = _IN_INTERPRETER
            elif not (places or is_return):
                # A call through a bad pointer has no code of its own, but did push its return address.
                row = _AT_ENTRY
            if row is None:
                break
            walk.to_caller(row)
            is_return = not row.was_interrupted
    return tuple(places)
