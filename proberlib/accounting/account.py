"""From a pid, a pid file or a core file to the accounts of its processes."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

from proberlib.accounting.parts import MemoryAccount, MemoryPart, PartKind, ProcessAccount
from proberlib.accounting.process import account_of
from proberlib.errors import ProberError, UsageError
from proberlib.probe import procfs, running
from proberlib.probe.core import CoreMemory
from proberlib.probe.memory import Memory, Unreadable
from proberlib.probe.outside import members_of
from proberlib.probe.sections import denial

_ELF = b"\x7fELF"
# How systemd-coredump and apport keep a core.
_PACKED = (b"\x28\xb5\x2f\xfd", b"\x04\x22\x4d\x18", b"\xfd7zXZ", b"\x1f\x8b", b"ProblemType:")


def memory(
    pid: running.Pid,
    *,
    show_contents: bool = False,
    read_swap: bool = False,
    root: str | os.PathLike[str] | None = None,
) -> MemoryAccount:
    """What fills each process of a running nginx, which is only read, or the process of a core file.

    The master's pid, or a pid file, gives all processes. A worker's pid gives that worker. For a core file, `root` is
    a folder that has the binary and the modules, if they are not at their own paths.
    """
    return MemoryAccount(list(accounts(pid, show_contents=show_contents, read_swap=read_swap, root=root)))


def accounts(
    given: running.Pid, *, show_contents: bool, read_swap: bool, root: str | os.PathLike[str] | None
) -> Iterator[ProcessAccount]:
    """Each as soon as it is done."""
    if _is_core(str(given)):
        yield _of_core(Path(str(given)), show_contents, Path(root) if root else None)
        return
    if root:
        raise UsageError("--root is for a core file; a running server's files are found by themselves")
    pid = running.pid_from(given)
    has_any, reasons = False, {}
    for member in _family_of(pid):
        try:
            account = _of_running(member, show_contents, read_swap)
        except procfs.Gone:
            continue
        except PermissionError:
            reasons[member] = denial(member)
        except Unreadable as error:
            reasons[member] = f"cannot read process {member}: {error}"
        else:
            has_any = True
            yield account
    if not has_any:
        raise ProberError(next(iter(reasons.values()), f"process {pid} exited while it was read"))
    for member, reason in reasons.items():
        with suppress(procfs.Gone):
            yield _of_unreadable(member, reason)


def _is_core(text: str) -> bool:
    if text.isdecimal() or not os.path.isfile(text):
        return False
    try:
        with open(text, "rb") as file:
            head = file.read(16)
    except OSError as error:
        raise UsageError(f"cannot read {text}: {error.strerror}") from None
    if head.startswith(_PACKED):
        raise UsageError(f"{text} is compressed; unpack it first, as with `coredumpctl dump PID -o core`")
    return head.startswith(_ELF)


def _family_of(pid: int) -> list[int]:
    """The master comes last, since it matters least."""
    if running.find_master(pid) != pid:
        return [pid]
    try:
        return [*members_of(pid), pid]
    except procfs.Gone:
        return [pid]


def _of_running(pid: int, show_contents: bool, read_swap: bool) -> ProcessAccount:
    try:
        with procfs.noticing_exit(pid), closing(Memory(pid)) as process_memory:
            return account_of(process_memory, show_contents=show_contents, read_swap=read_swap)
    finally:
        # One that has just died reads as empty, or not at all. This raises Gone for it.
        procfs.anonymous_kb(pid)


def _of_unreadable(pid: int, reason: str) -> ProcessAccount:
    if not (resident := int(procfs.status_field(pid, "VmRSS").partition(" ")[0] or 0) << 10):
        raise procfs.Gone(pid)
    parts = [MemoryPart(PartKind.OTHER, "not read", resident)]
    return ProcessAccount(pid, procfs.role_by_title(pid) or "worker", resident, parts, remarks=[f"Not read: {reason}."])


def _of_core(path: Path, show_contents: bool, root: Path | None) -> ProcessAccount:
    with closing(CoreMemory(path, root)) as core:
        try:
            account = account_of(core, show_contents=show_contents)
        except Unreadable as error:
            raise ProberError(f"cannot read {path}: {error}") from None
        remarks = ["A core file has little of the code, and a page of zeros in it is not counted."]
        if others := core.other_builds():
            remarks.append(
                f"These files are missing or were rebuilt, so less has a name (see --root): {', '.join(others)}"
            )
    return account._replace(remarks=[*account.remarks, *remarks])
