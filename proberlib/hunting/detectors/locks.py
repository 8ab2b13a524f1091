"""Calls of the slab functions that need a zone's lock, made without it.

A zone begins with the word of its mutex, which holds the pid of its owner. So one read at each call says whether this
worker has the lock, and no race has to happen for the mistake to show.

A module may guard a zone with another lock instead. That is sound if one and the same lock is held at every call on
that zone, so the locks of nginx's own kinds are followed too. Other kinds cannot be seen. A module that has any is
judged only on those zones whose mutex it takes elsewhere, since that shows which lock it means to use.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import NamedTuple

from proberlib.hunting.detectors.detector import Detector, Offence
from proberlib.hunting.detectors.imports import NEED_THE_LOCK, other_locks
from proberlib.probe import procfs
from proberlib.probe.memory import Unreadable
from proberlib.trace.frames import function_of
from proberlib.trace.objects import Object
from proberlib.trace.tracee import Thread, Tracee
from proberlib.trace.unwind import Place
from proberlib.trace.x86_64_code import compare_and_swaps
from proberlib.verdict.findings import Incident

_HELD_FOR_WRITING = 2**64 - 1
_SLAB_CODE = re.compile(r"ngx_slab_\w+")
_NGINX_LOCK_CODE = re.compile(r"ngx_((shmtx|rwlock|time|thread_pool|http_file_cache)_\w+|spinlock|event_module_init)")


class SlabCall(NamedTuple):
    zone: int
    """Its address, which is also that of its lock."""
    held: frozenset[int]
    """The addresses of the locks in shared memory that the worker had."""
    offence: Offence | None = None
    """What to report if the zone turns out to be unguarded. None for a call that has the zone's own lock."""
    may_hold_more: bool = False
    """The caller has locks of a kind that cannot be seen."""


def unguarded(calls: Iterable[SlabCall], locked_by_modules: set[int]) -> list[Offence]:
    """`locked_by_modules` are the locks that a module's own code took."""
    by_zone = defaultdict(list)
    for call in calls:
        by_zone[call.zone].append(call)
    offences = []
    for zone, own in by_zone.items():
        if frozenset.intersection(*(call.held for call in own)):
            continue
        suspects = [call for call in own if zone in locked_by_modules or not call.may_hold_more]
        # Where most calls have a lock of the module's own, those with no lock at all are the mistake.
        suspects = [call for call in suspects if not call.held] or suspects
        offences += [call.offence for call in suspects if call.offence]
    return offences


class MissingLocks(Detector):
    kind = "lock"
    incident = Incident.MISSING_LOCK

    def __init__(self, *, has_built_in_modules: bool) -> None:
        super().__init__(has_built_in_modules=has_built_in_modules)
        self._calls: list[SlabCall] = []
        self._locked_by_modules: set[int] = set()
        self._own_pids: dict[int, int] = {}
        self._tried: defaultdict[int, dict[int, int]] = defaultdict(dict)
        """By pid: the address of each lock that it has gone for, and what is there while it has that lock."""

    def offences(self) -> Sequence[Offence]:
        return unguarded(self._calls, self._locked_by_modules)

    def attach(self, process: Tracee) -> None:
        self._own_pids[process.pid] = procfs.own_pid(process.pid)
        process.hook_nginx({name: partial(self._using_slab, name) for name in NEED_THE_LOCK})
        process.hook_nginx(
            {
                **dict.fromkeys(("ngx_shmtx_lock", "ngx_shmtx_trylock"), self._taking_mutex),
                "ngx_rwlock_wlock": lambda thread: self._note(thread, thread.registers.argument(0), _HELD_FOR_WRITING),
                "ngx_spinlock": lambda thread: self._note(thread, *map(thread.registers.argument, (0, 1))),
            }
        )

    def _taking_mutex(self, thread: Thread) -> None:
        process = thread.process
        lock = process.memory.word(thread.registers.argument(0))
        self._note(thread, lock, self._own_pids[process.pid])
        caller = thread.registers.return_address(process.memory)
        # The slab functions that lock by themselves say nothing of what their caller means to use.
        if (holder := process.objects.at(caller)) and not _is_in(_SLAB_CODE, Place(holder, caller - holder.start)):
            self._locked_by_modules.add(lock)

    def _note(self, thread: Thread, lock: int, value: int) -> None:
        if _is_shared(thread.process, lock):
            self._tried[thread.process.pid][lock] = value

    def _using_slab(self, name: str, thread: Thread) -> None:
        process, zone = thread.process, thread.registers.argument(0)
        # A slab pool in a worker's own memory needs no lock.
        if not _is_shared(process, zone):
            return
        held = self._held_by(process, zone)
        if zone in held:
            self._calls.append(SlabCall(zone, held))
        elif places := self.stack_of_module(thread):
            offence = Offence(places[1:], f"{name}() is called without the zone's lock", self.during)
            callers = [place.object for place in places if place.object.kind == "module"] or [process.objects.nginx]
            self._calls.append(SlabCall(zone, held, offence, _has_unseen_locks(callers[0])))

    def _held_by(self, process: Tracee, zone: int) -> frozenset[int]:
        tried = self._tried[process.pid]
        tried[zone] = self._own_pids[process.pid]
        for lock, value in list(tried.items()):
            is_held = False
            with suppress(Unreadable):
                is_held = process.memory.word(lock) == value
            if not is_held:
                del tried[lock]
        return frozenset(tried)


def _is_in(functions: re.Pattern[str], place: Place) -> bool:
    return place.object.is_executable and functions.fullmatch(function_of(place) or "") is not None


@lru_cache(maxsize=64)
def _has_unseen_locks(holder: Object) -> bool:
    """For a module that is built in, the holder is nginx, whose own locks do not count."""
    imported = other_locks(holder.path)
    if holder.is_executable:
        imported.discard("sem_wait")
    places = [Place(holder, offset) for offset in compare_and_swaps(holder.path)]
    return bool(imported) or not all(_is_in(_NGINX_LOCK_CODE, place) for place in places)


def _is_shared(process: Tracee, address: int) -> bool:
    mapping = process.objects.mapping_at(address)
    return mapping is not None and "s" in mapping.permissions
