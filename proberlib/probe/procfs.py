"""What /proc says about a process. Nothing here reads its memory."""

from __future__ import annotations

import os
import re
import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from proberlib.probe.snapshot import Role

# x86-64 and arm64: every call in which a worker waits for events, and a master for signals.
_WAITING_CALLS = {
    "x86_64": {b"7", b"23", b"130", b"232", b"270", b"271", b"281", b"441"},
    "aarch64": {b"22", b"72", b"73", b"133", b"441"},
}.get(os.uname().machine)


class Gone(Exception):
    """The process has exited."""


@contextmanager
def noticing_exit(pid: int) -> Iterator[None]:
    """Any path under /proc/PID may vanish between two calls. That is raised as Gone."""
    try:
        yield
    except (FileNotFoundError, ProcessLookupError):
        # The link to its executable vanishes first when a process exits.
        if not os.path.exists(f"/proc/{pid}/exe"):
            raise Gone(pid) from None
        raise


def read(pid: int, name: str) -> bytes:
    """A file of /proc/PID. Raises Gone or PermissionError."""
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.readall()
    except (FileNotFoundError, ProcessLookupError):
        raise Gone(pid) from None


def arguments(pid: int) -> list[str]:
    """Raises Gone or PermissionError."""
    return os.fsdecode(read(pid, "cmdline")).split("\0")[:-1]


def environment(pid: int) -> dict[str, str]:
    """As it was when the process started its program. Raises Gone or PermissionError."""
    pairs = (entry.partition("=") for entry in os.fsdecode(read(pid, "environ")).split("\0"))
    return {name: value for name, equals, value in pairs if name and equals}


def _field(text: bytes, name: bytes) -> bytes:
    return text[text.index(b"\n" + name + b":") :].split(maxsplit=2)[1]


class Status(NamedTuple):
    state: str
    ppid: int
    threads: int
    switches: int
    pending: int
    blocked: int

    @property
    def awaits_signals(self) -> bool:
        """An nginx master blocks SIGHUP at all times, except while it sleeps with nothing left to do."""
        return self.state == "S" and not self.pending and not self.blocked & (1 << (signal.SIGHUP - 1))


def status(pid: int) -> Status:
    """Raises Gone, also for a zombie."""
    text = read(pid, "status")
    state = _field(text, b"State").decode()
    if state in "ZX":
        raise Gone(pid)
    return Status(
        state,
        int(_field(text, b"PPid")),
        int(_field(text, b"Threads")),
        int(_field(text, b"voluntary_ctxt_switches")) + int(_field(text, b"nonvoluntary_ctxt_switches")),
        int(_field(text, b"SigPnd"), 16) | int(_field(text, b"ShdPnd"), 16),
        int(_field(text, b"SigBlk"), 16),
    )


def status_field(pid: int, name: str) -> str:
    """One line of /proc/PID/status, without its name. Empty if the kernel has no such line."""
    text = "\n" + read(pid, "status").decode(errors="replace")
    return text.partition(f"\n{name}:")[2].partition("\n")[0].strip()


def own_pid(pid: int) -> int:
    """The pid that the process knows itself by. In a container, that differs from the one that we see."""
    pids = status_field(pid, "NSpid").split()
    return int(pids[-1]) if pids else pid


def anonymous_kb(pid: int) -> int:
    """Resident or swapped out."""
    text = read(pid, "status")
    if b"\nRssAnon:" not in text:
        raise Gone(pid)
    return int(_field(text, b"RssAnon")) + int(_field(text, b"VmSwap"))


def state_of(pid: int) -> bytes:
    """As `status(pid).state`, in a third of the time. A hunt asks several times for each request."""
    state = read(pid, "stat").rpartition(b")")[2][1:2]
    if state in b"ZX":
        raise Gone(pid)
    return state


def is_alive(pid: int) -> bool:
    try:
        state_of(pid)
    except Gone:
        return False
    return True


stopped_under_tracer: set[int] = set()
"""The threads that SIGSTOP has stopped while we trace them. /proc does not tell that from a stop at a breakpoint."""


def is_stopped(pid: int) -> bool:
    """Whether it waits for SIGCONT. Raises Gone."""
    return status(pid).state == "T" or pid in stopped_under_tracer


def rest_mark(pid: int) -> int | None:
    """A number that stays the same for as long as the process sleeps between events; None while it works."""
    now = status(pid)
    return now.switches if now.state == "S" and is_in_event_wait(pid) else None


def are_at_rest(pids: Iterable[int]) -> bool:
    return all(state_of(pid) == b"S" and is_in_event_wait(pid) for pid in pids)


