"""The objects near Lua's roots, each with the step that leads to it and the memory that is charged to it."""

from __future__ import annotations

import numpy as np

from proberlib.probe.allocators.lua_objects import PROTOTYPE, tagged
from proberlib.probe.allocators.lua_pages import Words

HOLDER_BITS = 16
# Holder 0 is the machine itself. It is the parent of the roots, which come next.
MACHINE, MODULES, GLOBALS, REGISTRY, MAIN_THREAD = range(5)

# A step is a table's key, an upvalue's index tagged UPVALUE, or one of these. No key has the type of a prototype.
METATABLE, ENVIRONMENT, STACK, PENDING_TIMERS, COROUTINES = (tagged(PROTOTYPE, number) for number in range(5))


class HolderTree:
    """Each array has one element for each holder. A parent comes before its children."""

    def __init__(self) -> None:
        size = 1 << HOLDER_BITS
        self.values = np.zeros(size, np.int64)
        """The object, or for a group of coroutines the address of the prototype that they run."""
        self.parents = np.zeros(size, np.int64)
        self.steps = np.zeros(size, np.int64)
        self.entries = np.zeros(size, np.int64)
        """Of a table or a group."""
        self.occupied = np.zeros(size, np.int64)
        """The bytes of the allocator's blocks, without those of its children."""
        self.used = np.zeros(size, np.int64)
        """The same as `lua_bytes` counts them: a table by its entries, since its room grows only by doubling."""
        self.count = 1
        self._generations: list[slice] = []

    @property
    def room(self) -> int:
        return len(self.values) - self.count

    def add(self, values: Words, parents: Words, steps: Words) -> Words:
        new = slice(self.count, self.count + len(values))
        self.values[new], self.parents[new], self.steps[new] = values, parents, steps
        self._generations.append(new)
        self.count = new.stop
        return np.arange(new.start, new.stop)

    def with_descendants(self, amounts: Words) -> Words:
        totals = amounts[: self.count].copy()
        for generation in reversed(self._generations):
            np.add.at(totals, self.parents[generation], totals[generation].copy())
        return totals
