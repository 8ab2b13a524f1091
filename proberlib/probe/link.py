"""The client end of the runner's private socket. Under Yama only the runner, an ancestor, may read nginx."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from proberlib.errors import ProberError
from proberlib.probe.gauges import Unavailable, UnavailableKind
from proberlib.probe.snapshot import Detail, Item, NoSnapshot, ProcessSnapshot, Snapshot
from proberlib.process.channel import ask
from proberlib.settings import Settings

_NO_ANSWER = "the runner named by PROBER_SOCKET does not answer"


class RunnerLink:
    def __init__(self, path: str) -> None:
        self._path = path

    @classmethod
    def of(cls, settings: Settings) -> RunnerLink | None:
        """None outside a scenario."""
        return cls(settings.runner_socket) if settings.runner_socket else None

    def call(self, verb: str, **arguments: object) -> Any:
        try:
            reply = ask(self._path, verb, arguments)
        except OSError as error:
            raise NoSnapshot(f"{_NO_ANSWER}: {error}") from None
        if not reply:
            raise NoSnapshot(f"{_NO_ANSWER}: it hung up")
        if "error" not in reply:
            return reply["result"]
        if verb == "snapshot":
            raise NoSnapshot(reply["error"])
        raise ProberError(reply["error"])

    def snapshot(
        self, names: Sequence[str] | None = None, detail: Detail = "numbers", worker: int | None = None
    ) -> Snapshot:
        names = None if names is None else list(names)
        return from_message(self.call("snapshot", names=names, detail=detail, worker=worker))


def to_message(snapshot: Snapshot) -> list[Any]:
    """What the runner sends. Unlike a saved snapshot, it has the inventories, and its form may change."""
    processes = []
    for pid, role, values, inventory in snapshot.processes:
        sent: dict[str, object] = dict(values)
        for path, value in values.items():
            if isinstance(value, Unavailable):
                sent[path] = {"reason": value.reason, "kind": value.kind.value}
        processes.append([pid, role, sent, [(tuple(item), count) for item, count in inventory.items()]])
    return processes


def from_message(received: list[Any]) -> Snapshot:
    processes = []
    for pid, role, values, inventory in received:
        for path, value in values.items():
            if isinstance(value, dict):
                values[path] = Unavailable(value["reason"], UnavailableKind(value["kind"]))
        processes.append(ProcessSnapshot(pid, role, values, {Item(*item): count for item, count in inventory}))
    return Snapshot(processes)
