"""The account of one process. Each step names some stretches of its memory, and the next gets only what is left."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from proberlib.accounting import heap_parts, holders, regions, shared_dicts, structures
from proberlib.accounting.held_heap import HeldHeap
from proberlib.accounting.holders import Holder
from proberlib.accounting.pages import ProcessPages
from proberlib.accounting.parts import MemoryPart, PartKind, ProcessAccount
from proberlib.accounting.structures import Clients
from proberlib.accounting.variables import file_name, static_variables
from proberlib.probe import cycle, spans
from proberlib.probe.allocators import lua_holders, luajit
from proberlib.probe.evidence import counted, in_words, left_behind
from proberlib.probe.memory import Memory, Unreadable
from proberlib.probe.procfs import Mapping
from proberlib.probe.readers import zones
from proberlib.probe.sections import Process
from proberlib.probe.snapshot import ProcessSnapshot
from proberlib.probe.spans import Span
from proberlib.text import format_size

_LUA_MODULES = ("ngx_http_lua_module", "ngx_stream_lua_module")
# Reading a page brings it back from swap. This much does a machine that is short of memory no harm.
_HARMLESS_SWAP = 32 << 20
_ANONYMOUS = "anonymous mappings"


def account_of(memory: Memory, *, show_contents: bool, read_swap: bool = False) -> ProcessAccount:
    """Raises Unreadable if this is no nginx that we know, and procfs.Gone."""
    return _Accountant(memory, show_contents).account(read_swap)


class _Accountant:
    def __init__(self, memory: Memory, show_contents: bool) -> None:
        self._memory, self._show_contents = memory, show_contents
        self._cycle = cycle.locate(memory)
        self._pages = ProcessPages(memory)
        self._parts: list[MemoryPart] = []
        self._remarks: list[str] = []
        self._named: list[Span] = []

    def account(self, read_swap: bool) -> ProcessAccount:
        process = Process(self._memory.pid, "contents" if self._show_contents else "inventory")
        process.raw_memory = self._memory
        role = process.read(()).role
        counts = self._pages.counts.values()
        if swapped := sum(one.swapped for one in counts):
            self._remarks.append(f"Another {format_size(swapped)} was in swap, and is not counted.")

        if swapped > _HARMLESS_SWAP and not read_swap:
            self._remarks.append("Reading its heaps would bring that back. If there is room for it, pass --read-swap.")
            clients, rest = Clients([], [], [], []), f"its heaps, which were not read, and {_ANONYMOUS}"
        else:
            lua = self._name_lua()
            if main := regions.main_heap(self._memory, self._cycle.pool):
                clients, rest = self._name_heap(main, lua), _ANONYMOUS
            else:
                clients = self._name_pools()
                rest = f"the rest of the heap of {regions.other_allocator(self._memory)}, and {_ANONYMOUS}"
        self._name_zones()
        self._name_the_rest(rest)
        return ProcessAccount(
            self._memory.pid,
            role,
            self._pages.resident,
            list(_with_counts(_merged(self._parts), clients)),
            sum(one.shared for one in counts) if counts else None,
            _kept_by(process) if role == "retiring" else (),
            self._remarks,
        )

    def _take(self, wanted: Iterable[Span]) -> int:
        """The resident bytes of as much of them as has no name yet."""
        fresh = list(spans.without(wanted, self._named))
        self._named += fresh
        return self._pages.resident_in(fresh)

    def _name_lua(self) -> list[Span]:
        heap: list[Span] = []
        try:
            heap = luajit.heap_spans(self._memory)
            held = lua_holders.holders(self._memory, heap, show_contents=self._show_contents)
        except Unreadable as error:
            self._remarks.append(f"Lua's objects were not read: {error}.")
            self._parts.append(MemoryPart(PartKind.LUA, "Lua's heap", self._take(heap)))
            return heap
        left = self._take(heap)
        # Part of an object may be in swap, or never have been written. We do not know of which.
        share = min(1.0, left / max(1, sum(part.bytes for part in held.parts)))
        for part in held.parts:
            self._parts.append(MemoryPart(PartKind.LUA, part.name, int(part.bytes * share), part.count, "entry"))
            left -= self._parts[-1].bytes
        self._parts.append(MemoryPart(PartKind.FREE, "garbage and free space in Lua's heap", left))
        if held.torn:
            objects = counted(held.torn, "Lua object")
            self._remarks.append(f"{objects} changed while being read. What only they hold is counted as garbage.")
        return heap

    def _name_heap(self, main: regions.Region, lua: Sequence[Span]) -> Clients:
        heap = HeldHeap(self._pages, self._cycle, main, lua)
        self._named += [region.span for region in heap.table.regions]
        self._parts += heap_parts.parts_of(heap, show_contents=self._show_contents)
        if not heap.is_traced:
            self._remarks.append("The heap has too many pointers to trace in bounded memory, so it is told by size.")
        return heap.clients

    def _name_pools(self) -> Clients:
        """As much of the heap as can be found without knowing the allocator."""
        clients = structures.clients_of(self._memory, self._cycle)
        of_cycle = structures.pool_at(self._memory, self._cycle.pool)
        found: dict[Holder, Sequence[Span]] = {
            holders.CYCLE_POOL: of_cycle.blocks if of_cycle else [],
            holders.SLOTS: clients.arrays,
            holders.CONNECTION_POOLS: [block for pool in clients.connection_pools for block in pool.blocks],
            holders.REQUEST_POOLS: [block for pool in clients.request_pools for block in pool.blocks],
        }
        for holder, blocks in found.items():
            self._parts.append(MemoryPart(holder.kind, holder.name, self._take(spans.joined(blocks))))
        self._remarks.append(
            f"The heap belongs to {regions.other_allocator(self._memory)}, whose blocks cannot be listed. So nothing "
            "in it is told apart as held, lost or free, and the pools are counted without their large allocations."
        )
        return clients

    def _name_zones(self) -> None:
        memory = self._memory
        modules = structures.modules_of(memory, self._cycle)
        owners = {module.address: module.name for module in modules}
        for name, address, size, _, tag in zones.all_zones(memory, self._cycle.zone_list):
            span, fill, contents = Span(address, address + size), f"of {format_size(size)}", []
            # Another worker may be changing it.
            with suppress(Unreadable):
                if slab := zones.read_slab(memory, address, size):
                    fill = f"with {format_size(slab.bytes_used)} of {format_size(size)} in use"
            with suppress(Unreadable):
                if self._show_contents and owners.get(tag) in _LUA_MODULES:
                    contents = shared_dicts.key_prefixes(self._pages, span)
            self._parts.append(MemoryPart(PartKind.ZONE, f'"{name}" {fill}', self._take([span]), contents=contents))

    def _name_the_rest(self, anonymous: str) -> None:
        """`anonymous` is the name for the private memory that is left."""
        memory = self._memory
        for path, span in static_variables(memory):
            self._parts.append(MemoryPart(PartKind.OTHER, f"static variables of {file_name(path)}", self._take([span])))
        self._parts.append(MemoryPart(PartKind.OTHER, "stacks", self._take(regions.stacks(memory))))
        programs = {mapping.path for mapping in memory.mappings if "x" in mapping.permissions}
        by_name: dict[Holder, list[Span]] = {}
        for mapping in memory.mappings:
            by_name.setdefault(_name_of(mapping, programs, anonymous), []).append(Span(mapping.start, mapping.end))
        for (kind, name), mapped in by_name.items():
            self._parts.append(MemoryPart(kind, name, self._take(mapped)))
        self._parts.append(MemoryPart(PartKind.OTHER, anonymous, self._pages.unplaced))


def _name_of(mapping: Mapping, programs: set[str], anonymous: str) -> Holder:
    if mapping.path.startswith("/") and not mapping.is_anonymous:
        if mapping.path in programs or ".so" in file_name(mapping.path):
            return Holder(PartKind.CODE, file_name(mapping.path))
        return Holder(PartKind.OTHER, f"mapped from {mapping.path}")
    if "x" in mapping.permissions and mapping.path != "[vdso]":
        return Holder(PartKind.CODE, "compiled at run time, as by LuaJIT or PCRE")
    if mapping.permissions.endswith("s"):
        return Holder(PartKind.OTHER, "shared memory that is no zone")
    return Holder(PartKind.OTHER, anonymous)


def _with_counts(parts: Iterable[MemoryPart], clients: Clients) -> Iterator[MemoryPart]:
    counts = {
        holders.CONNECTION_POOLS: (len(clients.connection_pools), "connection"),
        holders.REQUEST_POOLS: (len(clients.request_pools), "request"),
    }
    for part in parts:
        count, unit = counts.get(Holder(part.kind, part.name), (part.count, part.unit))
        yield part._replace(count=count, unit=unit)


def _merged(parts: Iterable[MemoryPart]) -> list[MemoryPart]:
    """One for each name, the largest first. A zone is listed even if this process has never touched it."""
    by_name: dict[tuple[PartKind, str], MemoryPart] = {}
    for part in parts:
        if earlier := by_name.get((part.kind, part.name)):
            part = earlier._replace(bytes=earlier.bytes + part.bytes, count=earlier.count + part.count)
        by_name[part.kind, part.name] = part
    listed = [part for part in by_name.values() if part.bytes or part.kind is PartKind.ZONE]
    return sorted(listed, key=lambda part: (-part.bytes, part.name))


def _kept_by(process: Process) -> list[str]:
    held: ProcessSnapshot = process.read({"connections", "timers"})
    return in_words(left_behind([], [held], ["connections_used", "timers"]))
