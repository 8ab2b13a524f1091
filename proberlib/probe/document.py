"""The classic probe document. Its -1 for "unavailable" is converted here and exists nowhere else."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from proberlib.probe import gauges
from proberlib.probe.gauges import Unavailable, Value
from proberlib.probe.snapshot import NoSnapshot, ProcessSnapshot

PROBE_URI = "/__probe"
# With no probe module, nginx only says which worker answered; the rest is read from outside.
STUB_DIRECTIVES = """default_type application/json; return 200 '{"flavor":"nginx","pid":$pid}';"""
SENTINEL = -1


def parse(body: bytes) -> ProcessSnapshot:
    try:
        document = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise NoSnapshot(f"the probe's body is not JSON ({error}): {body[:60]!r}") from None
    if not isinstance(document, dict) or type(document.get("pid")) is not int:
        raise NoSnapshot(f'the probe document has no "pid": {body[:60]!r}')
    return ProcessSnapshot(document["pid"], "worker", dict(_leaves(document, "")))


def _leaves(node: dict[str, Any], prefix: str) -> Iterator[tuple[str, Value]]:
    for key, value in node.items():
        path = prefix + key
        if isinstance(value, dict):
            yield from _leaves(value, path + ".")
        elif value == SENTINEL and (gauge := gauges.find(path)) and gauge.sentinel:
            yield path, Unavailable("the worker's probe gave -1, as it does when it has no spare descriptor")
        else:
            yield path, value


def is_stub(process: ProcessSnapshot) -> bool:
    return process.values.keys() <= {"flavor", "pid"}


def render(process: ProcessSnapshot) -> str:
    """The document as a module's probe prints it. An unavailable gauge with no sentinel is left out."""
    document: dict[str, Any] = {}
    for gauge in gauges.CLASSIC:
        value = process.get(gauge.path)
        if isinstance(value, Unavailable):
            if not gauge.sentinel:
                continue
            value = SENTINEL
        group, _, leaf = gauge.path.rpartition(".")
        if group:
            document.setdefault(group, {})[leaf] = value
        else:
            document[leaf] = value
    return json.dumps(document, separators=(",", ":"), ensure_ascii=False)
