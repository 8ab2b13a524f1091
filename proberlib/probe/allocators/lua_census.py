"""Marks what a LuaJIT machine can still reach, as its collector would, and charges each object to a holder.

We work on arrays of objects, never on a copy of a large heap. An object is marked when it is first reached, and waits
as one word, a *ticket*, that has its address, type and holder. Tickets are sorted before they are visited, so each
round reads the heap from one end to the other.

There are two stages. The first goes breadth first from the roots, through narrow tables only, and makes each object
that it meets a holder of its own. So an object that several paths share is charged to the shortest of them. The
second stage marks the bulk, in which an object has the holder of its parent.

A busy worker changes while it is read. Each object is therefore checked against its type and against the header of its
block in the allocator. One that fails is read again at the end, and is called *torn* if it still fails.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from proberlib.probe.allocators import lua_chains, lua_tree, luajit
from proberlib.probe.allocators.lua_objects import (
    ADDRESS,
    C_TYPE_SIZE,
    CDATA,
    FUNCTION,
    LOW_HALF,
    NIL,
    NODE_SIZE,
    PROTOTYPE,
    PROTOTYPE_SIZE,
    SLOT_SIZE,
    STRING,
    TABLE,
    THREAD,
    UPVALUE,
    USERDATA,
    WEAK_KEYS,
    WEAK_VALUES,
    LuaHeap,
    tagged,
)
from proberlib.probe.allocators.lua_pages import Marks, Mask, Pages, Words, pieces
from proberlib.probe.allocators.lua_tree import HOLDER_BITS, HolderTree
from proberlib.probe.memory import Memory, require
from proberlib.probe.spans import Span

# The first stage goes no deeper than this, and through no table with more room than this.
_DEEPEST, _WIDEST = 16, 4096
# The registry joins late, so that a module's table is not named after a request that happens to be using it.
_REGISTRY_DEPTH = 4
# Holders that the first stage leaves free, for groups of coroutines.
_MOST_GROUPS = 1000
# These bound our memory: the objects in one visit, the references not yet marked, and the tickets that wait.
_VISITED, _UNMARKED, _WAITING = 1 << 15, 1 << 17, 3_000_000
# After so many rounds of so few objects, we take it that we are following a chain.
_NARROW_ROUNDS, _NARROW = 16, 256
_REREADINGS = 3

_IN_USE = 2
_STRING_BUFFER, _COPY_ON_WRITE = 3, 2
_VARIABLE_LENGTH = 0x80
# Set in a metatable once LuaJIT has found that it has no `__mode`.
_HAS_NO_MODE = 8 << 16
_OPENED_LATE = np.isin(np.arange(16), (STRING, PROTOTYPE, CDATA))


class _Torn(Exception):
    """Raised by a visit before it has counted anything."""

    def __init__(self, is_whole: Mask) -> None:
        self.is_whole = is_whole


class _Tables(NamedTuple):
    """Each member has one element for each table."""

    addresses: Words
    holders: Words
    arrays: Words
    slots: Words
    nodes: Words
    node_counts: Words
    weakness: Words

    def only(self, chosen: Mask) -> _Tables:
        return _Tables(*(member[chosen] for member in self))


def _types(values: Words) -> Words:
    return ~(values >> 47)


def _tagged(kinds: Words | int, addresses: Words) -> Words:
    values: Words = ~kinds << 47 | addresses & ADDRESS
    return values


def _tickets(values: Words, holders: Words) -> Words:
    return (values >> 3 << 4 | _types(values)) << HOLDER_BITS | holders


def _addresses(tickets: Words) -> Words:
    return tickets >> HOLDER_BITS + 1 & ADDRESS - 7


def _kinds(tickets: Words) -> Words:
    return tickets >> HOLDER_BITS & 15


def _holders(tickets: Words) -> Words:
    return tickets & (1 << HOLDER_BITS) - 1


def _block_sizes(headers: Words) -> Words:
    """By the word before each block. 0 for one that is free, or is no block."""
    return np.where(headers & (-1 << 36 | 4 | _IN_USE) == _IN_USE, headers & -8, 0)


def _is_whole(kind: int, flags: Words, block_sizes: Words, needed: Words | int) -> Mask:
    is_whole: Mask = (flags >> 8 & 0xFF == kind) & (block_sizes > needed)
    return is_whole


def _check(is_whole: Mask) -> None:
    if np.count_nonzero(is_whole) < len(is_whole):
        raise _Torn(is_whole)


class Census:
    def __init__(self, heap: LuaHeap, pages: Pages, *, marks_parts: bool = False) -> None:
        """With `marks_parts`, `marks` has every block that is live, such as a table's array, and not only objects."""
        self.heap = heap
        self.tree = HolderTree()
        self.marks = Marks(pages.places)
        self.constants = Marks(pages.places)
        """The strings that stand in the text of a live function."""
        self.used_by_type = Counter({"FFI type": C_TYPE_SIZE * heap.c_types[1]})
        self.objects = 0
        self.torn = 0

        self._pages = pages
        self._marks_parts = marks_parts
        self._visitors: dict[int, Callable[[Words], None]] = {
            STRING: self._strings,
            UPVALUE: self._upvalues,
            THREAD: self._threads,
            PROTOTYPE: self._prototypes,
            FUNCTION: self._functions,
            CDATA: self._cdata,
            TABLE: self._tables,
            USERDATA: self._userdata,
        }
        self._is_naming = True
        self._references: list[tuple[Words, Words, Words]] = []
        self._next_level: list[Words] = []
        self._waiting: list[Words] = []
        self._waiting_count = 0
        self._failed: list[Words] = []
        self._weak_tables: list[_Tables] = []
        self._groups: dict[tuple[int, int], int] = {}

        self._mark_holders()
        self._is_naming = False
        self._mark_bulk()
        self._read_failed_again()
        self._mark_weak_entries()
        self.torn += sum(map(len, self._failed))

    # The order of the work.

    def _mark_holders(self) -> None:
        registry, modules = self.heap.registry_and_modules
        roots = np.array([modules, self.heap.globals, registry, tagged(THREAD, self.heap.machine.main_thread)])
        self.marks.add(roots & ADDRESS)
        tickets = _tickets(roots, self.tree.add(roots, np.zeros_like(roots), np.zeros_like(roots)))
        self._next_level = [tickets[:2]]
        for depth in range(_DEEPEST):
            if depth == _REGISTRY_DEPTH:
                self._next_level.append(tickets[2:])
            if level := self._next_level:
                self._next_level = []
                self._visit(np.concatenate(level))
        for level_part in self._next_level:
            self._wait(level_part)

    def _mark_bulk(self) -> None:
        narrow_rounds = 0
        while self._waiting:
            if self._waiting_count < _NARROW:
                narrow_rounds += 1
                if narrow_rounds > _NARROW_ROUNDS:
                    self._run_ahead()
            tickets = np.concatenate(self._waiting)
            self._waiting, self._waiting_count = [], 0
            tickets.sort()
            for first in range(0, len(tickets), _VISITED):
                self._visit(tickets[first : first + _VISITED])

    def _run_ahead(self) -> None:
        tickets = np.concatenate(self._waiting)
        values = _tagged(_kinds(tickets), _addresses(tickets))
        found = lua_chains.ahead(self.heap, self.marks, zip(values.tolist(), _holders(tickets).tolist(), strict=True))
        self._reach(np.array(list(found), np.int64), np.array(list(found.values()), np.int64))
        self._mark_references()

    def _read_failed_again(self) -> None:
        for _ in range(_REREADINGS):
            failed, self._failed = self._failed, []
            if failed:
                self._pages.forget()
                self._wait(np.concatenate(failed))
                self._mark_bulk()

    def _wait(self, tickets: Words) -> None:
        if len(tickets):
            self._waiting.append(tickets)
            self._waiting_count += len(tickets)

    def _visit(self, tickets: Words) -> None:
        kinds = _kinds(tickets)
        for kind in np.bincount(kinds).nonzero()[0].tolist():
            chosen = tickets[kinds == kind]
            if kind not in self._visitors:
                self._failed.append(chosen)
                continue
            while len(chosen):
                try:
                    self._visitors[kind](chosen)
                    break
                except _Torn as error:
                    self._failed.append(chosen[~error.is_whole])
                    chosen = chosen[error.is_whole]
        self._mark_references()

    def _reach(self, values: Words, holders: Words, steps: Words | int = NIL) -> None:
        """Note references to anything. In the first stage, an object that is reached by a step becomes a holder."""
        if isinstance(steps, int):
            steps = np.full(len(values), steps)
        self._references.append((values, holders, steps))
        if sum(len(noted[0]) for noted in self._references) >= _UNMARKED:
            self._mark_references()

    def _mark_references(self) -> None:
        if not self._references:
            return
        values, holders, steps = (np.concatenate(column) for column in zip(*self._references, strict=True))
        self._references = []
        is_object = (values >= tagged(USERDATA, 0)) & (values <= tagged(STRING, ADDRESS))
        (objects,) = (is_object & (values & ADDRESS != 0)).nonzero()
        new = objects[self.marks.add(values[objects] & ADDRESS)]
        if self._is_naming:
            new.sort()
            self._add_holders(values[new], holders[new], steps[new])
            return
        self._wait(_tickets(values[new], holders[new]))
        if self._waiting_count >= _WAITING:
            self._mark_bulk()

    def _add_holders(self, values: Words, holders: Words, steps: Words) -> None:
        named = (steps != NIL).nonzero()[0][: max(self.tree.room - _MOST_GROUPS, 0)]
        holders[named] = self.tree.add(values[named], holders[named], steps[named])
        tickets = _tickets(values, holders)
        is_next = np.zeros(len(values), bool)
        is_next[named] = ~_OPENED_LATE[_kinds(tickets[named])]
        if len(next_level := tickets[is_next]):
            self._next_level.append(next_level)
        self._wait(tickets[~is_next])

    def _charge(self, name: str, holders: Words, occupied: Words, used: Words | int) -> None:
        if isinstance(used, int):
            used = np.full(len(holders), used)
        np.add.at(self.tree.occupied, holders, occupied)
        np.add.at(self.tree.used, holders, used)
        self.used_by_type[name] += int(used.sum())
        self.objects += len(holders)

    def _part_sizes(self, addresses: Words, is_there: Mask) -> Words:
        """Of blocks that belong to an object and are none themselves."""
        sizes = np.zeros(len(addresses), np.int64)
        if len(blocks := addresses[is_there]):
            sizes[is_there] = _block_sizes(self._pages.words(blocks - 8))
            if self._marks_parts:
                self.marks.add(blocks & ADDRESS)
        return sizes

    def _with_types(self, addresses: Words) -> Words:
        """The values for references that have no tag."""
        return _tagged(self._pages.words(addresses + 8) >> 8 & 0xFF, addresses)

    # One visitor for each type. Each reads from the header of the object's block on, one name to a word.

    def _strings(self, tickets: Words) -> None:
        header, _, flags, sizes = self._pages.records(_addresses(tickets) - 8, 4)
        lengths = sizes >> 32 & LOW_HALF
        # The empty string is a member of the machine's state, and has no block.
        is_empty = lengths == 0
        occupied = np.where(is_empty, 0, _block_sizes(header))
        _check(_is_whole(STRING, flags, occupied, np.where(is_empty, -1, 24 + lengths)))
        self._charge("string", _holders(tickets), occupied, 25 + lengths)

    def _tables(self, tickets: Words) -> None:
        addresses, holders = _addresses(tickets), _holders(tickets)
        header, _, flags, arrays, _, metatables, nodes, sizes = self._pages.records(addresses - 8, 8)
        occupied = _block_sizes(header)
        _check(_is_whole(TABLE, flags, occupied, 64))
        slots, masks = sizes & LOW_HALF, sizes >> 32 & LOW_HALF
        # A mask of 0 stands for the node that all empty tables share. A short array may lie in the table's own block.
        node_counts = np.where(masks, masks + 1, 0)
        is_inside = arrays == addresses + 64
        array_bytes = self._part_sizes(arrays, (slots > 0) & ~is_inside)
        node_bytes = self._part_sizes(nodes, masks > 0)
        array_fits = np.where(is_inside, occupied, array_bytes) >= SLOT_SIZE * slots
        _check(array_fits & (node_bytes >= NODE_SIZE * node_counts))
        occupied += array_bytes + node_bytes

        if self._is_naming and len(wide := self._too_wide(slots + node_counts)):
            self._wait(tickets[wide])
            if len(wide) < len(tickets):
                self._tables(np.delete(tickets, wide))
            return
        tables = _Tables(addresses, holders, arrays, slots, nodes, node_counts, np.zeros_like(slots))
        if np.count_nonzero(metatables):
            self._reach(_tagged(TABLE, metatables), holders, lua_tree.METATABLE)
            tables = self._set_weak_ones_aside(tables, metatables)
        entries, used = self._reach_entries(tables, self.marks)
        if len(resized := self._resized(tables)):
            self._failed.append(tickets[resized])
            occupied[resized], used[resized] = 0, -64
        self._charge("table", holders, occupied, 64 + used)
        self._note_entries(tables, entries)

    def _too_wide(self, widths: Words) -> Words:
        """The tables that the first stage leaves closed. Each level may use a third of the holders that are left."""
        narrowest_first = widths.argsort(kind="stable")
        widths = widths[narrowest_first]
        return narrowest_first[(widths > _WIDEST) | (widths.cumsum() > self.tree.room // 3)]

    def _resized(self, tables: _Tables) -> list[int]:
        """A large table takes long enough to read that its entries may have moved meanwhile."""
        rows = []
        for row in (tables.slots + tables.node_counts > _WIDEST).nonzero()[0].tolist():
            array, _, _, nodes = np.frombuffer(self.heap.read(int(tables.addresses[row]) + 16, 32), np.int64)
            if array != tables.arrays[row] or nodes != tables.nodes[row]:
                rows.append(row)
        return rows

    def _entries(self, tables: _Tables) -> Iterator[tuple[Words, Words, Words, int]]:
        """The table's row, the key and the value of each entry, and the size of such an entry."""
        for rows, indices in pieces(tables.slots):
            values = self._pages.words(tables.arrays[rows] + SLOT_SIZE * indices)
            (held,) = (values != NIL).nonzero()
            yield rows[held], indices[held].astype(np.float64).view(np.int64), values[held], SLOT_SIZE
        for rows, indices in pieces(tables.node_counts):
            values, keys = self._pages.records(tables.nodes[rows] + NODE_SIZE * indices, 2)
            # The key of an empty node may be an object that is long gone.
            (held,) = (values != NIL).nonzero()
            yield rows[held], keys[held], values[held], NODE_SIZE

    def _reach_entries(self, tables: _Tables, live_keys: Marks | None) -> tuple[Words, Words]:
        """Returns the number of each table's live entries, and their bytes. With no `live_keys`, all keys are live."""
        entries, used = np.zeros((2, len(tables.addresses)), np.int64)
        has_weak_ones = np.count_nonzero(tables.weakness) > 0
        for rows, keys, values, size in self._entries(tables):
            is_key_held: Mask | slice = slice(None)
            if has_weak_ones:
                is_live = ~self._is_dead(values, tables.weakness[rows] & WEAK_VALUES, self.marks)
                if live_keys:
                    is_live &= ~self._is_dead(keys, tables.weakness[rows] & WEAK_KEYS, live_keys)
                rows, keys, values = rows[is_live], keys[is_live], values[is_live]
                is_key_held = (tables.weakness[rows] & WEAK_KEYS == 0) | (_types(keys) == STRING)
            counts = np.bincount(rows, minlength=len(entries))
            entries += counts
            used += size * counts
            holders = tables.holders[rows]
            self._reach(values, holders, keys)
            if size == NODE_SIZE:
                self._reach(keys[is_key_held], holders[is_key_held])
        return entries, used

    def _note_entries(self, tables: _Tables, entries: Words) -> None:
        is_holder = self.tree.values[tables.holders] & ADDRESS == tables.addresses
        self.tree.entries[tables.holders[is_holder]] = entries[is_holder]

    def _functions(self, tickets: Words) -> None:
        addresses, holders = _addresses(tickets), _holders(tickets)
        header, _, flags, environments, _, bytecode = self._pages.records(addresses - 8, 6)
        occupied, counts = _block_sizes(header), flags >> 24 & 0xFF
        _check(_is_whole(FUNCTION, flags, occupied, 40 + 8 * counts))
        self._charge("function", holders, occupied, 40 + 8 * counts)
        is_lua = flags >> 16 & 0xFF == 0
        self._reach(_tagged(TABLE, environments), holders, lua_tree.ENVIRONMENT)
        self._reach(_tagged(PROTOTYPE, bytecode[is_lua] - PROTOTYPE_SIZE), holders[is_lua])
        # A function in C holds its upvalues' values. One in Lua points to upvalues that it may share with others.
        firsts = addresses + np.where(is_lua, 40, 48)
        for rows, indices in pieces(counts):
            words = self._pages.words(firsts[rows] + 8 * indices)
            (shared,) = is_lua[rows].nonzero()
            new = shared[self.marks.add(words[shared] & ADDRESS)]
            held = self._held_by_upvalues(words[new], holders[rows[new]])
            words[shared] = NIL
            words[new] = held
            self._reach(words, holders[rows], _tagged(UPVALUE, indices))

    def _held_by_upvalues(self, addresses: Words, holders: Words) -> Words:
        header, _, flags, _, _, slots = self._pages.records(addresses - 8, 6)
        occupied = _block_sizes(header)
        is_whole = _is_whole(UPVALUE, flags, occupied, 40)
        if np.count_nonzero(is_whole) < len(is_whole):
            self._failed.append(_tickets(_tagged(UPVALUE, addresses), holders)[~is_whole])
        self._charge("function", holders[is_whole], occupied[is_whole], 48)
        values = np.full(len(addresses), NIL)
        values[is_whole] = self._pages.words(slots[is_whole])
        return values

    def _upvalues(self, tickets: Words) -> None:
        """Only those that failed when they were read with their function."""
        self._reach(self._held_by_upvalues(_addresses(tickets), _holders(tickets)), _holders(tickets))

    def _prototypes(self, tickets: Words) -> None:
        holders = _holders(tickets)
        header, _, flags, _, _, ends, _, counts, sizes, names = self._pages.records(_addresses(tickets) - 8, 10)
        occupied, counts, sizes = _block_sizes(header), counts & LOW_HALF, sizes & LOW_HALF
        _check(_is_whole(PROTOTYPE, flags, occupied, sizes) & (8 * counts < sizes))
        self._charge("function", holders, occupied, sizes)
        self._reach(_tagged(STRING, names), holders)
        for rows, indices in pieces(counts):
            constants = self._with_types(self._pages.words(ends[rows] - 8 - 8 * indices))
            self.constants.add(constants & ADDRESS)
            self._reach(constants, holders[rows])

    def _threads(self, tickets: Words) -> None:
        fields = self._pages.records(_addresses(tickets) - 8, 12)
        header, _, flags, _, _, _, tops, _, stacks, _, environments, c_frames = fields
        occupied, depths = _block_sizes(header), (tops - stacks) // SLOT_SIZE
        _check(_is_whole(THREAD, flags, occupied, 88))
        stack_bytes = self._part_sizes(stacks, stacks != 0)
        _check((depths >= 0) & (SLOT_SIZE * depths < stack_bytes))

        has_begun = (flags >> 24 & 0xFF != 0) | (c_frames != 0)
        holders = self._grouped(_holders(tickets), stacks, depths, has_begun)
        self._charge("coroutine", holders, occupied + stack_bytes, 104 + SLOT_SIZE * depths)
        self._reach(_tagged(TABLE, environments), holders, lua_tree.ENVIRONMENT)
        for rows, indices in pieces(depths):
            self._reach(self._pages.words(stacks[rows] + SLOT_SIZE * indices), holders[rows], lua_tree.STACK)

    def _grouped(self, holders: Words, stacks: Words, depths: Words, has_begun: Mask) -> Words:
        """nginx keeps its coroutines in a table of the registry. Those that run one function share a new holder.

        That function is the third word of the stack. The coroutine of a pending timer has not yet begun to run it.
        """
        parents = self.tree.parents[holders]
        is_nginxs = (parents == lua_tree.REGISTRY) | (self.tree.parents[parents] == lua_tree.REGISTRY)
        (rows,) = (is_nginxs & (depths > 2)).nonzero()
        if not len(rows):
            return holders
        functions = self._pages.words(stacks[rows] + 2 * SLOT_SIZE)
        rows, functions = rows[_types(functions) == FUNCTION], functions[_types(functions) == FUNCTION]
        flags, _, _, bytecode = self._pages.records(functions + 8, 4)
        prototypes = np.where(flags >> 16 & 0xFF, 0, bytecode - PROTOTYPE_SIZE)
        steps = np.where(has_begun[rows], lua_tree.COROUTINES, lua_tree.PENDING_TIMERS)
        for row, prototype, step in zip(rows.tolist(), prototypes.tolist(), steps.tolist(), strict=True):
            if (prototype, step) not in self._groups and self.tree.room:
                [group] = self.tree.add(np.array([prototype]), np.array([lua_tree.MACHINE]), np.array([step]))
                self._groups[prototype, step] = group
            if group := self._groups.get((prototype, step)):
                holders[row] = group
                self.tree.entries[group] += 1
        return holders

    def _userdata(self, tickets: Words) -> None:
        addresses, holders = _addresses(tickets), _holders(tickets)
        header, _, flags, environments, lengths, metatables = self._pages.records(addresses - 8, 6)
        occupied, used = _block_sizes(header), 48 + (lengths & LOW_HALF)
        _check(_is_whole(USERDATA, flags, occupied, used))
        self._reach(_tagged(TABLE, environments), holders, lua_tree.ENVIRONMENT)
        self._reach(_tagged(TABLE, metatables), holders, lua_tree.METATABLE)
        (buffers,) = (flags >> 16 & 0xFF == _STRING_BUFFER).nonzero()
        if len(buffers):
            written, _, starts, owners, sources = self._pages.records(addresses[buffers] + 48, 5)
            # A buffer that was set to a string has no block of its own until it is written to.
            is_shared = owners & _COPY_ON_WRITE != 0
            sizes = self._part_sizes(starts, ~is_shared & (starts != 0))
            occupied[buffers] += sizes
            used[buffers] += (written - starts).clip(0, sizes)
            self._reach(self._with_types(sources[is_shared]), holders[buffers][is_shared])
        self._charge("userdata", holders, occupied, used)

    def _cdata(self, tickets: Words) -> None:
        addresses = _addresses(tickets)
        header, _, flags = self._pages.records(addresses - 8, 3)
        _check(flags >> 8 & 0xFF == CDATA)
        # One of variable length starts within its block. The word before it has that offset, and its length.
        is_variable = flags & _VARIABLE_LENGTH != 0
        occupied = self._part_sizes(addresses - (header & 0xFFFF), is_variable)
        occupied = np.where(is_variable, occupied, _block_sizes(header))
        _check(occupied > 16)
        c_types = self._pages.words(self.heap.c_types[0] + C_TYPE_SIZE * (flags >> 16 & 0xFFFF))
        lengths = np.where(is_variable, header, c_types) >> 32
        self._charge("cdata", _holders(tickets), occupied, 16 + lengths.clip(0, occupied))

    # Weak tables wait until all else is marked.

    def _set_weak_ones_aside(self, tables: _Tables, metatables: Words) -> _Tables:
        """Returns the same tables, of which the weak ones seem empty."""
        (rows,) = metatables.nonzero()
        rows = rows[self._pages.words(metatables[rows] + 8) & _HAS_NO_MODE == 0]
        unsure = metatables[rows].tolist()
        modes = {metatable: self.heap.weakness(metatable) for metatable in set(unsure)}
        if not any(modes.values()):
            return tables
        weakness = np.zeros_like(metatables)
        weakness[rows] = [modes[metatable] for metatable in unsure]
        self._weak_tables.append(tables._replace(weakness=weakness).only(weakness != 0))
        return tables._replace(
            slots=np.where(weakness, 0, tables.slots), node_counts=np.where(weakness, 0, tables.node_counts)
        )

    def _is_dead(self, values: Words, is_weak: Words, live: Marks) -> Mask:
        """Strings are values to Lua, so it never drops an entry because of one, even from a weak table."""
        is_dead: Mask = (is_weak != 0) & (values >= tagged(USERDATA, 0)) & (values < tagged(STRING, 0))
        is_dead[is_dead] = ~live.has(values[is_dead] & ADDRESS)
        return is_dead

    def _mark_weak_entries(self) -> None:
        """An entry that turns out to be live may hold the weak part of another, so we go on until nothing is new."""
        while self._weak_tables:
            tables = _Tables(*(np.concatenate(column) for column in zip(*self._weak_tables, strict=True)))
            objects = self.objects
            entries, used = self._reach_entries(tables, self.marks)
            self._mark_references()
            self._mark_bulk()
            if self.objects == objects:
                np.add.at(self.tree.used, tables.holders, used)
                self.used_by_type["table"] += int(used.sum())
                self._note_entries(tables, entries)
                return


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
        census = Census(LuaHeap(memory, machine), pages, marks_parts=marks_parts)
        if census.torn > torn_share * census.objects:
            require(luajit.activity_mark(memory, machine) != mark, "an object wherever Lua refers to one")
        censuses.append(census)
    return censuses
