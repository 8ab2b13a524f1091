"""A snapshot as a table, or as JSON."""

from __future__ import annotations

import json

from proberlib.probe import gauges
from proberlib.probe.gauges import Unavailable, Value
from proberlib.probe.snapshot import Snapshot
from proberlib.report.table import table


def _paths(snapshot: Snapshot) -> list[str]:
    known = [gauge.path for gauge in gauges.ALL]
    return list(dict.fromkeys([*known, *(path for process in snapshot.processes for path in process.values)]))


def as_table(snapshot: Snapshot) -> str:
    reasons: list[str] = []

    def cell(value: Value) -> str:
        if not isinstance(value, Unavailable):
            return value if isinstance(value, str) else json.dumps(value)
        if value.reason not in reasons:
            reasons.append(value.reason)
        return f"unavailable[{reasons.index(value.reason) + 1}]"

    rows = [["gauge", *(process.role for process in snapshot.processes)]]
    rows += [[path, *(cell(process.get(path)) for process in snapshot.processes)] for path in _paths(snapshot)]
    return "\n".join([*table(rows), "", *(f"[{number}] {reason}" for number, reason in enumerate(reasons, 1))]).rstrip()


def as_json(snapshot: Snapshot) -> str:
    processes = []
    for process in snapshot.processes:
        values = {path: process.get(path) for path in _paths(snapshot)}
        processes.append(
            {
                "pid": process.pid,
                "role": process.role,
                "gauges": {path: value for path, value in values.items() if not isinstance(value, Unavailable)},
                "unavailable": {path: value.reason for path, value in values.items() if isinstance(value, Unavailable)},
            }
        )
    return json.dumps({"version": 1, "processes": processes}, indent=1)
