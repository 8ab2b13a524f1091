"""Where memory is taken and given back: the heap, pools, zones and mappings."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial
from operator import attrgetter

from proberlib.probe import procfs
from proberlib.probe.memory import PAGE_SIZE
from proberlib.probe.symbols import function_at
from proberlib.trace import system_calls
from proberlib.trace.ledger import Ledger, Taking
from proberlib.trace.objects import Object
from proberlib.trace.tracee import OnReturn, Thread, Tracee

HEAP_BLOCK, POOL_ALLOCATION = "heap block", "pool allocation"
_POOL_MAX = 32
_LARGE_LINK, _CLEANUP = 16, 24


def _rounded(size: int, unit: int) -> int:
    return size + -size % unit


class HeapBlocks(Ledger):
    gauges = ("heap_chunks", "heap_bytes")

    def attach(self, process: Tracee) -> None:
        process.hook_malloc(
            {
                "malloc": lambda thread: self._allocate(thread, thread.registers.rdi),
                "calloc": lambda thread: self._allocate(thread, thread.registers.rdi * thread.registers.rsi),
                **dict.fromkeys(("memalign", "aligned_alloc"), lambda one: self._allocate(one, one.registers.rsi)),
                "posix_memalign": self._allocate_into,
                "realloc": self._reallocate,
                "free": lambda thread: self.give_back(thread, thread.registers.rdi),
            }
        )

    def _allocate(self, thread: Thread, size: int) -> OnReturn:
        # glibc adds a header, rounds up, and has a smallest size.
        moves = {"heap_chunks": 1, "heap_bytes": max(32, _rounded(size + 8, 16))}
        return self.enter_at_result(self.taking(thread, HEAP_BLOCK, 0, moves, size))

    def _allocate_into(self, thread: Thread) -> OnReturn:
        returned, pointer = self._allocate(thread, thread.registers.rdx), thread.registers.rdi
        return lambda error: error & 0xFFFFFFFF or returned(thread.process.memory.word(pointer))

    def _reallocate(self, thread: Thread) -> OnReturn:
        # At once, since another thread may be given the old address before this call returns.
        old = self.held[thread.process.pid].pop(thread.registers.rdi, None)
        size = thread.registers.rsi
        enter = self._allocate(thread, size)

        def returned(address: int) -> None:
            enter(address)
            if old and size and not address:
                self.enter(old)

        return returned


class Pools(Ledger):
    """Any pool that outlives the operations, with its cleanup handlers."""

    gauges = ("cycle_cleanup", "cycle_large", "cycle_used", "pool_bytes")

    def __init__(self) -> None:
        super().__init__()
        self._keys: defaultdict[tuple[int, int], list[object]] = defaultdict(list)
        self._cycle: dict[int, int] = {}

    def attach(self, process: Tracee) -> None:
        self._cycle[process.pid] = process.objects.nginx.addresses("ngx_cycle")["ngx_cycle"]
        process.hook_nginx(
            {
                **dict.fromkeys(("ngx_palloc", "ngx_pcalloc", "ngx_pmemalign"), partial(self._allocate, alignment=8)),
                "ngx_pnalloc": partial(self._allocate, alignment=1),
                "ngx_pool_cleanup_add": self._add_cleanup,
                "ngx_pfree": lambda thread: self.give_back(thread, thread.registers.rsi),
                **dict.fromkeys(("ngx_destroy_pool", "ngx_reset_pool"), self._empty),
            }
        )

    def _allocate(self, thread: Thread, alignment: int) -> OnReturn | None:
        pool, size, memory = thread.registers.rdi, thread.registers.rsi, thread.process.memory
        if _counts_for_itself(thread.process.objects.nginx, memory.word(thread.registers.rsp)):
            return None
        if size <= memory.word(pool + _POOL_MAX):
            self._enter(self.taking(thread, POOL_ALLOCATION, pool, {"used": _rounded(size, alignment)}, size), object())
            return None
        # Only a large allocation can be given back by itself, so only its address is needed.
        return partial(self._enter, self.taking(thread, POOL_ALLOCATION, pool, {"large": 1, "used": _LARGE_LINK}, size))

    def _add_cleanup(self, thread: Thread) -> None:
        moves = {"cleanup": 1, "used": _CLEANUP + _rounded(thread.registers.rsi, 8)}
        self._enter(self.taking(thread, "cleanup handler", thread.registers.rdi, moves), object())

    def _enter(self, taking: Taking, key: object) -> None:
        self.enter(taking, key)
        self._keys[taking.process.pid, taking.handle].append(key)

    def _empty(self, thread: Thread) -> None:
        pool, held = thread.registers.rdi, self.held[thread.process.pid]
        for key in self._keys.pop((thread.process.pid, pool), ()):
            # The address of a large allocation that was freed may by now be another pool's.
            if key in held and held[key].handle == pool:
                del held[key]

    def is_still_held(self, taking: Taking) -> bool:
        # Which pool is the cycle's is known only now: a reload fills the new one before it takes over.
        if not taking.detail:
            memory = taking.process.memory
            is_cycles = taking.handle == memory.word(memory.word(self._cycle[taking.process.pid]) + 8)
            taking.detail = "the cycle pool" if is_cycles else "a pool that lives on"
            in_cycle = {f"cycle_{name}": amount for name, amount in taking.moves.items()}
            taking.moves = in_cycle if is_cycles else {"pool_bytes": taking.moves["used"]}
        return True


@lru_cache(maxsize=4096)
def _counts_for_itself(nginx: Object, caller: int) -> bool:
    """Whether the caller has a hook of its own. Some builds inline its call to ngx_palloc, and some do not."""
    return function_at(nginx.path, caller - nginx.start) in ("ngx_pcalloc", "ngx_pool_cleanup_add")


class Zones(Ledger):
    """One worker may free what another took, and what a dead worker took stays taken."""

    gauges = ("shm_bytes",)

    def attach(self, process: Tracee) -> None:
        process.hook_nginx({"ngx_slab_alloc_locked": self._allocate, "ngx_slab_free_locked": self._free})

    def _allocate(self, thread: Thread) -> OnReturn:
        size = thread.registers.rsi
        slot = _rounded(size, PAGE_SIZE) if size > PAGE_SIZE // 2 else max(8, 1 << (size - 1).bit_length())
        return self.enter_at_result(self.taking(thread, "slab slot", 0, {"shm_bytes": slot}, size))

    def _free(self, thread: Thread) -> None:
        for held in self.held.values():
            held.pop(thread.registers.rsi, None)

    def ended(self, process: Tracee) -> None: ...


class Mappings(Ledger):
    gauges = ("mapped_kb", "mapped_other_kb")

    def attach(self, process: Tracee) -> None:
        process.stops_at_system_calls = True

    def left_system_call(self, thread: Thread) -> None:
        registers, name = thread.registers, system_calls.succeeded(thread)
        if name in ("munmap", "mremap"):
            start, held = registers.rdi, self.held[thread.process.pid]
            # A mapping that was only trimmed, as to align it, is still there.
            for address in [a for a, t in held.items() if start <= t.handle <= start + registers.rsi - (t.size or 0)]:
                del held[address]
        if name in ("mmap", "mremap"):
            size = registers.rsi if name == "mmap" else registers.rdx
            self.enter(self.taking(thread, "mapping", registers.rax, {}, size))

    def survivors(self) -> Iterator[Taking]:
        """Which gauge counts a mapping depends on its protection, which may have changed since it was made."""
        for pid, held in self.held.items():
            with suppress(procfs.Gone):
                mappings = procfs.mappings(pid) if held else []
                for taking in held.values():
                    _weigh(taking, mappings)
                    yield taking


def _weigh(taking: Taking, mappings: list[procfs.Mapping]) -> None:
    start, end = taking.handle, taking.handle + _rounded(taking.size or 0, PAGE_SIZE)
    taking.moves = moves = Counter[str]()
    for mapping in mappings[bisect_right(mappings, start, key=attrgetter("end")) :]:
        if mapping.start >= end:
            break
        gauge = "mapped_kb" if not mapping.path and "w" in mapping.permissions else "mapped_other_kb"
        moves[gauge] += (min(end, mapping.end) - max(start, mapping.start)) >> 10
        taking.detail = mapping.path
