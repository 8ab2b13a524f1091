"""Anonymous memory, from the kernel's own counters. Unlike `smaps`, this takes no walk over the process's pages."""

from __future__ import annotations

from proberlib.probe import procfs
from proberlib.probe.sections import Process, Reading


def read(process: Process) -> Reading:
    return Reading({"anon_kb": procfs.anonymous_kb(process.pid)})
