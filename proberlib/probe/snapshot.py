"""The state of one nginx at one moment, whichever source it came from, and its form as a file that users keep."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol, cast

from proberlib.errors import GaugeUnavailable, ProberError, UsageError
from proberlib.probe import gauges
from proberlib.probe.gauges import Unavailable, Value
from proberlib.text import read_up_to

_MAX_FILE_BYTES = 16 << 20

Role = Literal["master", "worker", "retiring", "helper"]
# How much is listed beside the numbers: nothing, what each counted thing is, or also the text that it holds.
Detail = Literal["numbers", "inventory", "contents"]


class NoSnapshot(ProberError):
    """The server is gone, or its probe gave no document."""


class Item(NamedTuple):
    """One kind of thing that a process holds. `evidence` turns the ones that multiplied into words."""

    kind: str
    label: str
    note: str = ""


class ProcessSnapshot(NamedTuple):
    pid: int
    role: Role
    values: Mapping[str, Value]
    inventory: Mapping[Item, int] = {}

    def path_of(self, name: str) -> str:
        """The dotted path for a path or a leaf name. Of several leaves, the document's first counts."""
        if name in self.values:
            return name
        return next((path for path in self.values if path.rpartition(".")[2] == name), name)

    def get(self, name: str) -> Value:
        path = self.path_of(name)
        return self.values[path] if path in self.values else gauges.unknown(name)

    def number(self, name: str) -> int:
        """The gauge's value. Raises GaugeUnavailable, naming the gauge, if it is anything but a number."""
        value = self.get(name)
        if isinstance(value, Unavailable):
            raise GaugeUnavailable(f'gauge "{name}" is unavailable: {value.reason}')
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise GaugeUnavailable(f'gauge "{name}" is {value!r}, not a number')
        return cast(int, value)


class Difference(NamedTuple):
    pid: int
    role: str
    gauge: str
    before: int
    after: int
    amount: int


class Snapshot:
    """`snapshot["fds"]` is the sum over all workers, or `Unavailable`; `.workers` and `.master` give each."""

    def __init__(self, processes: Iterable[ProcessSnapshot], answered_by: int | None = None) -> None:
        self.processes = tuple(processes)
        self.workers = tuple(process for process in self.processes if process.role == "worker")
        self.master = next((process for process in self.processes if process.role == "master"), None)
        self._answered_by = answered_by

    def __repr__(self) -> str:
        return f"<Snapshot of {', '.join(f'{process.role} {process.pid}' for process in self.processes)}>"

    def __getitem__(self, name: str) -> Value:
        if not self.workers:
            return Unavailable("nginx has no worker")
        values = [worker.get(name) for worker in self.workers]
        for value in values:
            if isinstance(value, Unavailable):
                return value
        if gauges.is_summed(self.workers[0].path_of(name)) and all(type(v) in (int, float) for v in values):
            return sum(cast("list[int]", values))
        return values[0]

    def number(self, name: str) -> int:
        """As `snapshot[name]`, but raises GaugeUnavailable for anything that is not a number."""
        return ProcessSnapshot(0, "worker", {name: self[name]}).number(name)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as `proberlib snapshot --json` does."""
        with open(path, "w") as file:
            print(as_json(self), file=file)

    def since(self, earlier: Snapshot | str | os.PathLike[str]) -> list[Difference]:
        """Each number that has changed since another snapshot or a saved one, in the processes that both hold."""
        if not isinstance(earlier, Snapshot):
            earlier = load(earlier)
        found: dict[tuple[int, str], Difference] = {}
        for old, new in pairs(earlier, self):
            for path, now in new.values.items():
                then, gauge = old.values.get(path), gauges.find(path)
                if type(then) is not int or type(now) is not int or then == now:
                    continue
                if gauge and gauge.scope == "server":
                    # Every process holds the same value, which is given once.
                    found.setdefault((0, path), Difference(new.pid, "server", path, then, now, now - then))
                else:
                    found[new.pid, path] = Difference(new.pid, new.role, path, then, now, now - then)
        return list(found.values())

    def of_master(self) -> Snapshot:
        """The master alone, in the place of the workers, so that whatever judges them can judge it."""
        if self.master is None:
            raise NoSnapshot("there is no master to read: nginx runs without one, or is known only by its probe")
        return Snapshot([self.master._replace(role="worker")])

    @property
    def answering(self) -> ProcessSnapshot:
        """The worker that answered the probe request, or the first if there was no request."""
        answered = (process for process in self.processes if process.pid == self._answered_by)
        return next(answered, None) or self.workers[0]


class Source(Protocol):
    def snapshot(self, names: Sequence[str] | None = None, detail: Detail = "numbers") -> Snapshot:
        """At least the gauges in `names`; all of them for None. Raises NoSnapshot."""


class OutsideSource(Protocol):
    def snapshot(
        self, names: Sequence[str] | None = None, detail: Detail = "numbers", worker: int | None = None
    ) -> Snapshot:
        """As a Source, for every process. `worker` picks that worker's master when there are several."""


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


def load(path: str | os.PathLike[str]) -> Snapshot:
    # The shell helpers use this file, and start faster without pathlib.
    from pathlib import Path

    data = read_up_to(Path(path), _MAX_FILE_BYTES)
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
