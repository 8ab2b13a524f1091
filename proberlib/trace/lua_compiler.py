"""Turns off LuaJIT's compiler in the traced processes, since only interpreted code can be put to an exact line.

That takes two calls of `luaJIT_setmode`: one stops the compiling, and one drops what is compiled already. Each is made
in place of a call that nginx can do without, so nothing has to be put back, whenever the tracer leaves. The compiler
stays off in those processes, so use this only on a server that is not measured again.
"""

from __future__ import annotations

from collections import defaultdict
from functools import partial

from proberlib.trace.lua_frames import SET_MODE
from proberlib.trace.tracee import Thread, Tracee, Watcher
from proberlib.trace.x86_64_luajit import call_set_mode_instead

_OFF, _FLUSH = 0x000, 0x200
# Offsets in a coroutine.
_MACHINE, _BASE, _TOP = 16, 32, 40


class InterpretedLua(Watcher):
    def __init__(self) -> None:
        self._modes_left: defaultdict[tuple[int, int], list[int]] = defaultdict(lambda: [_OFF, _FLUSH])
        """By pid and machine."""

    def attach(self, process: Tracee) -> None:
        if luajit := process.lua.luajit:
            addresses = luajit.addresses(SET_MODE, "lua_atpanic", "lua_settop")
            # Before it runs a handler, nginx sets the same function for panics again.
            process.hook(addresses["lua_atpanic"], partial(self._replace, addresses[SET_MODE]))
            # It does not for a filter, but after one it empties the stack.
            process.hook(addresses["lua_settop"], partial(self._setting_top, addresses[SET_MODE]))

    def _setting_top(self, set_mode: int, thread: Thread) -> None:
        coroutine, top = thread.registers.argument(0), thread.registers.argument(1) & 0xFFFFFFFF
        if top == 0 and self._modes_of(thread):
            # This is all that the call would have done.
            thread.process.breakpoints.write(coroutine + _TOP, thread.process.memory.read(coroutine + _BASE, 8))
            self._replace(set_mode, thread)

    def _replace(self, set_mode: int, thread: Thread) -> None:
        if modes := self._modes_of(thread):
            call_set_mode_instead(thread.registers, set_mode, modes.pop(0))

    def _modes_of(self, thread: Thread) -> list[int]:
        machine = thread.process.memory.word(thread.registers.argument(0) + _MACHINE)
        return self._modes_left[thread.process.pid, machine]
