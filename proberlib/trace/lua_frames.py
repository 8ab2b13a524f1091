"""Reads the Lua functions that a stopped thread is running, for the unwinder to put among the frames of C.

LuaJIT keeps Lua's frames on a stack of their own, one for each coroutine. The interpreter's frame on the C stack points
at the running coroutine, and that points back at it, which is how we know both for sure.

Compiled code belongs to no file and keeps no count of lines. For it we give the line at which the compiled stretch,
called a trace, begins. A search that needs the exact line turns the compiler off: see `lua_compiler`.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

from proberlib.probe.allocators.lua_objects import ADDRESS, PROTOTYPE_SIZE
from proberlib.probe.memory import Memory, Unreadable, require
from proberlib.trace import x86_64_luajit as cpu
from proberlib.trace.objects import Object, Objects
from proberlib.trace.unwind import Place
from proberlib.trace.x86_64 import DWARF_SP

SET_MODE = "luaJIT_setmode"
_COROUTINE = struct.Struct("9xB6xQ8xQ16xQ16xQ")  # type, machine, base of the top frame, stack, C frame
_FUNCTION = struct.Struct("10xB21xQ")  # kind (0 for Lua), bytecode
_PROTOTYPE = struct.Struct("12xI48xQIIQ")  # instructions, chunk name, first line, lines, table of lines
_TRACE = struct.Struct("9xB62xQ4xIQ12xH")  # type, first bytecode, size and address of its code, the root trace
_COROUTINE_TYPE, _TRACE_TYPE = 6, 9
# A machine's state is followed by its compiler's. The members that we need move between versions, within these words.
_MACHINE_WORDS, _COMPILER_WORDS = 80, 256
_LARGEST_COROUTINE = 256
_MOST_TRACES = 1 << 16
# In the low bits of the link from a frame to its caller's.
_METAMETHOD, _VARARG = 2, 3
_MAX_FRAMES = 12
_INSTRUCTION = 4
_LONGEST_NAME = 4096
# The ngx API is written in Lua too, but the line to look at is its caller's.
_API = "resty/core/"

Locate = Callable[[str, int, int], Place]
"""Given the name of a chunk, a line in it, and the line at which that function begins, the place to report."""


class _Coroutine(NamedTuple):
    """One that is running."""

    address: int
    machine: int
    base: int
    stack: int
    c_frame: int
    saved_bytecode: int


def script_place(file: str, line: int, lasting_name: str = "") -> Place:
    return Place(Object(file, 0, is_executable=False, is_script=True), line, lasting_name)


def _as_lua_names_it(chunk: str, line: int, _function_line: int) -> Place:
    return script_place(chunk, line)


class LuaFrames:
    """Of one process."""

    def __init__(self, objects: Objects, memory: Memory) -> None:
        self.locate: Locate = _as_lua_names_it
        self._objects = objects
        self._memory = memory
        self._objects_searched = 0
        self._luajit: Object | None = None

    @property
    def luajit(self) -> Object | None:
        """The object that holds LuaJIT, if the process has one. A master may load it at any time."""
        objects = self._objects.by_path.values()
        if len(objects) != self._objects_searched:
            self._objects_searched = len(objects)
            likely = [one for one in objects if one.is_executable or "lua" in one.name]
            self._luajit = next((one for one in likely if one.addresses(SET_MODE)), None)
        return self._luajit

    def _running_in(self, c_frame: int) -> _Coroutine | None:
        """None unless that is the address of the interpreter's frame."""
        with suppress(Unreadable):
            address, saved_bytecode = self._memory.words(c_frame + cpu.COROUTINE, 2)
            kind, machine, base, stack, own_frame = _COROUTINE.unpack(self._memory.read(address, _COROUTINE.size))
            # The low bits are flags.
            if kind == _COROUTINE_TYPE and own_frame & ~3 == c_frame:
                return _Coroutine(address, machine, base, stack, c_frame, saved_bytecode)
        return None

    def interpreted(self, registers: Sequence[int], *, is_interrupted: bool) -> list[Place]:
        """The lines, innermost first. Empty unless the registers are those of the interpreter."""
        coroutine = self._running_in(registers[DWARF_SP])
        if coroutine is None:
            return []
        if is_interrupted:
            # After a jump, the instruction before the next one has not run at all.
            return self._lines(coroutine, registers[cpu.BASE], registers[cpu.BYTECODE] + _INSTRUCTION)
        # It saves where it is only before it calls a function of C.
        return self._lines(coroutine, coroutine.base, coroutine.saved_bytecode)

    def compiled(self, address: int, stack_pointer: int) -> tuple[int, list[Place]] | None:
        """The address of the interpreter's frame, and the lines. None unless `address` is in a trace."""
        coroutine = next(filter(None, (self._running_in(stack_pointer + gap) for gap in cpu.BELOW_FRAME)), None)
        if coroutine is None:
            return None
        with suppress(Unreadable):
            words = self._memory.words(coroutine.machine, _COMPILER_WORDS)
            # The machine names the running coroutine, and just after it the base of the trace's frame.
            bases = [base for one, base in pairwise(words[:_MACHINE_WORDS]) if one == coroutine.address]
            require(bool(bases), "a machine that names its running coroutine")
            return coroutine.c_frame, self._lines(coroutine, bases[-1], self._start_of_trace(coroutine, words, address))
        return None

    def _start_of_trace(self, coroutine: _Coroutine, words: Sequence[int], address: int) -> int:
        """The address after the first bytecode of the running trace or, for a branch of one, of its root."""
        # Its number stands before the address of the main coroutine, which lies just below the machine.
        just_below = range(coroutine.machine - _LARGEST_COROUTINE, coroutine.machine)
        numbers = [number & 0xFFFFFFFF for number, main in pairwise(words) if main in just_below]
        # The table of traces is followed by its size. Other members can look like either, so each pair is tried.
        tables = [(table, sizes >> 32) for table, sizes in pairwise(words) if 0 < sizes >> 32 <= _MOST_TRACES]
        for table, number in [(table, number) for table, room in tables for number in numbers if 0 < number < room]:
            with suppress(Unreadable):
                kind, start, size, code, root = self._trace(table, number)
                if kind == _TRACE_TYPE and code <= address < code + size:
                    return (self._trace(table, root)[1] if root else start) + _INSTRUCTION
        raise Unreadable("no trace holds that address")

    def _trace(self, table: int, number: int) -> tuple[int, ...]:
        return _TRACE.unpack(self._memory.read(self._memory.word(table + 8 * number), _TRACE.size))

    def _lines(self, coroutine: _Coroutine, base: int, bytecode: int) -> list[Place]:
        lines: list[Place] = []
        with suppress(Unreadable):
            for _ in range(_MAX_FRAMES):
                if base <= coroutine.stack + 16:
                    break
                function, link = self._memory.words(base - 16, 2)
                if link & 7 != _VARARG and (line := self._line_at(function & ADDRESS, bytecode)):
                    lines.append(line)
                base, bytecode = self._caller_of(base, link, bytecode)
        return [line for line in lines if _API not in line.object.path] or lines

    def _caller_of(self, base: int, link: int, bytecode: int) -> tuple[int, int]:
        """The base of the caller's frame, and its place in its bytecode if that is known."""
        if not link & 3:
            # The link of a call from Lua is the caller's place. The call instruction says how far down its frame is.
            return base - 8 * (self._memory.read(link - 3, 1)[0] + 2), link
        if link & 7 == _METAMETHOD:
            bytecode = self._memory.word(base - 24)
        elif link & 7 != _VARARG:
            bytecode = 0
        return base - (link & ~7), bytecode

    def _line_at(self, function: int, bytecode: int) -> Place | None:
        memory = self._memory
        is_built_in, first = _FUNCTION.unpack(memory.read(function, _FUNCTION.size))
        if is_built_in:
            return None
        count, name, first_line, line_count, table = _PROTOTYPE.unpack(
            memory.read(first - PROTOTYPE_SIZE, _PROTOTYPE.size)
        )
        # `bytecode` points past the instruction, and the table has no entry for a function's first.
        index = (bytecode - first) // _INSTRUCTION - 2
        if not (table and -1 <= index < count - 1):
            return None
        width = next(size for size in (1, 2, 4) if line_count < 256**size)
        line = first_line + int.from_bytes(memory.read(table + width * max(index, 0), width), "little")
        chunk = os.fsdecode(memory.string(name + 24, _LONGEST_NAME))
        if not chunk.startswith(("@", "=")):
            # `loadstring` names a chunk by its own text, which may hold anything. Its caller's line is of more use.
            return None
        return self.locate(chunk[1:], line, first_line)
