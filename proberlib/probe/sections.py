"""Reads the wanted sections of one process. A section that fails turns into unavailable gauges."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import cached_property
from typing import Any, NamedTuple, TypeVar, cast

from proberlib.probe import cycle, gauges, procfs
from proberlib.probe.gauges import Unavailable, UnavailableKind, Value
from proberlib.probe.memory import Memory, Unreadable
from proberlib.probe.snapshot import Detail, Item, ProcessSnapshot, Role

T = TypeVar("T")

_ROLES: dict[int, Role] = {1: "master", 4: "helper"}


class Reading(NamedTuple):
    """What the reader of one section hands back."""

    values: Mapping[str, Value]
    items: Iterable[Item] | Mapping[Item, int] = ()
    """They are dropped unless an inventory was asked for, so a reader need not list them if that is costly."""


def denial(pid: int) -> str:
    """Why the kernel keeps us out of `pid`, and the cure."""
    try:
        owner = int(procfs.status_field(pid, "Uid").split()[1])
    except PermissionError:
        return f"/proc hides process {pid}; run as its user"
    if owner != os.geteuid():
        if os.geteuid() == 0:
            return f"root needs CAP_SYS_PTRACE to read uid {owner}'s process; add it, or put `user root;` in the conf"
        return f"process {pid} belongs to uid {owner}; run as that user or as root"
    return (
        f"the kernel refuses access to process {pid} (kernel.yama.ptrace_scope, or it changed its user); "
        "let `proberlib run` start nginx, or run as root"
    )


def unavailable(error: PermissionError | Unreadable, pid: int) -> Unavailable:
    """The value of a gauge whose reading in `pid` raised this error."""
    if isinstance(error, PermissionError):
        return Unavailable(denial(pid), UnavailableKind.DENIED)
    return Unavailable(str(error), error.kind)


class Process:
    """One look at one process, as a reader gets it.

    `unsettled` is the reason why its memory must not be trusted, if any. `family` is the pids of the whole server,
    the master first, for the gauges that describe all of it. `memory` is the process's, if the caller has it open.
    `earlier` is the `opened` of another look at the process, if it has slept ever since.
    """

    def __init__(
        self,
        pid: int,
        detail: Detail,
        unsettled: str | None = None,
        family: Sequence[int] = (),
        memory: Memory | None = None,
        earlier: Memory | None = None,
    ) -> None:
        self.pid = pid
        self.detail = detail
        self.family = family
        self._unsettled = unsettled
        self._given_memory = memory
        self._earlier = earlier
        self.opened: Memory | None = None
        self._open_files = ExitStack()
        self._results: dict[object, Any] = {}

    @cached_property
    def raw_memory(self) -> Memory:
        """For what holds still even while nginx works."""
        if self._given_memory:
            return self._given_memory
        self.opened = self._earlier.reopened() if self._earlier else Memory(self.pid)
        return self._open_files.enter_context(closing(self.opened))

    @property
    def memory(self) -> Memory:
        if self._unsettled:
            raise Unreadable(self._unsettled, UnavailableKind.BUSY)
        return self.raw_memory

    @cached_property
    def cycle(self) -> cycle.Cycle:
        return cycle.locate(self.memory)

    def once(self, look_up: Callable[[Memory], T]) -> T:
        """For costly work that several readers need."""
        if look_up not in self._results:
            self._results[look_up] = look_up(self.memory)
        return cast(T, self._results[look_up])

    def read(self, sections: Collection[str], known: dict[str, Reading] | None = None) -> ProcessSnapshot:
        """A section in `known` is taken from there, and the others are added to it."""
        known = {} if known is None else known
        with self._open_files, procfs.noticing_exit(self.pid):
            role = self._role()
            values: dict[str, Value] = {}
            inventory: Counter[Item] = Counter()
            for section, members in gauges.SECTIONS.items():
                if section not in sections or section == gauges.COUNTED_BY_RUNNER:
                    continue
                if section not in known:
                    known[section] = self._read_section(section, members, role)
                values.update(known[section].values)
                if self.detail != "numbers":
                    inventory.update(known[section].items)
            return ProcessSnapshot(self.pid, role, values, inventory)

    def _read_section(self, section: str, members: Sequence[gauges.Gauge], role: Role) -> Reading:
        try:
            if role == "master" and members[0].scope == "worker":
                raise Unreadable("a master has no event loop")
            reading: Reading = gauges.reader_of(section).read(self)
            return reading
        except (PermissionError, Unreadable) as error:
            missing = unavailable(error, self.pid)
            return Reading({gauge.path: missing for gauge in members})

    def _role(self) -> Role:
        try:
            memory = self.raw_memory
            if memory.word(memory.nginx["ngx_exiting"]):
                return "retiring"
            return _ROLES.get(memory.word(memory.nginx["ngx_process"]), "worker")
        except (PermissionError, Unreadable):
            return procfs.role_by_title(self.pid) or ("master" if procfs.children(self.pid) else "worker")
