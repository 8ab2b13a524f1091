"""What a watch hands back: a hunt's report with one trial, and how each gauge went."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, get_args

from proberlib.hunting.findings import Finding, Key
from proberlib.hunting.results import Report, Settled, Trial
from proberlib.watching import floors
from proberlib.watching.floors import State
from proberlib.watching.followed import Course
from proberlib.watching.readings import gauge_of

# Flat must rule out at least a leak of one of these on every request.
COUNTED = ("connections_used", "fds", "timers", "heap_chunks")
_PLOTTED = 32
_STATES: tuple[State, ...] = get_args(State)


class GaugeRow(NamedTuple):
    """One gauge of the workers, or of the master."""

    key: Key
    worst: Course
    alike: Sequence[Course]
    """Those that went the same way at the same time, `worst` among them."""

    @property
    def state(self) -> State:
        return self.worst.trend.state

    @property
    def per_second(self) -> float:
        return sum(course.trend.per_second for course in self.alike)

    @property
    def rules_out_one_in(self) -> int:
        hidden = sum(course.trend.hidden for course in self.alike)
        return self.worst.trend.ops // (hidden + 1)


def rank(course: Course) -> tuple[int, float]:
    """Lowest for the course that matters most."""
    trend = course.trend
    return _STATES.index(trend.state), -(trend.per_second if trend.state == "growing" else trend.ops)


def rows_of(courses: Iterable[Course]) -> list[GaugeRow]:
    by_key = defaultdict(list)
    for course in courses:
        by_key[course.key].append(course)
    rows = []
    for key, of_key in by_key.items():
        worst = min(of_key, key=rank)
        middle = (worst.trend.first.seconds + worst.trend.last.seconds) / 2
        same = [one for one in of_key if one.trend.state == worst.trend.state]
        rows.append(
            GaugeRow(key, worst, [one for one in same if one.trend.first.seconds <= middle <= one.trend.last.seconds])
        )
    return sorted(rows, key=lambda row: row.key.process != "worker")


@dataclass(frozen=True)
class WatchReport(Report):
    job = "watch"

    rows: Sequence[GaugeRow] = ()
    master: int = 0
    reloads: int = 0
    remarks: Sequence[str] = ()
    hunt: str | None = None
    """The command that could find the line."""


def conclude(trial: Trial, rows: Sequence[GaugeRow], meant_to_fill: Collection[str]) -> None:
    """Fills in the trial's series, findings and doubt."""
    judged = [row for row in rows if row.key.gauge not in meant_to_fill]
    for row in rows:
        points = row.worst.points
        trial.series[row.key] = [(point.ops - points[0].ops, point.value) for point in floors.thinned(points, _PLOTTED)]
    for row in judged:
        trend = row.worst.trend
        if row.state == "growing" and row.worst.facts is not None:
            trial.findings.append(_finding(trial, row))
        elif row.state == "settled":
            trial.settled.append(Settled(row.key, trend.settled_growth, trend.first.ops - row.worst.points[0].ops))
    counted = [row for row in judged if row.key.process == "worker" and row.key.gauge in COUNTED]
    trial.quiet_ops = min((row.worst.trend.ops for row in counted), default=0)
    trial.rules_out_one_in = min((row.rules_out_one_in for row in counted), default=trial.ops)
    trial.doubt = trial.doubt or _doubt(trial, judged)


def _finding(trial: Trial, row: GaugeRow) -> Finding:
    trend = row.worst.trend
    finding = trial.finding(Key(row.key.process, gauge_of(row.key.gauge)), 0, row.worst.facts or (), trend.ops or 1)
    per_op = sum(one.trend.growth / one.trend.ops for one in row.alike if one.trend.ops)
    return replace(
        finding,
        unit="reload" if row.key.process == "master" else trial.unit,
        per_op=round(per_op, 6),
        ops=trend.ops,
        per_second=round(row.per_second, 6),
        seconds_to_limit=row.worst.seconds_to_limit,
        limit=row.worst.limit,
    )


def _doubt(trial: Trial, rows: Sequence[GaugeRow]) -> str | None:
    by_state: Mapping[State, list[str]] = defaultdict(list)
    for row in rows:
        if row.key.process == "worker":
            by_state[row.state].append(" ".join(row.key))
    if all(row.state == "unknown" for row in rows if row.key.process == "worker" and row.worst.is_of_one_process):
        return f"no worker was read {floors.MIN_POINTS} times; watch for longer, or lower --every"
    if names := by_state["unknown"]:
        return f"too few readings of {', '.join(names)} were whole; watch for longer, or --ignore them"
    if names := by_state["rising"]:
        return f"{', '.join(names)} rose lately, but not steadily, as a cache that fills does too; watch for longer"
    if names := by_state["with load"]:
        return f"{', '.join(names)} grew, but so did the number of clients; watch for longer, or at a steadier time"
    if trial.rules_out_one_in < 1:
        return f"{trial.ops} {trial.unit}s are too few to show a leak on each; watch for longer, or at a busier time"
    return None
