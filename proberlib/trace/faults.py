"""Finds the calls that can fail, and makes one of them fail as the real call would."""

from __future__ import annotations

import errno
import hashlib
import os
import struct
from collections.abc import Collection, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from itertools import takewhile
from pathlib import PurePath
from typing import NamedTuple

from proberlib.probe import procfs
from proberlib.probe.memory import PAGE_SIZE, Unreadable
from proberlib.trace.frames import describe, from_caller, function_of
from proberlib.trace.ledger import Ledger, Taking
from proberlib.trace.tracee import OnReturn, Thread, Tracee, Watcher
from proberlib.trace.unwind import Place

_IN_NGINX = "ngx_palloc", "ngx_pnalloc", "ngx_pcalloc", "ngx_pmemalign", "ngx_pool_cleanup_add", "ngx_slab_alloc_locked"
_IN_MALLOC = ("malloc", "calloc", "realloc", "memalign", "aligned_alloc", "posix_memalign")
_READS = ("read", "pread", "readv", "preadv", "recvfrom", "recvmsg", "getdents64")
_WRITES = ("write", "pwrite", "writev", "pwritev", "sendto", "sendmsg", "sendfile")
_ERRORS = {
    **dict.fromkeys(("open", "openat", "openat2", "creat", "socket", "socketpair", "pipe", "pipe2"), errno.EMFILE),
    **dict.fromkeys(("dup", "eventfd2", "epoll_create1", "memfd_create", "timerfd_create"), errno.EMFILE),
    **dict.fromkeys(("stat", "lstat", "fstat", "fstatat", "statx"), errno.EIO),
    **dict.fromkeys(("mkdir", "mkdirat", "rename"), errno.ENOSPC),
    "connect": errno.ECONNREFUSED,
    "mmap": errno.ENOMEM,
}
_LOADS_THE_CONF = "ngx_init_cycle"
# nginx ignores a failure to log, and by design it exits if a module fails to initialize.
_NEVER_FAILED_WITHIN = {"ngx_log_error_core", "ngx_init_modules", "ngx_worker_process_init", "ngx_worker_process_exit"}
# What lies beyond these differs between a first worker and one that replaced another.
_LOOPS = (_LOADS_THE_CONF, "ngx_process_events_and_timers")


class CallSite(NamedTuple):
    id: str
    """The same in every process that runs the same binaries."""
    call: str
    error: int
    places: tuple[Place, ...]
    """From the failing function outwards."""

    @property
    def failure(self) -> str:
        return f"{self.call.removesuffix('_locked')} failed with {errno.errorcode[self.error]}"

    def is_within(self, patterns: Collection[str]) -> bool:
        """With no patterns, whether a dynamic module is on its stack."""
        if not patterns:
            return any(place.object.kind == "module" for place in self.places)
        globs = [os.path.basename(pattern.rstrip("/")) for pattern in patterns]
        # A module that is built in is known by the start of its functions' names.
        globs += [glob.removesuffix("module") + "*" for glob in globs if glob.endswith("_module")]
        return any(fnmatchcase(name, glob) for name in self._names() for glob in globs)

    def _names(self) -> Iterator[str]:
        """Every name that a pattern may match. Those that need debug information come last, since they are slow."""
        for place in self.places:
            yield place.object.name
            if place.object.is_executable:
                yield "nginx"
        for frame in describe(self.places):
            yield frame.function or ""
            yield from PurePath(frame.file or "").parts[-3:]


def _id(call: str, places: tuple[Place, ...]) -> str:
    """Allocators call one another. Such calls share an id, and only the first, which is the outermost, is kept."""
    # A call in C is one site, whichever line of Lua led to it.
    in_c = [place for place in from_caller(places) if not place.object.is_script]
    own = list(takewhile(lambda place: function_of(place) not in _LOOPS, in_c))
    # The frames beyond the module are left out, since they depend on the timing of events.
    depth = max((at + 1 for at, place in enumerate(own) if place.object.kind == "module"), default=len(own))
    kind = "allocation" if call in _IN_NGINX + _IN_MALLOC else call
    text = " ".join([kind, *(f"{place.object.name}+{place.offset:x}" for place in own[:depth])])
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:10]


