"""A step: one trial that is yet to be run."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple

from proberlib.conf.flags import Flag
from proberlib.hunting.plan.workload import PathWorkload, Workload
from proberlib.verdict.findings import Label


class ServerKind(Enum):
    """Which of a hunt's servers a step needs. See `server/hunted.py`."""

    PLAIN = auto()
    UNCHAINED = auto()
    """A pass to another server of the conf leads to the fake upstream instead, which can misbehave."""
    VARIED = auto()
    SEALED = auto()


class Step(NamedTuple):
    operation: str
    workloads: tuple[Workload, ...]
    """With more than one, the step is a mix."""
    way: str = ""
    """Which of the operation's `ways`, if it has several."""
    is_of_server: bool = False
    """It acts on the server as a whole, and its workload only gives it some traffic."""
    server: ServerKind = ServerKind.PLAIN
    flags: tuple[Flag, ...] = ()
    """Directives that `explore` has added to that server's conf."""
    effort: float = 1
    """For a mix of shapes: its share of the usual tours, which is less in a large conf."""
    seeks_suspects: bool = True
    """For a mix of shapes: whether a finding is to be pinned on single shapes, instead of being traced in the mix."""
    is_part: bool = False
    """It takes turns with the other parts of a mix, so it sends one request at a time."""

    @property
    def is_mix(self) -> bool:
        return len(self.workloads) > 1

    @property
    def workload(self) -> Workload:
        return self.workloads[0]

    @property
    def path_workload(self) -> PathWorkload:
        """For an operation that is only ever planned for a path."""
        assert isinstance(self.workload, PathWorkload)
        return self.workload

    def on(self, *workloads: Workload) -> Step:
        return self._replace(workloads=workloads)

    def parts(self) -> list[Step]:
        """One step for each workload."""
        return [self._replace(workloads=(workload,), is_part=self.is_mix) for workload in self.workloads]

    def label(self, unit: str = "operation") -> Label:
        if self.is_of_server:
            return Label(self.operation, None, self.way, unit)
        # A mix of shapes has many workloads for each location.
        count = len({(workload.name, workload.listener) for workload in self.workloads})
        name = f"{count} locations" if count > 1 else self.workload.name
        places = dict.fromkeys(place for workload in self.workloads for place in workload.places)
        return Label(self.operation, name or None, self.way, unit, tuple(places))
