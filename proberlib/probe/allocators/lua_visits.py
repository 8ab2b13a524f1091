"""Visits many Lua objects at once: checks them, counts their bytes, and reaches what they refer to.

Each visit reads from the header of an object's block in the allocator on, and gives one name to each word. The layouts
are those of lj_obj.h and lj_alloc.c.
"""

from __future__ import annotations

import struct
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from proberlib.probe.allocators import lua_tree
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
from proberlib.probe.allocators.lua_worklist import (
    Worklist,
    addresses_of,
    as_tickets,
    holders_of,
    kinds_of,
    types_of,
    with_tag,
)
from proberlib.probe.checkpoints import checkpoint

# The first stage goes through no table with more room than this.
_WIDEST = 4096
# A table with this much room is checked again after its entries were read.
_SLOW_TO_READ = 2048
_PARTS = struct.Struct("16xq16xq8xq")  # of a table: its array, its nodes, and the end of its free nodes
_IN_USE = 2
_STRING_BUFFER, _COPY_ON_WRITE = 3, 2
_VARIABLE_LENGTH = 0x80
# Set in a metatable once LuaJIT has found that it has no `__mode`.
_HAS_NO_MODE = 8 << 16


class _Torn(Exception):
    """Raised by a visit before it has counted anything."""

    def __init__(self, is_whole: Mask) -> None:
        self.is_whole = is_whole


class LuaTables(NamedTuple):
    """Each member has one element for each table."""

    addresses: Words
    holders: Words
    arrays: Words
    slots: Words
    nodes: Words
    node_counts: Words
    weakness: Words

    def only(self, chosen: Mask) -> LuaTables:
        return LuaTables(*(member[chosen] for member in self))


def _block_sizes(headers: Words) -> Words:
    """By the word before each block. 0 for one that is free, or is no block."""
    return np.where(headers & (-1 << 36 | 4 | _IN_USE) == _IN_USE, headers & -8, 0)


def _is_whole(kind: int, flags: Words, block_sizes: Words, needed: Words | int) -> Mask:
    is_whole: Mask = (flags >> 8 & 0xFF == kind) & (block_sizes > needed)
    return is_whole


def _check(is_whole: Mask) -> None:
    if np.count_nonzero(is_whole) < len(is_whole):
        raise _Torn(is_whole)


