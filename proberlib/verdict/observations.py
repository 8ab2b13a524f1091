"""What trials, suites and watches hand to `decide`. These hold facts only, and nothing changes them afterwards."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from proberlib.verdict.causes import Sighting
from proberlib.verdict.code import ModuleCode
from proberlib.verdict.coverage import Landing, Locations
from proberlib.verdict.doubts import Doubt
from proberlib.verdict.findings import Finding, Key, Label


class Settled(NamedTuple):
    """Growth that stopped."""

    key: Key
    growth: int
    by_ops: int


class Claim(NamedTuple):
    """These gauges would have shown a leak on one operation in `one_in`, or more often."""

    gauges: tuple[str, ...]
    unit: str
    one_in: int


class Quiet(NamedTuple):
    """The stretch at the end of a trial in which nothing grew."""

    ops: int = 0
    claims: Sequence[Claim] = ()
    settled: Sequence[Settled] = ()
    is_shortened: bool = False
    """Whether each operation took so long that there was time for fewer than --ops of them."""

    @property
    def rules_out_one_in(self) -> int:
        return min((claim.one_in for claim in self.claims), default=0)


@dataclass(frozen=True)
class Traffic:
    """How a trial's requests were answered."""

    target: str = ""
    """The path that was requested. The label may show the name of a request file instead."""
    statuses: Counter[int] = field(default_factory=Counter)
    served: int = 0
    """The replies that were no error, or an expected one."""
    landings: Sequence[Landing] = ()


class CallSites(NamedTuple):
    """The calls that can fail, in one trial of `faults`."""

    ids: frozenset[str] = frozenset()
    tried_ids: frozenset[str] = frozenset()
    handled_ids: frozenset[str] = frozenset()
    skipped: int = 0
    """Another trial of the hunt has tried these."""
    growing_anyway: Sequence[str] = ()
    """The gauges that grow even when nothing fails."""

    @property
    def tried(self) -> int:
        return len(self.tried_ids)


class Checker(NamedTuple):
    """The tool that `memcheck` ran under."""

    name: str
    cannot_see: str


@dataclass(frozen=True)
class Observation:
    """All that one trial saw."""

    label: Label
    ops: int = 0
    seconds: float = 0.0
    findings: Sequence[Finding] = ()
    doubts: Sequence[Doubt] = ()
    sightings: Sequence[Sighting] = ()
    untraced: str | None = None
    """Why its findings have no stack."""
    is_provisional: bool = False
    """It was convicted before a cache could have filled, which holds only if another trial has shown its causes."""
    traffic: Traffic = field(default_factory=Traffic)
    quiet: Quiet = field(default_factory=Quiet)
    sites: CallSites | None = None
    checker: Checker | None = None
    series: Mapping[Key, Sequence[tuple[int, int]]] = field(default_factory=dict)
    """For each gauge, its value after so many operations."""
    not_measured: Mapping[str, str] = field(default_factory=dict)
    logged: Sequence[str] = ()
    """Severe log lines that are no finding."""
    left_out: Sequence[NotRun] = ()
    """The parts of its work that did not apply."""
    suspects: Sequence[Sequence[int]] = ()
    """For a mix that went wrong: the numbers of the parts that may be to blame. Those in one group behaved alike."""


class NotRun(NamedTuple):
    operation: str
    path: str | None = None
    reason: str | None = None
    """Why it does not apply. None for one that is no default and was not asked for."""
    shapes: tuple[str, ...] | None = None
    """Of `variety`: those that were left out, while others may have been sent."""


@dataclass(frozen=True)
class BlockRun:
    """What came of one block of a suite."""

    file: str
    line: int
    name: str
    observations: Sequence[Observation] = ()
    not_run: Sequence[NotRun] = ()
    obstacle: Doubt | None = None
    """Why it was not hunted to the end."""
    seconds: float = 0.0
    rerun: str = ""
    """The command that hunts this block alone."""
    stand_ins: Sequence[str] = ()
    """The protocols in which it talked to a fake upstream."""

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}"


class TrendRow(NamedTuple):
    """How one gauge of the workers, or of the master, went during a watch."""

    key: Key
    trend: str
    floor: int
    per_second: float | None
    """None unless the floor was still rising at the end."""
    is_notable: bool = True
    """A master seldom moves, so a table shows its gauges only where it did."""


class Watched(NamedTuple):
    master: int
    reloads: int
    rows: Sequence[TrendRow]
    hunt: str | None
    """The command that could find the line of what was found."""


@dataclass(frozen=True)
class Run:
    """All that one command observed."""

    observations: Sequence[Observation] = ()
    not_run: Sequence[NotRun] = ()
    blocks: Sequence[BlockRun] = ()
    locations: Locations = field(default_factory=Locations)
    code: Sequence[ModuleCode] = ()
    watched: Watched | None = None
    changes: Mapping[str, int] = field(default_factory=dict)
    """How many directives of a real conf were changed, for each reason."""
    gaps: Sequence[str] = ()
    """The parts of a real conf that are missing here. Any of them could hold the code that leaks."""
    remarks: Sequence[str] = ()
    """Sentences for the report that have no bearing on the verdict."""
    command: str = "hunt"
    is_partial: bool = False
    """The user interrupted it."""
