"""Where Lua code makes the objects that it goes on holding. Code that LuaJIT has compiled leaves no line to read."""

from __future__ import annotations

import os
import struct
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import partial

from proberlib.probe import procfs
from proberlib.probe.allocators import luajit
from proberlib.probe.allocators.lua_objects import ADDRESS, PROTOTYPE_SIZE, Census, LuaHeap
from proberlib.probe.memory import Memory, Unreadable
from proberlib.trace import x86_64 as cpu
from proberlib.trace.ledger import Ledger, Taking
from proberlib.trace.objects import Object
from proberlib.trace.tracee import OnReturn, Thread, Tracee
from proberlib.trace.unwind import Place

_COROUTINE = struct.Struct("9xB6xQ8xQ16xQ16xQ")  # type, machine, base of the top frame, stack, C frame
_FUNCTION = struct.Struct("10xB21xQ")  # kind (0 for Lua), bytecode
_PROTOTYPE = struct.Struct("12xI48xQIIQ")  # instructions, chunk name, first line, lines, table of lines
_COROUTINE_TYPE = 6
# In the interpreter's C frame.
_SAVED_PC = 24
# In the low bits of the link from a frame to its caller's.
_METAMETHOD, _VARARG = 2, 3
_MAX_FRAMES = 8
# The ngx API is written in Lua too, but the line to look at is its caller's.
_API = "resty/core/"


class LuaObjects(Ledger):
    gauges = ("lua_bytes",)

    def attach(self, process: Tracee) -> None:
        with suppress(Unreadable):
            for machine in luajit.machines(process.memory):
                process.hook(process.memory.word(machine.state), partial(self._allocate, machine=machine))

    def _allocate(self, thread: Thread, machine: luajit.Machine) -> OnReturn | None:
        """A machine takes, resizes and frees memory through one function."""
        old_block, size = thread.registers.argument(1), thread.registers.argument(3)
        self.give_back(thread, old_block)
        if not size:
            return None
        # The caller keeps the running coroutine in one of the registers that a call preserves.
        for address in cpu.callee_saved(thread.registers):
            if lines := _lines_of(thread.process.memory, machine, address):
                taking = self.taking(thread, "Lua object", 0, {"lua_bytes": size}, size)
                taking.trail.callee = lines
                return self.enter_at_result(taking)
        return None

    def survivors(self) -> Iterator[Taking]:
        """Garbage that has yet to be collected is not among them."""
        for pid, held in self.held.items():
            takings = [one for one in held.values() if any(at.object.kind == "module" for at in one.trail.places)]
            with suppress(procfs.Gone, Unreadable):
                live = _live_addresses(pid) if takings else []
                for taking in takings:
                    index = bisect_left(live, taking.handle)
                    if index < len(live) and live[index] < taking.handle + (taking.size or 0):
                        yield taking


def _live_addresses(pid: int) -> list[int]:
    with closing(Memory(pid)) as memory:
        heap = LuaHeap(memory, luajit.heap_spans(memory))
        return sorted(address for machine in luajit.machines(memory) for address in Census(heap, machine).addresses())


def _lines_of(memory: Memory, machine: luajit.Machine, coroutine: int) -> tuple[Place, ...]:
    """Empty if no running coroutine is at that address."""
    lines: list[Place] = []
    with suppress(Unreadable):
        kind, state, base, stack, c_frame = _COROUTINE.unpack(memory.read(coroutine, _COROUTINE.size))
        if (kind, state) != (_COROUTINE_TYPE, machine.state):
            return ()
        pc = memory.word((c_frame & ~3) + _SAVED_PC)
        for _ in range(_MAX_FRAMES):
            if base <= stack + 16:
                break
            function, link = memory.words(base - 16, 2)
            if link & 7 != _VARARG and (line := _line_at(memory, function & ADDRESS, pc)):
                lines.append(line)
            base, pc = _caller_of(memory, base, link, pc)
    return tuple([line for line in lines if _API not in line.object.path] or lines)


def _caller_of(memory: Memory, base: int, link: int, pc: int) -> tuple[int, int]:
    """The base of the caller's frame, and its pc if that is known."""
    if not link & 3:
        # The link of a call from Lua is the caller's pc. The call instruction says how far down its frame is.
        return base - 8 * (memory.read(link - 3, 1)[0] + 2), link
    if link & 7 == _METAMETHOD:
        pc = memory.word(base - 24)
    elif link & 7 != _VARARG:
        pc = 0
    return base - (link & ~7), pc


def _line_at(memory: Memory, function: int, pc: int) -> Place | None:
    is_built_in, bytecode = _FUNCTION.unpack(memory.read(function, _FUNCTION.size))
    if is_built_in:
        return None
    count, name, first_line, line_count, table = _PROTOTYPE.unpack(
        memory.read(bytecode - PROTOTYPE_SIZE, _PROTOTYPE.size)
    )
    # The pc points past the instruction, and the table has no entry for a function's first.
    index = (pc - bytecode) // 4 - 2
    if not (table and 0 <= index < count - 1):
        return None
    width = next(size for size in (1, 2, 4) if line_count < 256**size)
    line = first_line + int.from_bytes(memory.read(table + width * index, width), "little")
    chunk = os.fsdecode(memory.string(name + 24, 256)).lstrip("@=")
    return Place(Object(chunk, 0, is_executable=False, is_script=True), line)
