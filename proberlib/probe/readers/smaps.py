"""Resident memory, as the kernel counts it."""

from __future__ import annotations

from proberlib.probe import procfs
from proberlib.probe.sections import Process, Reading


def read(process: Process) -> Reading:
    pss, private_dirty = procfs.memory_kb(process.pid)
    return Reading({"smaps.pss": pss, "smaps.private_dirty": private_dirty})
