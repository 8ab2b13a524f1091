"""The client end of the runner's private socket. Under Yama only the runner, an ancestor, may read nginx."""

from __future__ import annotations

import json
import os
import socket
from collections.abc import Callable, Sequence
from typing import Any

from proberlib.errors import ProberError
from proberlib.probe.gauges import Unavailable, UnavailableKind
from proberlib.probe.snapshot import Detail, Item, NoSnapshot, ProcessSnapshot, Snapshot
from proberlib.settings import Settings


def with_short_address(path: str, use: Callable[[str], None]) -> None:
    """Bind or connect to `path` by way of its folder, since an address holds only 107 bytes."""
    folder = os.open(os.path.dirname(path), os.O_PATH)
    try:
        use(f"/proc/self/fd/{folder}/{os.path.basename(path)}")
    finally:
        os.close(folder)


class RunnerLink:
    def __init__(self, path: str) -> None:
        self._path = path

    @classmethod
    def of(cls, settings: Settings) -> RunnerLink | None:
        """None outside a scenario."""
        return cls(settings.runner_socket) if settings.runner_socket else None

    def call(self, verb: str, **arguments: object) -> Any:
        # A connection per call: there is nothing to close, and no descriptor for a child to inherit.
        try:
            with socket.socket(socket.AF_UNIX) as sock:
                with_short_address(self._path, sock.connect)
                sock.sendall(json.dumps([verb, arguments]).encode() + b"\n")
                with sock.makefile("rb") as stream:
                    reply = json.loads(stream.readline())
        except (OSError, ValueError) as error:
            raise NoSnapshot(f"the runner named by PROBER_SOCKET does not answer: {error}") from None
        if "error" not in reply:
            return reply["result"]
        if verb == "snapshot":
            raise NoSnapshot(reply["error"])
        raise ProberError(reply["error"])

    def snapshot(
        self, names: Sequence[str] | None = None, detail: Detail = "numbers", worker: int | None = None
    ) -> Snapshot:
        return from_json(self.call("snapshot", names=names, detail=detail, worker=worker))


def to_json(snapshot: Snapshot) -> list[Any]:
    """What the runner sends. Unlike a saved snapshot, it has the inventories, and its form may change."""
    processes = []
    for pid, role, values, inventory in snapshot.processes:
        sent: dict[str, object] = dict(values)
        for path, value in values.items():
            if isinstance(value, Unavailable):
                sent[path] = {"reason": value.reason, "kind": value.kind.value}
        processes.append([pid, role, sent, list(inventory.items())])
    return processes


def from_json(received: list[Any]) -> Snapshot:
    processes = []
    for pid, role, values, inventory in received:
        for path, value in values.items():
            if isinstance(value, dict):
                values[path] = Unavailable(value["reason"], UnavailableKind(value["kind"]))
        processes.append(ProcessSnapshot(pid, role, values, {Item(*item): count for item, count in inventory}))
    return Snapshot(processes)