def is_in_event_wait(pid: int) -> bool:
    """Whether a process that sleeps or is stopped does so in its wait for events or signals."""
    try:
        call = read(pid, "syscall").split(b" ", 1)[0]
    except (PermissionError, Gone):
        # Sleeping is all that can be seen without ptrace access, or on a kernel without this file.
        return True
    return _WAITING_CALLS is None or call in _WAITING_CALLS


def sleeps_in_library(pid: int) -> bool:
    """Whether a worker that uses epoll is in another wait, such as PAM's `select`, which passes for rest."""
    uses_epoll = "anon_inode:[eventpoll]" in descriptor_targets(pid)
    call = read(pid, "syscall").split()
    # The first argument of every wait of epoll's is its descriptor.
    return uses_epoll and (len(call) < 2 or descriptor_target(pid, int(call[1], 16)) != "anon_inode:[eventpoll]")


def children(pid: int, thread: int | None = None) -> list[int]:
    try:
        return sorted(map(int, read(pid, f"task/{thread or pid}/children").split()))
    except Gone:
        if thread not in (None, pid):
            return []
        # The file is also missing on a kernel built without CONFIG_PROC_CHILDREN.
        import psutil

        try:
            return sorted(child.pid for child in psutil.Process(pid).children())
        except psutil.NoSuchProcess:
            raise Gone(pid) from None


def start_time(pid: int) -> float:
    """Seconds after boot."""
    return int(read(pid, "stat").rpartition(b")")[2].split()[19]) / os.sysconf("SC_CLK_TCK")


def role_by_title(pid: int) -> Role | None:
    """None for a process that nginx has not titled, as under valgrind."""
    title = read(pid, "cmdline").partition(b": ")[2]
    if title.startswith(b"master process"):
        return "master"
    if title.startswith(b"worker process"):
        return "retiring" if b"is shutting down" in title else "worker"
    return "helper" if title.startswith((b"cache ", b"privileged agent")) else None


def workers_of(master: int) -> list[int]:
    """The children whose title says that they are workers, and not shutting down."""
    workers = []
    for child in children(master):
        with suppress(Gone, PermissionError):
            if role_by_title(child) == "worker":
                workers.append(child)
    return workers


def descriptors(pid: int) -> list[int]:
    try:
        return sorted(map(int, os.listdir(f"/proc/{pid}/fd")))
    except (FileNotFoundError, ProcessLookupError):
        raise Gone(pid) from None


def descriptor_target(pid: int, descriptor: int) -> str:
    """Such as a path or "socket:[INODE]". Empty if the descriptor is closed."""
    try:
        return os.readlink(f"/proc/{pid}/fd/{descriptor}")
    except (FileNotFoundError, ProcessLookupError):
        return ""


def descriptor_targets(pid: int) -> list[str]:
    targets = (descriptor_target(pid, descriptor) for descriptor in descriptors(pid))
    return [target for target in targets if target]


def descriptor_limit(pid: int) -> int:
    """The soft RLIMIT_NOFILE."""
    return int(read(pid, "limits").partition(b"Max open files")[2].split()[0])


def memory_kb(pid: int) -> tuple[int, int]:
    """Pss and Private_Dirty."""
    text = read(pid, "smaps_rollup")
    return int(_field(text, b"Pss")), int(_field(text, b"Private_Dirty"))


class Residence(NamedTuple):
    """The kernel's counts for one mapping, in bytes."""

    resident: int
    shared: int
    """The part of `resident` that other processes have too."""
    swapped: int


def residence(pid: int) -> dict[int, Residence]:
    """By the start of each mapping."""
    _, *parts = re.split(rb"(?m)^([0-9a-f]+)-", read(pid, "smaps"))
    found = {}
    for start, text in zip(parts[::2], parts[1::2], strict=True):
        names = b"Rss", b"Shared_Clean", b"Shared_Dirty", b"Swap"
        resident, clean, dirty, swapped = (int(_field(text, name)) << 10 for name in names)
        found[int(start, 16)] = Residence(resident, clean + dirty, swapped)
    return found


class Mapping(NamedTuple):
    start: int
    end: int
    permissions: str
    path: str

    @property
    def is_anonymous(self) -> bool:
        return self.path in ("", "/dev/zero (deleted)") or self.path.startswith("[anon")


def mappings(pid: int) -> list[Mapping]:
    if not (found := list(map(_mapping, read(pid, "maps").split(b"\n")[:-1]))):
        raise Gone(pid)
    return found


@lru_cache(maxsize=4096)
def _mapping(line: bytes) -> Mapping:
    span, permissions, _, _, _, *path = os.fsdecode(line).split(maxsplit=5)
    start, _, end = span.partition("-")
    return Mapping(int(start, 16), int(end, 16), permissions, "".join(path))
