"""Which process this is, and its threads."""

from __future__ import annotations

from proberlib.probe import procfs
from proberlib.probe.memory import PAGE_SIZE
from proberlib.probe.sections import Process, Reading


def read(process: Process) -> Reading:
    status = procfs.status(process.pid)
    return Reading({"pid": process.pid, "ppid": status.ppid, "page_size": PAGE_SIZE, "threads": status.threads})
