"""A snapshot as a file that users keep, and what has changed since."""

from __future__ import annotations

import json
from pathlib import Path
from typing import NamedTuple

from proberlib.errors import UsageError
from proberlib.probe import gauges
from proberlib.probe.gauges import Unavailable
from proberlib.probe.snapshot import ProcessSnapshot, Snapshot
from proberlib.text import read_up_to

_MAX_BYTES = 16 << 20


class Difference(NamedTuple):
    pid: int
    role: str
    gauge: str
    before: int
    after: int
    amount: int


def paths(snapshot: Snapshot) -> list[str]:
    known = [gauge.path for gauge in gauges.ALL]
    return list(dict.fromkeys([*known, *(path for process in snapshot.processes for path in process.values)]))


def as_json(snapshot: Snapshot) -> str:
    processes = []
    for process in snapshot.processes:
        values = {path: process.get(path) for path in paths(snapshot)}
        processes.append(
            {
                "pid": process.pid,
                "role": process.role,
                "gauges": {path: value for path, value in values.items() if not isinstance(value, Unavailable)},
                "unavailable": {path: value.reason for path, value in values.items() if isinstance(value, Unavailable)},
            }
        )
    return json.dumps({"version": 1, "processes": processes}, indent=1)


def load(path: Path) -> Snapshot:
    data = read_up_to(path, _MAX_BYTES)
    try:
        document = json.loads(data)
        if document["version"] != 1:
            raise UsageError(f"{path} has a format that this release does not know; upgrade proberlib")
        return Snapshot(
            ProcessSnapshot(
                int(process["pid"]),
                process["role"],
                {**process["gauges"], **{name: Unavailable(str(why)) for name, why in process["unavailable"].items()}},
            )
            for process in document["processes"]
        )
    except UsageError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError):
        raise UsageError(f"{path} is not the output of `proberlib snapshot PID --json`") from None


def pairs(before: Snapshot, after: Snapshot) -> list[tuple[ProcessSnapshot, ProcessSnapshot]]:
    """The processes that are in both. A new worker starts from its own values, so it is compared with no other."""
    earlier = {process.pid: process for process in before.processes}
    if not (found := [(earlier[process.pid], process) for process in after.processes if process.pid in earlier]):
        raise UsageError("the two snapshots have no process in common: they are of two servers, or nginx was restarted")
    return found


def differences(before: Snapshot, after: Snapshot) -> list[Difference]:
    """A gauge of the server as a whole is given once."""
    found: dict[tuple[int, str], Difference] = {}
    for old, new in pairs(before, after):
        for path, now in new.values.items():
            then, gauge = old.values.get(path), gauges.find(path)
            if type(then) is int and type(now) is int and then != now:
                is_shared = gauge is not None and gauge.scope == "server"
                difference = Difference(new.pid, "server" if is_shared else new.role, path, then, now, now - then)
                found.setdefault((0 if is_shared else new.pid, path), difference)
    return list(found.values())
