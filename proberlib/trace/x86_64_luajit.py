"""How LuaJIT uses the registers and the C stack of x86-64. Another architecture needs another file with these names."""

from __future__ import annotations

from proberlib.trace.call_frames import FrameRow, FrameRule, SavedIn, SaveRule
from proberlib.trace.x86_64 import DWARF_PC, DWARF_SP, Registers

_RDX, _RBX, _RBP = 1, 3, 6
# DWARF's numbers for the registers in which the interpreter keeps the base of its Lua frame, and its place in it.
BASE, BYTECODE = _RDX, _RBX

# The interpreter has one frame on the C stack, however many Lua functions are running. At this offset in it is
# the coroutine, and after that the place in the bytecode that was last saved.
COROUTINE = 16
IN_INTERPRETER = FrameRow(
    FrameRule(DWARF_SP, 80),
    {number: SaveRule(SavedIn.FRAME, offset) for number, offset in ((DWARF_PC, -8), (_RBP, -16), (_RBX, -24))},
)
# Compiled code runs below that frame, at one of these distances.
BELOW_FRAME = range(16, 1100, 16)


def call_set_mode_instead(registers: Registers, set_mode: int, mode: int) -> None:
    """On entry to a function whose first argument is a coroutine, run `luaJIT_setmode(that, 0, mode)` in its place."""
    registers.rsi, registers.rdx, registers.pc = 0, mode, set_mode
