"""Where memory is taken and given back: the heap, pools, zones and mappings."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial
from operator import attrgetter

from proberlib.probe import ngx_pool, procfs
from proberlib.probe.memory import PAGE_SIZE
from proberlib.probe.symbols import function_at
from proberlib.trace.ledger import Ledger, Taking
from proberlib.trace.objects import Object
from proberlib.trace.tracee import OnReturn, Thread, Tracee

HEAP_BLOCK, POOL_ALLOCATION = "heap block", "pool allocation"
# The sizes of ngx_pool_large_t and ngx_pool_cleanup_t.
_LARGE_LINK, _CLEANUP = 16, 24


def _rounded(size: int, unit: int) -> int:
    return size + -size % unit


class HeapBlocks(Ledger):
    gauges = ("heap_chunks", "heap_bytes")

    def attach(self, process: Tracee) -> None:
        process.hook_malloc(
            {
                "malloc": lambda thread: self._allocate(thread, thread.registers.argument(0)),
                "calloc": self._allocate_array,
                **dict.fromkeys(("memalign", "aligned_alloc"), self._allocate_aligned),
                "posix_memalign": self._allocate_into,
                "realloc": self._reallocate,
                "free": lambda thread: self.give_back(thread, thread.registers.argument(0)),
            }
        )

    def _allocate(self, thread: Thread, size: int) -> OnReturn:
        # glibc adds a header, rounds up, and has a smallest size.
        moves = {"heap_chunks": 1, "heap_bytes": max(32, _rounded(size + 8, 16))}
        return self.enter_at_result(self.taking(thread, HEAP_BLOCK, 0, moves, size))

    def _allocate_array(self, thread: Thread) -> OnReturn:
        return self._allocate(thread, thread.registers.argument(0) * thread.registers.argument(1))

    def _allocate_aligned(self, thread: Thread) -> OnReturn:
        return self._allocate(thread, thread.registers.argument(1))

    def _allocate_into(self, thread: Thread) -> OnReturn:
        pointer = thread.registers.argument(0)
        enter = self._allocate(thread, thread.registers.argument(2))

        def returned(error: int) -> None:
            if not error & 0xFFFFFFFF:
                enter(thread.process.memory.word(pointer))

        return returned

    def _reallocate(self, thread: Thread) -> OnReturn:
        # The old block is dropped now, since another thread may be given the old address before this call returns.
        old = self.held[thread.process.pid].pop(thread.registers.argument(0), None)
        size = thread.registers.argument(1)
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
        """By pid and pool, the keys in `held` of all that was allocated from that pool."""
        self._cycle: dict[int, int] = {}

    def attach(self, process: Tracee) -> None:
        self._cycle[process.pid] = process.objects.nginx.addresses("ngx_cycle")["ngx_cycle"]
        process.hook_nginx(
            {
                **dict.fromkeys(("ngx_palloc", "ngx_pcalloc", "ngx_pmemalign"), partial(self._allocate, alignment=8)),
                "ngx_pnalloc": partial(self._allocate, alignment=1),
                "ngx_pool_cleanup_add": self._add_cleanup,
                "ngx_pfree": lambda thread: self.give_back(thread, thread.registers.argument(1)),
                **dict.fromkeys(("ngx_destroy_pool", "ngx_reset_pool"), self._empty),
            }
        )

    def _allocate(self, thread: Thread, alignment: int) -> OnReturn | None:
        pool, size = thread.registers.argument(0), thread.registers.argument(1)
        memory = thread.process.memory
        if _counts_for_itself(thread.process.objects.nginx, thread.registers.return_address(memory)):
            return None
        if size <= memory.word(pool + ngx_pool.MAX):
            self._enter(self.taking(thread, POOL_ALLOCATION, pool, {"used": _rounded(size, alignment)}, size), object())
            return None
        # Only a large allocation can be given back by itself, so only its address is needed.
        return partial(self._enter, self.taking(thread, POOL_ALLOCATION, pool, {"large": 1, "used": _LARGE_LINK}, size))

    def _add_cleanup(self, thread: Thread) -> None:
        moves = {"cleanup": 1, "used": _CLEANUP + _rounded(thread.registers.argument(1), 8)}
        self._enter(self.taking(thread, "cleanup handler", thread.registers.argument(0), moves), object())

    def _enter(self, taking: Taking, key: object) -> None:
        self.enter(taking, key)
        self._keys[taking.process.pid, taking.handle].append(key)

    def _empty(self, thread: Thread) -> None:
        pool = thread.registers.argument(0)
        held = self.held[thread.process.pid]
        for key in self._keys.pop((thread.process.pid, pool), ()):
            # The address of a large allocation that was freed may by now be another pool's.
            if key in held and held[key].handle == pool:
                del held[key]

    def is_still_held(self, taking: Taking) -> bool:
        # Only now do we know whether its pool is the cycle's, since a reload fills the new pool before using it.
        if not taking.detail:
            memory = taking.process.memory
            if taking.handle == memory.word(memory.word(self._cycle[taking.process.pid]) + 8):
                taking.detail = "the cycle pool"
                taking.moves = {f"cycle_{name}": amount for name, amount in taking.moves.items()}
            else:
                taking.detail = "a pool that lives on"
                taking.moves = {"pool_bytes": taking.moves["used"]}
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
        size = thread.registers.argument(1)
        # The slab allocator rounds up to a power of two, and from half a page on to whole pages.
        slot = max(8, 1 << (size - 1).bit_length())
        if size > PAGE_SIZE // 2:
            slot = _rounded(size, PAGE_SIZE)
        return self.enter_at_result(self.taking(thread, "slab slot", 0, {"shm_bytes": slot}, size))

    def _free(self, thread: Thread) -> None:
        for held in self.held.values():
            held.pop(thread.registers.argument(1), None)

    def ended(self, process: Tracee) -> None: ...


class Mappings(Ledger):
    gauges = ("mapped_kb", "mapped_other_kb")

    def attach(self, process: Tracee) -> None:
        process.stops_at_system_calls = True

    def left_system_call(self, thread: Thread) -> None:
        registers = thread.registers
        name = registers.successful_system_call()
        if name in ("munmap", "mremap"):
            start = registers.system_call_argument(0)
            end = start + registers.system_call_argument(1)
            held = self.held[thread.process.pid]
            # A mapping that was only trimmed, as to align it, is still there.
            for address in [key for key, one in held.items() if start <= one.handle <= end - (one.size or 0)]:
                del held[address]
        if name in ("mmap", "mremap"):
            size = registers.system_call_argument(1 if name == "mmap" else 2)
            self.enter(self.taking(thread, "mapping", registers.result, {}, size))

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
