"""A traced process and its threads, as the code that watches them sees them."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

from proberlib.probe import procfs
from proberlib.probe.memory import Memory, Unreadable
from proberlib.trace import ptrace, unwind
from proberlib.trace import x86_64 as cpu
from proberlib.trace.breakpoints import Breakpoints
from proberlib.trace.lua_frames import LuaFrames
from proberlib.trace.objects import Objects
from proberlib.trace.ptrace import Action
from proberlib.trace.unwind import Place

_MAX_STACK_BYTES = 1 << 20

# A hook runs as a function is entered. To learn the result, it returns what to call with it.
OnReturn = Callable[[int], object]
Hook = Callable[["Thread"], OnReturn | None]


class Trail:
    """A thread's stack at one moment. It is unwound only if asked, since most of what is taken is soon given back."""

    __slots__ = ("_places", "_unwind", "callee")

    def __init__(self, unwind: Callable[[], tuple[Place, ...]]) -> None:
        self.callee: tuple[Place, ...] = ()
        """A function that is about to be called, to be shown as if it had been."""
        self._unwind = unwind
        self._places: tuple[Place, ...] | None = None

    @property
    def places(self) -> tuple[Place, ...]:
        if self._places is None:
            self._places = self.callee + self._unwind()
            del self._unwind
        return self._places


class Tracee:
    def __init__(self, pid: int, *, is_master: bool) -> None:
        self.pid = pid
        self.is_master = is_master
        self.objects = Objects(pid)
        self.memory = Memory(pid)
        self.lua = LuaFrames(self.objects, self.memory)
        self.breakpoints = Breakpoints(pid, self.objects)
        self.hooks: dict[int, list[Hook]] = {}
        self.stops_at_system_calls = False

    def close(self) -> None:
        self.memory.close()
        self.breakpoints.close()

    def descriptor_target(self, descriptor: int) -> str:
        """Empty if the descriptor is closed, or the process has made itself unreadable."""
        with suppress(PermissionError):
            return procfs.descriptor_target(self.pid, descriptor)
        return ""

    def hook(self, address: int, hook: Hook) -> None:
        for trap in {address, self.breakpoints.return_trap} - self.breakpoints.originals.keys():
            self.breakpoints.plant(trap, self.memory)
        # Several names may lead to one function.
        if hook not in self.hooks.setdefault(address, []):
            self.hooks[address].append(hook)

    def hook_nginx(self, hooks: Mapping[str, Hook]) -> None:
        for name, address in self.objects.nginx.addresses(*hooks).items():
            self.hook(address, hooks[name])

    def hook_malloc(self, hooks: Mapping[str, Hook]) -> None:
        for library in [one for one in self.objects.by_path.values() if one.has_malloc]:
            for name, address in library.addresses(*hooks).items():
                self.hook(address, hooks[name])


class Diversion(NamedTuple):
    """A return address that was replaced with the return trap."""

    slot: int
    original: int
    on_return: OnReturn


class Thread:
    def __init__(self, tid: int, process: Tracee) -> None:
        self.tid = tid
        self.process = process
        self.registers = cpu.Registers()
        self.diversions: list[Diversion] = []
        self._stack = range(0)
        self._iovec = (ctypes.c_size_t * 2)(ctypes.addressof(self.registers), ctypes.sizeof(self.registers))

    def load(self) -> cpu.Registers:
        ptrace.call(Action.GET_REGISTERS, self.tid, ctypes.addressof(self._iovec), ptrace.GENERAL_REGISTERS)
        return self.registers

    def store(self) -> None:
        ptrace.call(Action.SET_REGISTERS, self.tid, ctypes.addressof(self._iovec), ptrace.GENERAL_REGISTERS)

    def trail(self) -> Trail:
        process = self.process
        bottom = self.registers.sp
        if bottom not in self._stack and (mapping := process.objects.mapping_at(bottom)):
            self._stack = range(mapping.start, mapping.end)
        stack = b""
        with suppress(Unreadable):
            stack = process.memory.read(bottom, max(0, min(self._stack.stop - bottom, _MAX_STACK_BYTES)))
        for slot, original, _ in reversed(self.diversions):
            if slot >= bottom:
                stack = stack[: slot - bottom] + struct.pack("Q", original) + stack[slot - bottom + 8 :]
        copy = process.objects, cpu.in_dwarf_order(self.registers), stack
        if process.lua.luajit is None:
            return Trail(lambda: unwind.unwind(*copy))
        # Lua's frames are not in the copy, so they must be read before the thread goes on.
        places = unwind.unwind(*copy, process.lua)
        return Trail(lambda: places)

    def divert_return(self, on_return: OnReturn) -> None:
        slot = self.registers.return_slot()
        breakpoints = self.process.breakpoints
        self.diversions.append(Diversion(slot, self.process.memory.word(slot), on_return))
        breakpoints.write(slot, struct.pack("Q", breakpoints.return_trap))

    def complete_return(self) -> None:
        # A longjmp or an exception may have left inner calls without a return.
        diversion = self.diversions.pop()
        while not self.registers.has_returned_through(diversion.slot):
            diversion = self.diversions.pop()
        self.registers.pc = diversion.original
        with suppress(Unreadable):
            diversion.on_return(self.registers.result)

    def undo_diversions(self, breakpoints: Breakpoints) -> None:
        """Put the return addresses back, in the thread's own process or in a forked copy of it."""
        for slot, original, _ in reversed(self.diversions):
            if slot >= self.registers.sp:
                breakpoints.write(slot, struct.pack("Q", original))


class Watcher:
    """Told what happens in the traced processes. Its methods run on the tracer's thread, one at a time."""

    def attach(self, process: Tracee) -> None:
        """Plant hooks here, or ask for system calls."""

    def tripped(self, thread: Thread, address: int) -> None:
        """A thread has hit a tripwire, which any of the watchers may have laid."""

    def entering_system_call(self, thread: Thread) -> None: ...

    def left_system_call(self, thread: Thread) -> None: ...

    def spawned(self, thread: Thread, child: int, *, is_thread: bool) -> None: ...

    def signalled(self, thread: Thread, signum: int) -> int:
        """Returns the signal to deliver."""
        return signum

    def exiting(self, thread: Thread, status: int) -> None:
        """The thread's memory and registers can still be read."""

    def ended(self, process: Tracee) -> None: ...
