"""Finding and signalling the descendants of a process, without listing the machine's other processes."""

from __future__ import annotations

import ctypes
import os
import sys
from contextlib import suppress

from proberlib.process.light import signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container, Iterable

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_PF_FORKNOEXEC = 0x40
_MAX_COMMAND_BYTES = 200
_KERNEL_LISTS_CHILDREN = os.path.exists("/proc/thread-self/children")


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux" and ctypes.CDLL(None, use_errno=True).prctl(option, ctypes.c_ulong(value)):
        raise OSError(ctypes.get_errno(), "prctl failed")


def adopt_orphans() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def wake_when_parent_exits() -> None:
    """The signal also comes when only the thread that started us ends, so check `getppid` on waking."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGCHLD)


def _read(path: str, size: int = -1) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(size)
    except OSError:
        return b""


def children(pid: int) -> list[int]:
    if not _KERNEL_LISTS_CHILDREN:
        import psutil

        with suppress(psutil.Error):
            return [child.pid for child in psutil.Process(pid).children()]
        return []
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return []
    return [int(word) for thread in threads for word in _read(f"/proc/{pid}/task/{thread}/children").split()]


def descendants(roots: Iterable[int], spare: Container[int] = ()) -> dict[int, int]:
    """Maps each to its parent; parents come first. Leaves out `spare` and what is below them."""
    parents: dict[int, int] = {}
    queue = list(roots)
    for parent in queue:
        for child in children(parent):
            if child not in parents and child not in spare:
                parents[child] = parent
                queue.append(child)
    return parents


def send(pid: int, signum: int) -> None:
    """A negative pid is a group. What is gone or not ours to signal shows in the next look at the tree."""
    with suppress(ProcessLookupError, PermissionError):
        os.kill(pid, signum)


class Member:
    """One process, as it is now. Raises ProcessLookupError."""

    def __init__(self, pid: int) -> None:
        head, _, tail = _read(f"/proc/{pid}/stat").rpartition(b")")
        if not tail:
            raise ProcessLookupError(pid)
        fields = tail.split()
        self.pid = pid
        self.parent, self.group, self.session = map(int, fields[1:4])
        self.identity = (pid, int(fields[19]))
        self.busy = fields[0] in b"RD"
        self._forked = bool(int(fields[6]) & _PF_FORKNOEXEC)
        # A process whose first thread has ended shows as a zombie while the others run on.
        self.alive = fields[0] not in b"ZX" or int(fields[17]) > 1
        self._name = head.partition(b"(")[2]

    def starting(self) -> bool:
        """It may be on its way from fork to exec, still with its parent's name and signal handlers."""
        return self.busy and (self._forked or not _read(f"/proc/{self.pid}/cmdline", 1))

    def command(self) -> str:
        words = _read(f"/proc/{self.pid}/cmdline", _MAX_COMMAND_BYTES).replace(b"\0", b" ").strip()
        return (words or self._name).decode(errors="replace")


def members(spare: Container[int] = ()) -> list[Member]:
    """Our own descendants, parents first."""
    parents = descendants([os.getpid()], spare)
    found = []
    for pid in parents:
        with suppress(ProcessLookupError):
            member = Member(pid)
            # If the parent is not in our tree, the pid was reused by another program since we listed it.
            if member.parent in parents or member.parent == os.getpid():
                found.append(member)
    return found
