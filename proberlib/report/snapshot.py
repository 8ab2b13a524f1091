"""A snapshot as a table, and what has changed since an earlier one."""

from __future__ import annotations

import json

from proberlib.probe.gauges import Unavailable, Value
from proberlib.probe.snapshot import ProcessSnapshot, Snapshot, pairs, paths
from proberlib.report.table import table
from proberlib.text import one_line


def as_table(snapshot: Snapshot) -> str:
    reasons: list[str] = []

    def cell(value: Value) -> str:
        if not isinstance(value, Unavailable):
            return value if isinstance(value, str) else json.dumps(value)
        if value.reason not in reasons:
            reasons.append(value.reason)
        return f"unavailable[{reasons.index(value.reason) + 1}]"

    rows = [["gauge", *(process.role for process in snapshot.processes)]]
    rows += [[path, *(cell(process.get(path)) for process in snapshot.processes)] for path in paths(snapshot)]
    return "\n".join([*table(rows), "", *(f"[{number}] {reason}" for number, reason in enumerate(reasons, 1))]).rstrip()


def _only_in(snapshot: Snapshot, other: Snapshot) -> list[ProcessSnapshot]:
    pids = {process.pid for process in other.processes}
    return [process for process in snapshot.processes if process.pid not in pids]


def _not_compared(before: Snapshot, after: Snapshot) -> dict[str, str]:
    """The workers' gauges that either snapshot lacks, though they could have been read."""
    reasons = {}
    for pair in pairs(before, after):
        if pair[1].role == "master":
            continue
        for path in paths(after):
            missing = [value for process in pair if isinstance(value := process.values.get(path), Unavailable)]
            if missing and path != "config_generation" and not path.startswith("zone."):
                reasons[path] = missing[-1].reason
    return reasons


def changes_as_table(before: Snapshot, after: Snapshot) -> str:
    rows = [
        [
            one.role if one.role == "server" else f"{one.role} {one.pid}",
            one.gauge,
            f"{one.before}",
            f"{one.after}",
            f"{one.amount:+}",
        ]
        for one in after.since(before)
    ]
    lines = table([["process", "gauge", "before", "after", "change"], *rows]) if rows else ["No gauge has changed."]
    for word, processes in ("Gone", _only_in(before, after)), ("New", _only_in(after, before)):
        if processes:
            lines.append(f"{word}: {', '.join(f'{one.role} {one.pid}' for one in processes)}.")
    by_reason: dict[str, list[str]] = {}
    for path, reason in _not_compared(before, after).items():
        by_reason.setdefault(reason, []).append(path)
    lines += [f"Not compared: {', '.join(names)}: {reason}." for reason, names in by_reason.items()]
    return "\n".join(map(one_line, lines))


def changes_as_json(before: Snapshot, after: Snapshot) -> str:
    document = {
        "version": 1,
        "changes": [difference._asdict() for difference in after.since(before)],
        "gone": [process.pid for process in _only_in(before, after)],
        "new": [process.pid for process in _only_in(after, before)],
        "not_compared": _not_compared(before, after),
    }
    return json.dumps(document, indent=1)
