"""The memory of one nginx process, and where its globals are in it."""

from __future__ import annotations

import copy
import os
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import chain

from proberlib.probe import procfs, symbols
from proberlib.probe.checkpoints import checkpoint
from proberlib.probe.gauges import UnavailableKind

PAGE_SIZE = os.sysconf("SC_PAGE_SIZE")
# Far above any real list, and low enough that a corrupt one ends in seconds.
MAX_NODES = 2_000_000
UNKNOWN_LAYOUT = "unknown memory layout in this nginx build"

_GLOBALS = (
    "ngx_cycle",
    "ngx_pid",
    "ngx_process",
    "ngx_exiting",
    "ngx_event_timer_rbtree",
    "ngx_rbtree_insert_timer_value",
    "ngx_os_argv",
    "ngx_argc",
    "ngx_processes",
    "ngx_current_msec",
    "ngx_connection_counter",
)
# What only some builds have.
_OPTIONAL = (
    *("ngx_ssl_session_cache_init", "ngx_http_module", "ngx_http_lua_module"),
    *("ngx_stream_module", "ngx_stream_lua_module", "ngx_stat_requests", "ngx_stat_accepted"),
    *(f"ngx_http_{name}_module" for name in ("proxy", "fastcgi", "uwsgi", "scgi", "limit_req")),
)
_PRINTABLE_RUN = re.compile(rb"[ -~]{6,}")


class Unreadable(Exception):
    """Why some gauges have no value."""

    def __init__(self, reason: str, kind: UnavailableKind = UnavailableKind.OTHER) -> None:
        super().__init__(reason)
        self.kind = kind


class UnknownLayout(Unreadable):
    def __init__(self, expected: str) -> None:
        super().__init__(f"{UNKNOWN_LAYOUT} (expected {expected})", UnavailableKind.UNKNOWN_LAYOUT)


def require(invariant: bool, description: str) -> None:
    if not invariant:
        raise UnknownLayout(description)


def printable_runs(data: bytes) -> list[str]:
    return [run[:60].decode() for run in _PRINTABLE_RUN.findall(data)]


def _identity(path: str) -> tuple[int, int, int]:
    """The device is left out, since an overlay gives its files another."""
    stat = os.stat(path)
    return stat.st_ino, stat.st_size, stat.st_mtime_ns


def _open(pid: int) -> int:
    try:
        return os.open(f"/proc/{pid}/mem", os.O_RDONLY)
    except (FileNotFoundError, ProcessLookupError):
        raise procfs.Gone(pid) from None


