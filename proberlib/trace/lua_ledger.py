"""Where Lua code makes the objects that it goes on holding."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from itertools import dropwhile

from proberlib.probe import procfs
from proberlib.probe.allocators import luajit
from proberlib.probe.memory import Memory, Unreadable
from proberlib.trace.ledger import Ledger, Taking
from proberlib.trace.lua_compiler import InterpretedLua
from proberlib.trace.tracee import OnReturn, Thread, Tracee, Trail


class LuaObjects(Ledger):
    """It turns off the compiler."""

    gauges = ("lua_bytes",)

    def __init__(self) -> None:
        super().__init__()
        self._interpreted = InterpretedLua()

    def attach(self, process: Tracee) -> None:
        self._interpreted.attach(process)
        with suppress(Unreadable):
            for machine in luajit.machines(process.memory):
                process.hook(process.memory.word(machine.state), self._allocate)

    def _allocate(self, thread: Thread) -> OnReturn | None:
        """A machine takes, resizes and frees memory through one function."""
        old_block, size = thread.registers.argument(1), thread.registers.argument(3)
        self.give_back(thread, old_block)
        if not size:
            return None
        taking = self.taking(thread, "Lua object", 0, {"lua_bytes": size}, size)
        # Whatever C made the value, it is the Lua code that goes on holding it.
        from_lua = tuple(dropwhile(lambda place: not place.object.is_script, taking.trail.places))
        if not from_lua:
            return None
        taking.trail = Trail(lambda: from_lua)
        return self.enter_at_result(taking)

    def survivors(self) -> Iterator[Taking]:
        """Garbage that has yet to be collected is not among them."""
        for pid, held in self.held.items():
            if held:
                with suppress(procfs.Gone, Unreadable):
                    yield from _live(pid, held.values())


def _live(pid: int, takings: Iterable[Taking]) -> list[Taking]:
    # This loads numpy, which a server without Lua has no need of.
    from proberlib.probe.allocators import lua_census

    with closing(Memory(pid)) as memory:
        censuses = lua_census.take(memory, luajit.heap_spans(memory), marks_parts=True)
    return [taking for taking in takings if any(census.marks.has_one(taking.handle) for census in censuses)]
