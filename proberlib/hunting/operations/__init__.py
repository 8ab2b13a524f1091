"""The things that a hunt does over and over. A new one is a file in this folder and a line in OPERATIONS."""

from __future__ import annotations

import importlib
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple, get_args

from proberlib.errors import UsageError
from proberlib.hunting.workload import Workload

if TYPE_CHECKING:
    from proberlib.hunting.operations.base import Operation

# What an operation is run on: each path, each given request, each of both, or the server as a whole.
# A hunt takes them in this order, so that reloads come last: they end the workers, with whatever those had kept.
Scope = Literal["path", "request", "workload", "server"]
ALL = "all"


class Entry(NamedTuple):
    home: str
    """MODULE.CLASS in this folder, which is imported only if the operation runs."""
    scope: Scope
    is_default: bool = False

    def load(self) -> type[Operation]:
        module, _, name = self.home.partition(".")
        found: type[Operation] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
        return found

    def takes(self, workload: Workload) -> bool:
        if self.scope == "workload":
            return not workload.is_guessed or workload.seen in ("served", "alone")
        return self.scope == ("request" if workload.requests else "path")


OPERATIONS = {
    "get": Entry("request.Get", "path", is_default=True),
    "post": Entry("request.Post", "path", is_default=True),
    "keepalive": Entry("keepalive.KeepAlive", "path", is_default=True),
    "abort": Entry("abort.Abort", "path", is_default=True),
    "http2": Entry("http2.Http2", "path", is_default=True),
    "hold": Entry("hold.Hold", "path"),
    "websocket": Entry("websocket.WebSockets", "path"),
    "busy-reload": Entry("busy_reload.BusyReload", "path"),
    "request": Entry("request.RequestOperation", "request", is_default=True),
    "timers": Entry("timers.Timers", "workload", is_default=True),
    "upstream": Entry("upstream.Upstream", "workload"),
    "faults": Entry("faults.Faults", "workload"),
    "reload": Entry("reload.Reload", "server", is_default=True),
}


class Step(NamedTuple):
    """One trial to be run."""

    operation: str
    workload: Workload
    way: str = ""
    """Which of the operation's `ways`, if it has several."""

    @property
    def path(self) -> str | None:
        entry = OPERATIONS.get(self.operation)
        is_of_server = entry and (entry.scope == "server" or (self.way and self.way in entry.load().server_ways))
        return None if is_of_server else self.workload.name or None

    def load(self) -> type[Operation]:
        if self.workload.parts:
            return Entry("mix.Mix", "path").load()
        is_replay = self.operation == "request" and self.workload.exchanges
        return (Entry("replay.Replay", "request") if is_replay else OPERATIONS[self.operation]).load()


def find(name: str) -> Entry:
    if name not in OPERATIONS:
        raise UsageError(f"no operation {name!r}; there are {', '.join(OPERATIONS)}")
    return OPERATIONS[name]


def choose(named: Collection[str]) -> list[str]:
    """The operations that --op asks for. A request that the user gave is always sent."""
    if not named:
        return [name for name, entry in OPERATIONS.items() if entry.is_default]
    names = [name for word in named for name in (OPERATIONS if word == ALL else [word]) if find(name)]
    return list(dict.fromkeys([*names, "request"]))


def plan(names: Sequence[str], workloads: Sequence[Workload]) -> list[Step]:
    pairs: list[tuple[str, Workload]] = []
    first = next(iter(workloads), Workload("", "/"))
    for scope in get_args(Scope):
        of_scope = [name for name in names if OPERATIONS[name].scope == scope]
        if scope == "server":
            pairs += [(name, first) for name in of_scope]
        else:
            pairs += [(name, one) for one in workloads for name in of_scope if OPERATIONS[name].takes(one)]
    steps = [Step(name, workload, way) for name, workload in pairs for way in OPERATIONS[name].load().ways]
    return steps + [Step(name, first, way) for name in names for way in OPERATIONS[name].load().server_ways]
