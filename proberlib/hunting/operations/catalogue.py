"""The operations by name, and the steps that they give. A new one is a file in this folder and a line in OPERATIONS."""

from __future__ import annotations

import importlib
from collections.abc import Collection, Sequence
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, NamedTuple

from proberlib.errors import UsageError
from proberlib.hunting.plan.step import Step
from proberlib.hunting.plan.workload import PathWorkload, Seen, Workload

if TYPE_CHECKING:
    from proberlib.hunting.operations.base import Operation
    from proberlib.hunting.passes import Pass

ALL = "all"
PLAIN_OPERATIONS = ("get", "request")
"""Those that send the workload as it is."""


class RunsOn(Enum):
    """What an operation is run on.

    A hunt takes them in this order. Reloads come late, since they end the workers with whatever those had kept.
    """

    PATH = auto()
    REQUEST = auto()
    WORKLOAD = auto()
    """Each path, and each given request."""
    SERVER = auto()
    SHAPES = auto()
    """Each shape of each workload, on servers of their own. `variety/plan.py` makes these steps."""
    LINES = auto()
    """The requests that a search finds, since they reach new lines. `explore/explorer.py` makes these steps."""
    STEPS = auto()
    """The steps of all the others, once each. It is a `Pass`, and no `Operation`."""


class Entry(NamedTuple):
    home: str
    """The module and the class, which are imported only if the operation runs."""
    runs_on: RunsOn
    is_default: bool = False

    def load(self) -> type[Operation]:
        found: type[Operation] = self._imported()
        return found

    def load_pass(self) -> type[Pass]:
        found: type[Pass] = self._imported()
        return found

    def _imported(self) -> Any:
        module, _, name = self.home.rpartition(".")
        return getattr(importlib.import_module(f"proberlib.hunting.{module}"), name)

    def takes(self, workload: Workload) -> bool:
        if self.runs_on is RunsOn.WORKLOAD:
            return not workload.is_guessed or workload.seen in (Seen.SERVED, Seen.ALONE)
        return isinstance(workload, PathWorkload) == (self.runs_on is RunsOn.PATH)


OPERATIONS = {
    "get": Entry("operations.request.Get", RunsOn.PATH, is_default=True),
    "post": Entry("operations.request.Post", RunsOn.PATH, is_default=True),
    "keepalive": Entry("operations.keepalive.KeepAlive", RunsOn.PATH, is_default=True),
    "abort": Entry("operations.abort.Abort", RunsOn.PATH, is_default=True),
    "http2": Entry("operations.http2.Http2", RunsOn.PATH, is_default=True),
    "hold": Entry("operations.hold.Hold", RunsOn.PATH),
    "websocket": Entry("operations.websocket.WebSockets", RunsOn.PATH),
    "busy-reload": Entry("operations.busy_reload.BusyReload", RunsOn.PATH),
    "request": Entry("operations.replay.GivenRequests", RunsOn.REQUEST, is_default=True),
    "timers": Entry("operations.timers.Timers", RunsOn.WORKLOAD, is_default=True),
    "upstream": Entry("operations.upstream.Upstream", RunsOn.WORKLOAD),
    "faults": Entry("faults.failing.Failing", RunsOn.WORKLOAD),
    "reload": Entry("operations.reload.Reload", RunsOn.SERVER, is_default=True),
    "variety": Entry("variety.operation.Variety", RunsOn.SHAPES, is_default=True),
    "explore": Entry("explore.operation.Explore", RunsOn.LINES, is_default=True),
    "memcheck": Entry("memcheck.memory_pass.MemoryPass", RunsOn.STEPS, is_default=True),
}


def choose(named: Collection[str]) -> list[str]:
    """The operations that --op asks for. A request that the user gave is always sent. Raises UsageError."""
    if not named:
        return [name for name, entry in OPERATIONS.items() if entry.is_default]
    names: list[str] = []
    for word in named:
        if word == ALL:
            names += OPERATIONS
        elif word in OPERATIONS:
            names.append(word)
        else:
            raise UsageError(f"no operation {word!r}; there are {', '.join(OPERATIONS)}")
    return list(dict.fromkeys([*names, "request"]))


def steps_for(names: Sequence[str], workloads: Sequence[Workload]) -> list[Step]:
    """One step for each way of each of these operations, on each workload that it takes."""
    steps = []
    names = [name for name in names if OPERATIONS[name].runs_on is not RunsOn.STEPS]
    for runs_on in (RunsOn.PATH, RunsOn.REQUEST, RunsOn.WORKLOAD):
        for workload in workloads:
            for name in names:
                entry = OPERATIONS[name]
                if entry.runs_on is runs_on and entry.takes(workload):
                    steps += [Step(name, (workload,), way) for way in entry.load().ways]

    first = next(iter(workloads), PathWorkload.of_path("/"))
    steps += [Step(name, (first,), is_of_server=True) for name in names if OPERATIONS[name].runs_on is RunsOn.SERVER]
    for name in names:
        steps += [Step(name, (first,), way, is_of_server=True) for way in OPERATIONS[name].load().server_ways]
    return steps
