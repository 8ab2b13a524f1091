"""Open descriptors."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from proberlib.probe import procfs, sockets
from proberlib.probe.checkpoints import checkpoint
from proberlib.probe.evidence import Change, EvidenceKind, counted, without_numbers
from proberlib.probe.sections import Process, Reading, unavailable
from proberlib.probe.snapshot import Item, ProcessSnapshot

_KIND_BY_PREFIX = {"socket:": "socket", "/": "file", "anon_inode:": "anon", "": "other"}
_MAX_SIMILAR_NAMES = 3


def read(process: Process) -> Reading:
    paths = {kind: f"fds_by_kind.{kind}" for kind in _KIND_BY_PREFIX.values()}
    try:
        targets = _targets(process.pid)
    except PermissionError as error:
        # Root may list the descriptors of a process whose links it may not follow.
        denied = dict.fromkeys(paths.values(), unavailable(error, process.pid))
        return Reading({"fds": len(procfs.descriptors(process.pid)), **denied})
    kinds = Counter(next(k for prefix, k in _KIND_BY_PREFIX.items() if t.startswith(prefix)) for t in targets)
    values = {"fds": len(targets), **{path: kinds[kind] for kind, path in paths.items()}}
    return Reading(values, [Item("fd", target) for target in targets])


def _targets(pid: int) -> list[str]:
    targets = []
    for descriptor in procfs.descriptors(pid):
        checkpoint()
        if target := procfs.descriptor_target(pid, descriptor):
            targets.append(target)
    return targets


def _opened(change: Change) -> Counter[Item]:
    """A socket or pipe that merely took another's place has a new inode, but is no gain."""
    return _grouped(change.gained("fd"), change.after) - _grouped(change.lost("fd"), ())


def _grouped(items: Counter[Item], processes: Sequence[ProcessSnapshot]) -> Counter[Item]:
    table = {}
    if processes and any(item.label.startswith("socket:") for item in items):
        table = sockets.tcp_sockets(processes[0].pid)
    listening = {entry.port for entry in table.values() if entry.state == "LISTEN"}
    patterns = Counter(without_numbers(item.label) for item in items)

    grouped: Counter[Item] = Counter()
    for item, count in items.items():
        label = item.label
        entry = table.get(label)
        if entry and entry.port in listening:
            label = f"TCP socket from {entry.peer_host} to port {entry.port}, {entry.state}"
        elif entry:
            label = f"TCP socket to {entry.peer_host}:{entry.peer_port}, {entry.state}"
        elif label.startswith("socket:"):
            label = "socket with no TCP peer (never connected, reset, UDP or unix)"
        elif not label.startswith("/"):
            label = re.sub(r"^anon_inode:\[?|:\[\d+\]$|\]$", "", label)
        elif patterns[without_numbers(label)] > _MAX_SIMILAR_NAMES:
            label = without_numbers(label)
        grouped[Item("fd", label)] += count
    return grouped


KINDS = {"fd": EvidenceKind(lambda item, n: f"{counted(n, 'descriptor')}: {item.label}", _opened)}
