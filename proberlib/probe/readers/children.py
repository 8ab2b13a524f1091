"""The processes that a server has started, beside its own workers and helpers."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from proberlib.probe import procfs
from proberlib.probe.evidence import EvidenceKind, counted
from proberlib.probe.sections import Process, Reading
from proberlib.probe.snapshot import Item


def read(process: Process) -> Reading:
    pending = [child for pid in process.family for child in _children(pid)] + list(_orphans(process.family[0]))
    found: Counter[Item] = Counter()
    while pending:
        pid = pending.pop()
        with suppress(procfs.Gone):
            if pid not in process.family and not _is_another_master(pid):
                name = os.fsdecode(procfs.read(pid, "comm")).rstrip("\n")
                found[Item("child", name, "" if procfs.is_alive(pid) else "zombie")] += 1
                pending += _children(pid)
    return Reading({"child_processes": found.total()}, found)


def _children(pid: int) -> Iterator[int]:
    """Each thread has its own."""
    with suppress(FileNotFoundError, ProcessLookupError, procfs.Gone):
        for thread in os.listdir(f"/proc/{pid}/task"):
            yield from procfs.children(pid, int(thread))


def _orphans(master: int) -> Iterator[int]:
    """What `system("job &")` leaves is adopted by the master's parent, but stays in the master's process group."""
    with suppress(PermissionError, ProcessLookupError):
        if os.getpgid(master) == master:
            for sibling in _children(procfs.status(master).ppid):
                with suppress(ProcessLookupError):
                    if os.getpgid(sibling) == master:
                        yield sibling


def _is_another_master(pid: int) -> bool:
    """A binary upgrade's new master starts as a child of the old one."""
    is_titled = procfs.role_by_title(pid) == "master"
    return is_titled and any(procfs.role_by_title(child) == "worker" for child in _children(pid))


def _words(item: Item, count: int) -> str:
    state = ", dead but never waited for" if item.note else ""
    return f'{counted(count, "process", "processes")} named "{item.label}"{state}'


KINDS = {"child": EvidenceKind(_words, shared=True)}
