"""What a process has mapped, beside its heap."""

from __future__ import annotations

from proberlib.probe import procfs
from proberlib.probe.sections import Process, Reading

_ANONYMOUS = ("", "/dev/zero (deleted)")


def read(process: Process) -> Reading:
    anonymous = [m for m in procfs.mappings(process.pid) if m.path in _ANONYMOUS or m.path.startswith("[anon")]
    return Reading({"mapped_kb": sum(m.end - m.start for m in anonymous if "w" in m.permissions) // 1024})
