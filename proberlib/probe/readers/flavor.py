"""The name and version of the server, from the Server header in its binary."""

from __future__ import annotations

import re
from pathlib import Path

from proberlib.probe.gauges import Value
from proberlib.probe.memory import Unreadable
from proberlib.probe.sections import Process, Reading

# A patched build may add a remark, as in "nginx/1.25.3 (no pool)".
_SERVER_HEADER = re.compile(rb"Server: (\w+)/([\w.]+)(?: [ -~]*)?\r\n")
_known: dict[tuple[int, int], dict[str, Value]] = {}


def read(process: Process) -> Reading:
    try:
        binary = Path(process.raw_memory.executable[0])
    except PermissionError:
        binary = Path(f"/proc/{process.pid}/exe")
    stat = binary.stat()
    key = (stat.st_ino, stat.st_mtime_ns)
    if key not in _known:
        match = _SERVER_HEADER.search(binary.read_bytes())
        if not match:
            raise Unreadable("the binary holds no Server header to take the name and version from")
        flavor = "angie" if match[1].lower() == b"angie" else "nginx"
        _known[key] = {"flavor": flavor, "flavor_version": match[2].decode()}
    return Reading(_known[key])
