"""Reads the wanted sections of one process. A section that fails turns into unavailable gauges."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import ExitStack, closing
from functools import cached_property
from pathlib import Path

from proberlib.probe import events, gauges, heap, pool, procfs, zones
from proberlib.probe.gauges import Unavailable, Value
from proberlib.probe.memory import PAGE_SIZE, Memory, Unreadable
from proberlib.probe.reading import Reading
from proberlib.probe.snapshot import Detail, Item, ProcessSnapshot, Role

_FD_KINDS = {"socket:": "socket", "/": "file", "anon_inode:": "anon", "": "other"}
_ANONYMOUS = ("", "/dev/zero (deleted)")
_SERVER_HEADER = re.compile(rb"Server: (\w+)/([\w.]+)\r\n")
_ROLES: dict[int, Role] = {1: "master", 4: "helper"}
_flavors: dict[tuple[int, int], dict[str, Value]] = {}


def denial(pid: int) -> str:
    """Why the kernel keeps us out of `pid`, and the cure."""
    try:
        owner = int(procfs.read(pid, "status").partition(b"\nUid:")[2].split()[1])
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


class ProcessReader:
    """One look at one process. `unsettled` is the reason why its memory must not be trusted, if any."""

    def __init__(self, pid: int, detail: Detail, unsettled: str | None = None) -> None:
        self._pid = pid
        self._detail = detail
        self._unsettled = unsettled
        self._open_files = ExitStack()

    @cached_property
    def _memory(self) -> Memory:
        return self._open_files.enter_context(closing(Memory(self._pid)))

    def read(self, sections: Collection[str]) -> ProcessSnapshot:
        with self._open_files:
            role = self._role()
            readers: dict[str, Callable[[], Reading]] = {
                "flavor": self._flavor,
                "identity": self._identity,
                "connections": lambda: self._walk(events.read_connections, role),
                "fds": self._descriptors,
                "timers": lambda: self._walk(events.read_timers, role),
                "fd_kinds": self._descriptor_kinds,
                "smaps": self._smaps,
                "pool": lambda: self._walk(pool.read_pool),
                "zones": lambda: self._walk(zones.read_zones),
                "heap": lambda: self._walk(heap.read_heap),
                "mappings": self._mappings,
            }
            values: dict[str, Value] = {}
            inventory: Counter[Item] = Counter()
            for section, reader in readers.items():
                if section in sections:
                    reading = self._guarded(section, reader)
                    values.update(reading.values)
                    inventory.update(reading.items)
            if self._detail != "numbers" and ("fds" in sections or "fd_kinds" in sections):
                inventory.update(self._guarded("fds", self._descriptor_targets).items)
            return ProcessSnapshot(self._pid, role, values, inventory)

    def _guarded(self, section: str, reader: Callable[[], Reading]) -> Reading:
        try:
            return reader()
        except (PermissionError, Unreadable) as error:
            missing = Unavailable(denial(self._pid) if isinstance(error, PermissionError) else str(error))
            return Reading({gauge.path: missing for gauge in gauges.ALL if gauge.section == section})

    def _walk(self, reader: Callable[[Memory, Detail], Reading], role: Role = "worker") -> Reading:
        if role == "master":
            raise Unreadable("a master has no event loop")
        if self._unsettled:
            raise Unreadable(self._unsettled)
        return reader(self._memory, self._detail)

    def _role(self) -> Role:
        try:
            nginx = self._memory.nginx
            if self._memory.word(nginx["ngx_exiting"]):
                return "retiring"
            return _ROLES.get(self._memory.word(nginx["ngx_process"]), "worker")
        except (PermissionError, Unreadable):
            return procfs.role_by_title(self._pid) or ("master" if procfs.children(self._pid) else "worker")

    def _identity(self) -> Reading:
        status = procfs.status(self._pid)
        return Reading({"pid": self._pid, "ppid": status.ppid, "page_size": PAGE_SIZE, "threads": status.threads})

    def _flavor(self) -> Reading:
        try:
            binary = Path(self._memory.executable[0])
        except PermissionError:
            binary = Path(f"/proc/{self._pid}/exe")
        stat = binary.stat()
        key = (stat.st_ino, stat.st_mtime_ns)
        if key not in _flavors:
            match = _SERVER_HEADER.search(binary.read_bytes())
            if not match:
                raise Unreadable("the binary holds no Server header to take the name and version from")
            flavor = "angie" if match[1].lower() == b"angie" else "nginx"
            _flavors[key] = {"flavor": flavor, "flavor_version": match[2].decode()}
        return Reading(_flavors[key])

    def _descriptors(self) -> Reading:
        return Reading({"fds": len(procfs.descriptors(self._pid))})

    @cached_property
    def _targets(self) -> list[str]:
        return procfs.descriptor_targets(self._pid)

    def _descriptor_targets(self) -> Reading:
        return Reading({}, [Item("fd", target) for target in self._targets])

    def _descriptor_kinds(self) -> Reading:
        kinds = Counter(next(k for start, k in _FD_KINDS.items() if t.startswith(start)) for t in self._targets)
        return Reading({f"fds_by_kind.{kind}": kinds[kind] for kind in _FD_KINDS.values()})

    def _smaps(self) -> Reading:
        return Reading(dict(zip(("smaps.pss", "smaps.private_dirty"), procfs.memory_kb(self._pid), strict=True)))

    def _mappings(self) -> Reading:
        anonymous = [m for m in procfs.mappings(self._pid) if m.path in _ANONYMOUS or m.path.startswith("[anon")]
        return Reading({"mapped_kb": sum(m.end - m.start for m in anonymous if "w" in m.permissions) // 1024})
