"""Walks a stack by each object's .eh_frame, since distributions build without frame pointers.

For every instruction, that table has a row which says how to compute the frame's address from the registers, and where
in the frame the caller's registers were saved. Applying one row after another leads from a function to its callers.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple, Protocol

from proberlib.probe import symbols
from proberlib.trace import x86_64 as cpu
from proberlib.trace import x86_64_luajit
from proberlib.trace.call_frames import CallFrames, FrameRow, SavedIn
from proberlib.trace.dwarf_cursor import DwarfCursor
from proberlib.trace.objects import Object, Objects

_MAX_FRAMES = 96
# The opcodes of an expression: read the word at an address, and add an offset to each of the registers.
_DEREFERENCE, _FIRST_REGISTER = 0x06, 0x70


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


_call_frames = symbols.cached_per_build(CallFrames)


def _row_at(place: Place) -> FrameRow | None:
    try:
        return _call_frames(place.object.path).row_at(place.offset)
    except OSError:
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

    def _evaluate(self, expression: bytes) -> int:
        """Only what signal frames and realigned stacks use: a register plus an offset, perhaps dereferenced."""
        cursor, value = DwarfCursor(expression), 0
        while cursor.position < len(expression):
            opcode = cursor.byte()
            if opcode == _DEREFERENCE:
                value = self._word(value)
            elif opcode >= _FIRST_REGISTER:
                value = self.registers[opcode - _FIRST_REGISTER] + cursor.signed()
            else:
                raise LookupError(opcode)
        return value

    def to_caller(self, row: FrameRow) -> None:
        """Raises LookupError or ValueError where the stack cannot be followed."""
        if row.frame.expression:
            frame = self._evaluate(row.frame.expression)
        else:
            frame = self.registers[row.frame.register] + row.frame.offset
        caller = [*self.registers[: cpu.DWARF_PC], 0]
        for register, rule in row.saved.items():
            if register > cpu.DWARF_PC:
                continue
            # In an epilogue, a register that was already popped lies below the part of the stack that was copied.
            if rule.place is SavedIn.FRAME and frame + rule.number >= self._bottom:
                caller[register] = self._word(frame + rule.number)
            elif rule.place is SavedIn.MEMORY:
                caller[register] = self._word(self._evaluate(rule.expression))
            elif rule.place is SavedIn.REGISTER:
                caller[register] = self.registers[rule.number]
        caller[cpu.DWARF_SP] = frame
        self.registers = caller


def unwind(objects: Objects, registers: Sequence[int], stack: bytes, lua: Lua | None = None) -> tuple[Place, ...]:
    """Innermost first. `stack` is a copy of the memory from the stack pointer up."""
    walk = _Walk(registers, stack)
    places: list[Place] = []
    is_return = False
    with suppress(LookupError, ValueError):
        while len(places) < _MAX_FRAMES:
            address = walk.registers[cpu.DWARF_PC]
            if is_return:
                # A return address may already belong to the next line, or even to the next function.
                address -= 1
            row: FrameRow | None = None
            if address > 0 and (holder := objects.at(address)):
                places.append(Place(holder, address - holder.start))
                row = _row_at(places[-1])
                if lua and holder == lua.luajit:
                    places += lua.interpreted(walk.registers, is_interrupted=not is_return)
                if row is None and holder.is_c_library and not is_return:
                    # glibc leaves its call that starts a thread undescribed, since the new thread has no caller.
                    row = cpu.AT_ENTRY
            elif lua and address > 0 and (compiled := lua.compiled(address, walk.registers[cpu.DWARF_SP])):
                walk.registers[cpu.DWARF_SP], lines = compiled
                places += lines
                row = x86_64_luajit.IN_INTERPRETER
            elif not (places or is_return):
                # A call through a bad pointer has no code of its own, but did push its return address.
                row = cpu.AT_ENTRY
            if row is None:
                break
            walk.to_caller(row)
            is_return = not row.was_interrupted
    return tuple(places)