class CallSiteFinder(Watcher):
    """Lists the distinct stacks of the calls that can fail: in the workers, or as the master loads the conf."""

    def __init__(self, *, in_master: bool) -> None:
        self.sites: dict[str, CallSite] = {}
        self._in_master = in_master

    def attach(self, process: Tracee) -> None:
        if process.is_master == self._in_master:
            process.stops_at_system_calls = True
            process.hook_nginx({name: partial(self._allocating, call=name) for name in _IN_NGINX})
            process.hook_malloc({name: partial(self._allocating, call=name) for name in _IN_MALLOC})

    def _allocating(self, thread: Thread, call: str) -> None:
        # A realloc to size 0 frees the block, and cannot fail.
        if call != "realloc" or thread.registers.argument(1):
            self._add(call, errno.ENOMEM, thread.trail().places)

    def entering_system_call(self, thread: Thread) -> None:
        call = thread.registers.system_call()
        if call and (error := _fitting_error(thread, call)):
            places = thread.trail().places
            # An allocator's own mmap is part of the allocation.
            if not any("alloc" in (function_of(place) or "") for place in places[: -len(from_caller(places))]):
                self._add(call, error, places)

    def _add(self, call: str, error: int, places: tuple[Place, ...]) -> None:
        functions = set(map(function_of, places))
        # Compiled Lua has no lasting address at which its call could be made to fail.
        if len(places) < 2 or places[1].object.is_script or functions & _NEVER_FAILED_WITHIN:
            return
        if self._in_master and _LOADS_THE_CONF not in functions:
            return
        # The dynamic loader ends a process that it cannot serve, which no caller can prevent.
        if not any(place.object.name.startswith("ld-linux") for place in places):
            site = CallSite(_id(call, places), call, error, places)
            self.sites.setdefault(site.id, site)


def _fitting_error(thread: Thread, call: str) -> int | None:
    """None for a call that does not fail in practice, such as a write to an eventfd."""
    if call not in _READS + _WRITES:
        return _ERRORS.get(call)
    target = thread.process.descriptor_target(thread.registers.system_call_argument(0) & 0xFFFFFFFF)
    if target.startswith("socket:"):
        return errno.ECONNRESET if call in _READS else errno.EPIPE
    if target.startswith("/"):
        return errno.EIO if call in _READS else errno.ENOSPC
    return None


class Saboteur(Watcher):
    """Fails the next call at its call site, once each time that it is armed. It must come before any ledger."""

    def __init__(self, site: CallSite, *, in_master: bool) -> None:
        self.is_armed = False
        self._site = site
        self._in_master = in_master

    def attach(self, process: Tracee) -> None:
        if process.is_master != self._in_master:
            return
        function, caller = self._site.places[:2]
        if self._site.call not in _IN_NGINX + _IN_MALLOC:
            process.stops_at_system_calls = True
        elif holder := process.objects.by_path.get(function.object.path):
            process.hook(holder.start + function.offset, partial(self._allocating, caller=caller))

    def _is_due(self, thread: Thread) -> bool:
        if _id(self._site.call, thread.trail().places) != self._site.id:
            return False
        self.is_armed = False
        return True

    def _allocating(self, thread: Thread, caller: Place) -> None:
        if not self.is_armed:
            return
        # A library moves only by whole pages, so most other callers can be ruled out without unwinding.
        memory = thread.process.memory
        may_be_the_caller = (thread.registers.return_address(memory) - 1 - caller.offset) % PAGE_SIZE == 0
        if may_be_the_caller and self._is_due(thread):
            _set_errno(thread, errno.ENOMEM)
            thread.registers.return_at_once(memory, errno.ENOMEM if self._site.call == "posix_memalign" else 0)

    def entering_system_call(self, thread: Thread) -> None:
        is_wanted = self.is_armed and thread.process.is_master == self._in_master
        if is_wanted and thread.registers.system_call() == self._site.call and self._is_due(thread):
            thread.registers.fail_system_call(self._site.error)
            thread.store()


def _set_errno(thread: Thread, error: int) -> None:
    process = thread.process
    for library in [one for one in process.objects.by_path.values() if one.is_c_library]:
        for function in library.addresses("__errno_location").values():
            if address := thread.registers.errno_address(process.memory, function):
                process.breakpoints.write(address, struct.pack("i", error))


class Locks(Ledger):
    """The mutexes in shared memory. A process that waits for events must hold none but the accept mutex."""

    gauges = ()

    def attach(self, process: Tracee) -> None:
        accept_mutex = process.objects.nginx.addresses("ngx_accept_mutex").get("ngx_accept_mutex")

        def locking(thread: Thread) -> OnReturn | None:
            mutex = thread.registers.argument(0)
            if mutex == accept_mutex:
                return None
            taking = self.taking(thread, "lock", process.memory.word(mutex), {})
            return lambda _: self.enter(taking)

        process.hook_nginx(dict.fromkeys(("ngx_shmtx_lock", "ngx_shmtx_trylock"), locking))

    def is_still_held(self, taking: Taking) -> bool:
        pid = taking.process.pid
        with suppress(procfs.Gone, Unreadable):
            mark = procfs.rest_mark(pid)
            is_held = taking.process.memory.word(taking.handle) == pid
            return is_held and mark is not None and procfs.rest_mark(pid) == mark
        return False

    def left_held(self) -> list[Taking]:
        """This may be called from any thread."""
        return [one for held in list(self.held.values()) for one in list(held.values()) if self.is_still_held(one)]