class LuaVisitor:
    def __init__(self, heap: LuaHeap, pages: Pages, work: Worklist, *, marks_parts: bool) -> None:
        self.heap = heap
        self.tree = work.tree
        self.marks = work.marks
        self.constants = Marks(pages.places)
        """The strings that stand in the text of a live function."""
        self.used_by_type = Counter({"FFI type": C_TYPE_SIZE * heap.c_types[1]})
        self.objects = 0
        self.passed_kinds: set[int] = set()
        self.weak_tables: list[LuaTables] = []
        """Their entries are left for the end."""
        self._pages = pages
        self._work = work
        self._marks_parts = marks_parts
        self._refilled: set[int] = set()
        self._groups: dict[tuple[int, int], int] = {}

    def visit(self, tickets: Words) -> None:
        checkpoint()
        kinds = kinds_of(tickets)
        for kind in np.bincount(kinds).nonzero()[0].tolist():
            chosen = tickets[kinds == kind]
            if kind not in _VISITORS:
                self._work.failed.append(chosen)
                continue
            while len(chosen):
                try:
                    _VISITORS[kind](self, chosen)
                    self.passed_kinds.add(kind)
                    break
                except _Torn as error:
                    self._work.failed.append(chosen[~error.is_whole])
                    chosen = chosen[error.is_whole]
        self._work.mark_references()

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
        return with_tag(self._pages.words(addresses + 8) >> 8 & 0xFF, addresses)

    def _strings(self, tickets: Words) -> None:
        header, _, flags, sizes = self._pages.records(addresses_of(tickets) - 8, 4)
        lengths = sizes >> 32 & LOW_HALF
        # The empty string is a member of the machine's state, and has no block.
        is_empty = lengths == 0
        occupied = np.where(is_empty, 0, _block_sizes(header))
        _check(_is_whole(STRING, flags, occupied, np.where(is_empty, -1, 24 + lengths)))
        self._charge("string", holders_of(tickets), occupied, 25 + lengths)

    def _tables(self, tickets: Words) -> None:
        addresses, holders = addresses_of(tickets), holders_of(tickets)
        header, _, flags, arrays, _, metatables, nodes, sizes, free_tops = self._pages.records(addresses - 8, 9)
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

        if self._work.is_naming and len(wide := self._too_wide(slots + node_counts)):
            self._work.wait(tickets[wide])
            if len(wide) < len(tickets):
                self._tables(np.delete(tickets, wide))
            return
        tables = LuaTables(addresses, holders, arrays, slots, nodes, node_counts, np.zeros_like(slots))
        if np.count_nonzero(metatables):
            self._work.reach(with_tag(TABLE, metatables), holders, lua_tree.METATABLE)
            tables = self._set_weak_ones_aside(tables, metatables)
        entries, used = self.reach_entries(tables, self.marks)
        if len(resized := self._resized(tables, free_tops)):
            self._work.failed.append(tickets[resized])
            occupied[resized], used[resized] = 0, -64
        self._charge("table", holders, occupied, 64 + used)
        self.note_entries(tables, entries)

    def _too_wide(self, widths: Words) -> Words:
        """The tables that the first stage leaves closed. Each level may use a third of the holders that are left."""
        narrowest_first = widths.argsort(kind="stable")
        widths = widths[narrowest_first]
        return np.asarray(narrowest_first[(widths > _WIDEST) | (widths.cumsum() > self.tree.room // 3)])

    def _resized(self, tables: LuaTables, free_tops: Words) -> list[int]:
        """A large table takes long enough to read that its entries may have moved meanwhile.

        Or they were being moved into its new nodes as we began. Then many free nodes have been taken since.
        """
        rows = []
        for row in (tables.slots + tables.node_counts >= _SLOW_TO_READ).nonzero()[0].tolist():
            address = tables.addresses.item(row)
            array, nodes, free_top = _PARTS.unpack(self.heap.read(address, _PARTS.size))
            taken = (free_tops[row] - free_top) // NODE_SIZE
            if array != tables.arrays[row] or nodes != tables.nodes[row]:
                rows.append(row)
            elif taken > tables.node_counts[row] // 16 and address not in self._refilled:
                # A table that is always so busy is read again only once.
                self._refilled.add(address)
                rows.append(row)
        return rows

    def _entries(self, tables: LuaTables) -> Iterator[tuple[Words, Words, Words, int]]:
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

    def reach_entries(self, tables: LuaTables, live_keys: Marks | None) -> tuple[Words, Words]:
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
                is_key_held = (tables.weakness[rows] & WEAK_KEYS == 0) | (types_of(keys) == STRING)
            counts = np.bincount(rows, minlength=len(entries))
            entries += counts
            used += size * counts
            holders = tables.holders[rows]
            self._work.reach(values, holders, keys)
            if size == NODE_SIZE:
                self._work.reach(keys[is_key_held], holders[is_key_held])
        return entries, used

    def note_entries(self, tables: LuaTables, entries: Words) -> None:
        is_holder = self.tree.values[tables.holders] & ADDRESS == tables.addresses
        self.tree.entries[tables.holders[is_holder]] = entries[is_holder]

    def _functions(self, tickets: Words) -> None:
        addresses, holders = addresses_of(tickets), holders_of(tickets)
        header, _, flags, environments, _, bytecode = self._pages.records(addresses - 8, 6)
        occupied, counts = _block_sizes(header), flags >> 24 & 0xFF
        _check(_is_whole(FUNCTION, flags, occupied, 40 + 8 * counts))
        self._charge("function", holders, occupied, 40 + 8 * counts)
        is_lua = flags >> 16 & 0xFF == 0
        self._work.reach(with_tag(TABLE, environments), holders, lua_tree.ENVIRONMENT)
        self._work.reach(with_tag(PROTOTYPE, bytecode[is_lua] - PROTOTYPE_SIZE), holders[is_lua])
        # A function in C holds its upvalues' values. One in Lua points to upvalues that it may share with others.
        firsts = addresses + np.where(is_lua, 40, 48)
        for rows, indices in pieces(counts):
            words = self._pages.words(firsts[rows] + 8 * indices)
            (shared,) = is_lua[rows].nonzero()
            new = shared[self.marks.add(words[shared] & ADDRESS)]
            held = self._held_by_upvalues(words[new], holders[rows[new]])
            words[shared] = NIL
            words[new] = held
            self._work.reach(words, holders[rows], with_tag(UPVALUE, indices))

    def _held_by_upvalues(self, addresses: Words, holders: Words) -> Words:
        header, _, flags, _, _, slots = self._pages.records(addresses - 8, 6)
        occupied = _block_sizes(header)
        is_whole = _is_whole(UPVALUE, flags, occupied, 40)
        if np.count_nonzero(is_whole) < len(is_whole):
            self._work.failed.append(as_tickets(with_tag(UPVALUE, addresses), holders)[~is_whole])
        if is_whole.any():
            self.passed_kinds.add(UPVALUE)
        self._charge("function", holders[is_whole], occupied[is_whole], 48)
        values = np.full(len(addresses), NIL)
        values[is_whole] = self._pages.words(slots[is_whole])
        return values

    def _upvalues(self, tickets: Words) -> None:
        """Only those that failed when they were read with their function."""
        addresses, holders = addresses_of(tickets), holders_of(tickets)
        header, _, flags = self._pages.records(addresses - 8, 3)
        _check(_is_whole(UPVALUE, flags, _block_sizes(header), 40))
        self._work.reach(self._held_by_upvalues(addresses, holders), holders)

    def _prototypes(self, tickets: Words) -> None:
        holders = holders_of(tickets)
        header, _, flags, _, _, ends, _, counts, sizes, names = self._pages.records(addresses_of(tickets) - 8, 10)
        occupied, counts, sizes = _block_sizes(header), counts & LOW_HALF, sizes & LOW_HALF
        _check(_is_whole(PROTOTYPE, flags, occupied, sizes) & (8 * counts < sizes))
        self._charge("function", holders, occupied, sizes)
        self._work.reach(with_tag(STRING, names), holders)
        for rows, indices in pieces(counts):
            constants = self._with_types(self._pages.words(ends[rows] - 8 - 8 * indices))
            self.constants.add(constants & ADDRESS)
            self._work.reach(constants, holders[rows])

    def _threads(self, tickets: Words) -> None:
        fields = self._pages.records(addresses_of(tickets) - 8, 12)
        header, _, flags, _, _, _, tops, _, stacks, _, environments, c_frames = fields
        occupied, depths = _block_sizes(header), (tops - stacks) // SLOT_SIZE
        _check(_is_whole(THREAD, flags, occupied, 88))
        stack_bytes = self._part_sizes(stacks, stacks != 0)
        _check((depths >= 0) & (SLOT_SIZE * depths < stack_bytes))

        has_begun = (flags >> 24 & 0xFF != 0) | (c_frames != 0)
        holders = self._grouped(holders_of(tickets), stacks, depths, has_begun)
        self._charge("coroutine", holders, occupied + stack_bytes, 104 + SLOT_SIZE * depths)
        self._work.reach(with_tag(TABLE, environments), holders, lua_tree.ENVIRONMENT)
        for rows, indices in pieces(depths):
            self._work.reach(self._pages.words(stacks[rows] + SLOT_SIZE * indices), holders[rows], lua_tree.STACK)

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
        rows, functions = rows[types_of(functions) == FUNCTION], functions[types_of(functions) == FUNCTION]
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
        addresses, holders = addresses_of(tickets), holders_of(tickets)
        header, _, flags, environments, lengths, metatables = self._pages.records(addresses - 8, 6)
        occupied, used = _block_sizes(header), 48 + (lengths & LOW_HALF)
        _check(_is_whole(USERDATA, flags, occupied, used))
        self._work.reach(with_tag(TABLE, environments), holders, lua_tree.ENVIRONMENT)
        self._work.reach(with_tag(TABLE, metatables), holders, lua_tree.METATABLE)
        (buffers,) = (flags >> 16 & 0xFF == _STRING_BUFFER).nonzero()
        if len(buffers):
            written, _, starts, owners, sources = self._pages.records(addresses[buffers] + 48, 5)
            # A buffer that was set to a string has no block of its own until it is written to.
            is_shared = owners & _COPY_ON_WRITE != 0
            sizes = self._part_sizes(starts, ~is_shared & (starts != 0))
            occupied[buffers] += sizes
            used[buffers] += (written - starts).clip(0, sizes)
            self._work.reach(self._with_types(sources[is_shared]), holders[buffers][is_shared])
        self._charge("userdata", holders, occupied, used)

    def _cdata(self, tickets: Words) -> None:
        addresses = addresses_of(tickets)
        header, _, flags = self._pages.records(addresses - 8, 3)
        _check(flags >> 8 & 0xFF == CDATA)
        # One of variable length starts within its block. The word before it has that offset, and its length.
        is_variable = flags & _VARIABLE_LENGTH != 0
        occupied = self._part_sizes(addresses - (header & 0xFFFF), is_variable)
        occupied = np.where(is_variable, occupied, _block_sizes(header))
        _check(occupied > 16)
        c_types = self._pages.words(self.heap.c_types[0] + C_TYPE_SIZE * (flags >> 16 & 0xFFFF))
        lengths = np.where(is_variable, header, c_types) >> 32
        self._charge("cdata", holders_of(tickets), occupied, 16 + lengths.clip(0, occupied))

    def _set_weak_ones_aside(self, tables: LuaTables, metatables: Words) -> LuaTables:
        """Returns the same tables, of which the weak ones seem empty."""
        (rows,) = metatables.nonzero()
        rows = rows[self._pages.words(metatables[rows] + 8) & _HAS_NO_MODE == 0]
        unsure = metatables[rows].tolist()
        modes = {metatable: self.heap.weakness(metatable) for metatable in set(unsure)}
        if not any(modes.values()):
            return tables
        weakness = np.zeros_like(metatables)
        weakness[rows] = [modes[metatable] for metatable in unsure]
        self.weak_tables.append(tables._replace(weakness=weakness).only(weakness != 0))
        return tables._replace(
            slots=np.where(weakness, 0, tables.slots), node_counts=np.where(weakness, 0, tables.node_counts)
        )

    def _is_dead(self, values: Words, is_weak: Words, live: Marks) -> Mask:
        """Strings are values to Lua, so it never drops an entry because of one, even from a weak table."""
        is_dead: Mask = (is_weak != 0) & (values >= tagged(USERDATA, 0)) & (values < tagged(STRING, 0))
        is_dead[is_dead] = ~live.has(values[is_dead] & ADDRESS)
        return is_dead

    def has_values_of_dead_keys(self, tables: LuaTables) -> bool:
        for _, _, values, _ in self._entries(tables.only(tables.weakness == WEAK_KEYS)):
            if self._is_dead(values, np.ones_like(values), self.marks).any():
                return True
        return False


_VISITORS = {
    STRING: LuaVisitor._strings,
    UPVALUE: LuaVisitor._upvalues,
    THREAD: LuaVisitor._threads,
    PROTOTYPE: LuaVisitor._prototypes,
    FUNCTION: LuaVisitor._functions,
    CDATA: LuaVisitor._cdata,
    TABLE: LuaVisitor._tables,
    USERDATA: LuaVisitor._userdata,
}
