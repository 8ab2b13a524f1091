"""The operations by name, and the steps that they give. A new one is a file in this folder and a line in OPERATIONS."""

from __future__ import annotations

import importlib
from collections.abc import Collection, Sequence
from enum import Enum, auto
from typing import NamedTuple

from proberlib.errors import UsageError
from proberlib.hunting.operations.base import Operation
from proberlib.hunting.plan.step import Step
from proberlib.hunting.plan.workload import PathWorkload, Seen, Workload

ALL = "all"


class Scope(Enum):
    """What an operation is run on.

    A hunt takes the scopes in this order. Reloads come last, since they end the workers with whatever those had kept.
    """

    PATH = auto()
    REQUEST = auto()
    WORKLOAD = auto()
    """Each path, and each given request."""
    SERVER = auto()


class Entry(NamedTuple):
    home: str
    """The module and the class, which are imported only if the operation runs."""
    scope: Scope
    is_default: bool = False

    def load(self) -> type[Operation]:
        module, _, name = self.home.rpartition(".")
        found: type[Operation] = getattr(importlib.import_module(f"proberlib.hunting.{module}"), name)
        return found

    def takes(self, workload: Workload) -> bool:
        if self.scope is Scope.WORKLOAD:
            return not workload.is_guessed or workload.seen in (Seen.SERVED, Seen.ALONE)
        return isinstance(workload, PathWorkload) == (self.scope is Scope.PATH)


OPERATIONS = {
    "get": Entry("operations.request.Get", Scope.PATH, is_default=True),
    "post": Entry("operations.request.Post", Scope.PATH, is_default=True),
    "keepalive": Entry("operations.keepalive.KeepAlive", Scope.PATH, is_default=True),
    "abort": Entry("operations.abort.Abort", Scope.PATH, is_default=True),
    "http2": Entry("operations.http2.Http2", Scope.PATH, is_default=True),
    "hold": Entry("operations.hold.Hold", Scope.PATH),
    "websocket": Entry("operations.websocket.WebSockets", Scope.PATH),
    "busy-reload": Entry("operations.busy_reload.BusyReload", Scope.PATH),
    "request": Entry("operations.replay.GivenRequests", Scope.REQUEST, is_default=True),
    "timers": Entry("operations.timers.Timers", Scope.WORKLOAD, is_default=True),
    "upstream": Entry("operations.upstream.Upstream", Scope.WORKLOAD),
    "faults": Entry("faults.failing.Failing", Scope.WORKLOAD),
    "reload": Entry("operations.reload.Reload", Scope.SERVER, is_default=True),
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
    for scope in (Scope.PATH, Scope.REQUEST, Scope.WORKLOAD):
        for workload in workloads:
            for name in names:
                entry = OPERATIONS[name]
                if entry.scope is scope and entry.takes(workload):
                    steps += [Step(name, (workload,), way) for way in entry.load().ways]

    first = next(iter(workloads), PathWorkload.of_path("/"))
    steps += [Step(name, (first,), is_of_server=True) for name in names if OPERATIONS[name].scope is Scope.SERVER]
    for name in names:
        steps += [Step(name, (first,), way, is_of_server=True) for way in OPERATIONS[name].load().server_ways]
    return steps