class Memory:
    """Reads with pread. process_vm_readv would unshare copy-on-write pages and so move private_dirty."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._file = _open(pid)

    def reopened(self) -> Memory:
        """For a process that has slept ever since. Its mappings and globals need not be found again."""
        again = copy.copy(self)
        again._file = _open(self.pid)
        return again

    def close(self) -> None:
        os.close(self._file)

    def read_up_to(self, address: int, size: int) -> bytes:
        """Stops early at a page that is not mapped."""
        checkpoint()
        try:
            return os.pread(self._file, size, address)
        except (OSError, OverflowError):
            return b""

    def read(self, address: int, size: int) -> bytes:
        data = self.read_up_to(address, size)
        if len(data) != size:
            raise UnknownLayout(f"{size} readable bytes at {address:#x}")
        return data

    def words(self, address: int, count: int) -> tuple[int, ...]:
        return struct.unpack(f"{count}Q", self.read(address, 8 * count))

    def word(self, address: int) -> int:
        return self.words(address, 1)[0]

    def integer(self, address: int) -> int:
        return int(struct.unpack("i", self.read(address, 4))[0])

    def string(self, address: int, limit: int) -> bytes:
        """A NUL-terminated string, which may end just before an unmapped page."""
        return self.read_up_to(address, limit).partition(b"\0")[0]

    def page_states(self, start: int, end: int) -> bytes:
        """One byte for each page: the last of its entry in the page map. The top bits say "present" and "swapped"."""
        try:
            with open(f"/proc/{self.pid}/pagemap", "rb", buffering=0) as pagemap:
                return os.pread(pagemap.fileno(), (end - start) // PAGE_SIZE * 8, start // PAGE_SIZE * 8)[7::8]
        except (FileNotFoundError, ProcessLookupError):
            raise Unreadable("the kernel has no /proc/PID/pagemap") from None

    def chain(self, address: int, count: int, next_index: int) -> Iterator[tuple[int, tuple[int, ...]]]:
        """The address and first `count` words of each node in a list that ends with NULL."""
        seen: set[int] = set()
        while address:
            require(address not in seen and len(seen) < MAX_NODES, "a list that ends")
            seen.add(address)
            node = self.words(address, count)
            yield address, node
            address = node[next_index]

    def elements(self, ngx_list: int) -> Iterator[int]:
        """The address of each element of an ngx_list_t."""
        size = self.word(ngx_list + 32)
        require(8 <= size <= 256, "a plausible size of a list's elements")
        for _, (first, count, _) in self.chain(ngx_list + 8, 3, next_index=2):
            require(count <= 65536, "a plausible length of a list")
            yield from range(first, first + count * size, size)

    @cached_property
    def mappings(self) -> list[procfs.Mapping]:
        return procfs.mappings(self.pid)

    def rest_mark(self) -> int | None:
        """If this is the same number before and after a reading, nothing changed in between. None while it works."""
        return procfs.rest_mark(self.pid) if procfs.status(self.pid).threads == 1 else None

    def residence(self) -> dict[int, procfs.Residence]:
        """By the start of each mapping. Empty if the kernel's own counts are not at hand."""
        return procfs.residence(self.pid)

    @cached_property
    def file_starts(self) -> dict[str, int]:
        return {m.path: m.start for m in reversed(self.mappings) if m.path.startswith("/")}

    @cached_property
    def file_names(self) -> dict[str, str]:
        """The last part of each path in `file_starts`."""
        return {path: path.rpartition("/")[2] for path in self.file_starts}

    @cached_property
    def root(self) -> str:
        """What to put before one of its paths to open that file. Empty unless it has mounts of its own."""
        with suppress(OSError):
            if not os.path.samefile(f"/proc/{self.pid}/ns/mnt", "/proc/self/ns/mnt"):
                return f"/proc/{self.pid}/root"
        return ""

    def path_to(self, path: str) -> str:
        """Where we can open one of the process's files.

        If we see the same file at the same path, as with a confined server, we prefer that path. It stays valid when
        the process has gone, and it is the same for all workers.
        """
        if self.root:
            with suppress(OSError):
                if _identity(path) == _identity(self.root + path):
                    return path
        return self.root + path

    def is_same_build(self, mapped: str, path: str) -> bool:
        """Whether the file at `path` is the one that was loaded as `mapped`. The first page holds its build id."""
        if not os.path.isfile(path):
            return False
        with open(path, "rb") as file:
            first_page = file.read(PAGE_SIZE)
        return self.read_up_to(self.file_starts[mapped], len(first_page)) == first_page

    @cached_property
    def executable(self) -> tuple[str, int]:
        """A path at which nginx's binary can be opened, and the address at which it is loaded."""
        link = f"/proc/{self.pid}/exe"
        try:
            name = os.readlink(link)
        except (FileNotFoundError, ProcessLookupError):
            raise procfs.Gone(self.pid) from None
        # The link still opens a binary that was replaced on disk. Under valgrind it leads to valgrind.
        for path, mapped in chain([(link, name)], self._other_programs()):
            if self.exports_globals(path):
                return path, self.file_starts[mapped]
        raise Unreadable(f"{name} is not a 64-bit nginx that exports its symbols", UnavailableKind.NO_SYMBOLS)

    def exports_globals(self, path: str) -> bool:
        return self._exported(path).keys() >= set(_GLOBALS)

    def _exported(self, path: str) -> dict[str, int]:
        with procfs.noticing_exit(self.pid):
            if not path.endswith("/exe") and not os.path.isfile(path):
                return {}
            return symbols.exported(path, _GLOBALS + _OPTIONAL)

    def _other_programs(self) -> Iterator[tuple[str, str]]:
        code = sorted({m.path for m in self.mappings if "x" in m.permissions} & self.file_starts.keys())
        yield from ((self.root + path, path) for path in code if ".so" not in os.path.basename(path))

    @cached_property
    def nginx(self) -> dict[str, int]:
        """The address of each of nginx's globals."""
        path, start = self.executable
        addresses = {name: start + offset for name, offset in self._exported(path).items()}
        require(self.knows_itself_as(self.integer(addresses["ngx_pid"])), "ngx_pid to hold the process's pid")
        return addresses

    def knows_itself_as(self, pid: int) -> bool:
        return pid == self.pid or pid == procfs.own_pid(self.pid)

    def global_in(self, library: str, name: str) -> int | None:
        """`library` is a path in `file_starts`."""
        path = self.root + library
        if os.path.isfile(path) and (offsets := symbols.exported(path, (name,))):
            return self.file_starts[library] + offsets[name]
        return None

    @cached_property
    def glibc(self) -> str | None:
        """Its path in `file_starts`."""
        libraries = [path for path, name in self.file_names.items() if name.startswith(("libc.so.6", "libc-2."))]
        return libraries[0] if libraries else None

    def glibc_global(self, name: str) -> int | None:
        return self.global_in(self.glibc, name) if self.glibc else None

    def environment(self, longest: int) -> Iterator[bytes]:
        """Each `NAME=VALUE` that nginx was started with, cut to `longest` bytes.

        nginx overwrites /proc/PID/environ with its title, but keeps the array after argv pointing at copies.
        """
        entry = self.word(self.nginx["ngx_os_argv"]) + 8 * (self.integer(self.nginx["ngx_argc"]) + 1)
        while address := self.word(entry):
            yield self.string(address, longest)
            entry += 8

    def code_location(self, address: int) -> str:
        """`FILE+0xOFFSET`, which `evidence` turns into a function name only if it is ever shown."""
        for mapping in self.mappings:
            if mapping.start <= address < mapping.end and mapping.path in self.file_starts:
                return f"{self.path_to(mapping.path)}+{address - self.file_starts[mapping.path]:#x}"
        return f"{address:#x}"
