"""Marks what a LuaJIT machine can still reach, as its collector would, and charges each object to a holder.

We work on arrays of objects, and never hold a copy of a large heap. Each round visits the objects that the last one
reached, in the order of their addresses, so it reads the heap from one end to the other.

There are two stages. The first goes breadth first from the roots, through narrow tables only, and makes each object
that it meets a holder of its own. So an object that several paths share is charged to the shortest of them. The
second stage marks the bulk, in which an object has the holder of its parent.

A busy worker changes while it is read, so we do two things. First, we read an object only after the reference to it.
An older copy of its page could show a dead object in its place, and all that the new one holds would be lost. Second,
each object is checked against its type and against the header of its block in the allocator. One that fails is read
again at the end, and is called *torn* if it still fails.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import numpy as np

from proberlib.probe.allocators import lua_chains, luajit
from proberlib.probe.allocators.lua_objects import (
    ADDRESS,
    FUNCTION,
    NIL,
    PROTOTYPE,
    STRING,
    TABLE,
    THREAD,
    UPVALUE,
    LuaHeap,
    tagged,
)
from proberlib.probe.allocators.lua_pages import Marks, Pages, Words
from proberlib.probe.allocators.lua_visits import LuaTables, LuaVisitor
from proberlib.probe.allocators.lua_worklist import Worklist, addresses_of, as_tickets, holders_of, kinds_of, with_tag
from proberlib.probe.memory import Memory, require
from proberlib.probe.spans import Span

# The first stage goes no deeper than this.
_DEEPEST = 16
# The registry joins late, so that a module's table is not named after a request that happens to be using it.
_REGISTRY_DEPTH = 4
_OBJECTS_PER_VISIT = 1 << 15
# After so many rounds of so few objects, we take it that we are following a chain.
_NARROW_ROUNDS, _NARROW = 16, 256
_REREADINGS = 3
_MOST_COLLECTIONS = 12
# Every machine has objects of these types. If so many of one type fail and none passes, they were not torn.
_EVER_PRESENT, _MANY = (STRING, TABLE, FUNCTION, PROTOTYPE, UPVALUE), 10


class Census:
    def __init__(
        self, heap: LuaHeap, pages: Pages, marks: Marks, activity: bytes, *, marks_parts: bool = False
    ) -> None:
        """`activity` is the machine's mark from before any of the pages was read.

        With `marks_parts`, every block that is live is marked, such as a table's array, and not only objects.
        """
        self.heap = heap
        self.marks = marks
        self._pages = pages
        self._activity = activity
        # A cycle of references would keep the cache of pages until Python's own collector ran.
        this = weakref.proxy(self)
        self._work = Worklist(marks, lambda: this._mark_bulk())
        self._visitor = LuaVisitor(heap, pages, self._work, marks_parts=marks_parts)
        self.tree = self._work.tree
        self.constants = self._visitor.constants
        self.used_by_type = self._visitor.used_by_type

    @property
    def objects(self) -> int:
        return self._visitor.objects

    @property
    def torn(self) -> int:
        return sum(map(len, self._work.failed))

    @property
    def knows_layout(self) -> bool:
        for kind in set(_EVER_PRESENT) - self._visitor.passed_kinds:
            if sum(np.count_nonzero(kinds_of(tickets) == kind) for tickets in self._work.failed) >= _MANY:
                return False
        return True

    def mark(self) -> None:
        self._mark_holders()
        self._mark_bulk()
        self._read_failed_again()
        self._mark_weak_entries()

    def _mark_holders(self) -> None:
        registry, modules = self.heap.registry_and_modules
        roots = np.array([modules, self.heap.globals, registry, tagged(THREAD, self.heap.machine.main_thread)])
        self.marks.add(roots & ADDRESS)
        tickets = as_tickets(roots, self.tree.add(roots, np.zeros_like(roots), np.full_like(roots, NIL)))
        self._work.is_naming = True
        self._work.next_level = [tickets[:2]]
        for depth in range(_DEEPEST):
            if depth == _REGISTRY_DEPTH:
                self._work.next_level.append(tickets[2:])
            if level := self._work.next_level:
                self._work.next_level = []
                self._forget_outdated_pages()
                self._visitor.visit(np.concatenate(level))
        self._work.is_naming = False
        for level_part in self._work.next_level:
            self._work.wait(level_part)

    def _mark_bulk(self) -> None:
        narrow_rounds = 0
        while self._work.waiting:
            self._forget_outdated_pages()
            if self._work.waiting_count < _NARROW:
                narrow_rounds += 1
                if narrow_rounds > _NARROW_ROUNDS:
                    self._run_ahead()
            tickets = self._work.take_waiting()
            for first in range(0, len(tickets), _OBJECTS_PER_VISIT):
                self._visitor.visit(tickets[first : first + _OBJECTS_PER_VISIT])

    def _forget_outdated_pages(self) -> None:
        activity = luajit.activity_mark(self.heap.memory, self.heap.machine)
        if activity != self._activity:
            self._pages.forget()
            self._activity = activity

    def _run_ahead(self) -> None:
        tickets = np.concatenate(self._work.waiting)
        values = with_tag(kinds_of(tickets), addresses_of(tickets))
        found = lua_chains.ahead(self.heap, self.marks, zip(values.tolist(), holders_of(tickets).tolist(), strict=True))
        self._work.reach(np.array(list(found), np.int64), np.array(list(found.values()), np.int64))
        self._work.mark_references()

    def _read_failed_again(self) -> None:
        for _ in range(_REREADINGS):
            failed, self._work.failed = self._work.failed, []
            if failed:
                self._pages.forget()
                self._work.wait(np.concatenate(failed))
                self._mark_bulk()

    def _mark_weak_entries(self) -> None:
        """An entry that turns out to be live may hold the weak part of another, so we go on until nothing is new."""
        while self._visitor.weak_tables:
            tables = LuaTables(*(np.concatenate(column) for column in zip(*self._visitor.weak_tables, strict=True)))
            objects = self.objects
            entries, used = self._mark_through(tables, self.marks)
            if self._visitor.has_values_of_dead_keys(tables):
                self._mark_through(tables, self._keys_that_values_keep(tables))
            if self.objects == objects:
                np.add.at(self.tree.used, tables.holders, used)
                self.used_by_type["table"] += int(used.sum())
                self._visitor.note_entries(tables, entries)
                return

    def _mark_through(self, tables: LuaTables, live_keys: Marks | None) -> tuple[Words, Words]:
        counts = self._visitor.reach_entries(tables, live_keys)
        self._work.mark_references()
        self._mark_bulk()
        return counts

    def _keys_that_values_keep(self, tables: LuaTables) -> Marks:
        """LuaJIT marks the value under a weak key whether or not the key is live.

        So a value that refers to its own key keeps the entry for ever, which is a common leak. We find those as
        repeated collections would: mark from all the values, drop the entries whose keys were not reached, and repeat.
        """
        live_keys, kept = None, None
        for _ in range(_MOST_COLLECTIONS):
            trial = Census(self.heap, self._pages, self.marks.copy(), self._activity)
            entries = trial._mark_through(tables, live_keys)[0]
            if entries.sum() == kept:
                break
            live_keys, kept = trial.marks, entries.sum()
        return trial.marks


def take(memory: Memory, spans: Sequence[Span], *, marks_parts: bool = False, torn_share: float = 0) -> list[Census]:
    """One for each machine. `spans` is the heap, as `luajit.heap_spans` gives it.

    If a machine stood still while it was read, an object that fails its checks shows that we do not know its layout.
    `torn_share` of them are forgiven even so, for a process that may have been stopped in the middle of a change.
    """
    machines = luajit.machines(memory)
    before = [luajit.activity_mark(memory, machine) for machine in machines]
    pages = Pages(memory, spans)
    censuses = []
    for machine, mark in zip(machines, before, strict=True):
        census = Census(LuaHeap(memory, machine, pages.few), pages, Marks(pages.places), mark, marks_parts=marks_parts)
        census.mark()
        is_explained = census.torn <= torn_share * census.objects or luajit.activity_mark(memory, machine) != mark
        require(is_explained and census.knows_layout, "an object wherever Lua refers to one")
        censuses.append(census)
    return censuses
