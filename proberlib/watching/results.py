"""Turns the courses of a watch's gauges into what was observed: rows, findings, claims and doubts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, get_args

from proberlib.probe.evidence import in_words
from proberlib.text import format_duration
from proberlib.verdict.doubts import Doubt, DoubtKind
from proberlib.verdict.findings import Finding, Key, Label
from proberlib.verdict.observations import Claim, Observation, Quiet, Settled, TrendRow
from proberlib.watching import floors
from proberlib.watching.courses import Course
from proberlib.watching.floors import State
from proberlib.watching.readings import READ, gauge_of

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

    def shown(self) -> TrendRow:
        floor = sum(course.trend.last.value for course in self.alike)
        is_moving = self.state in ("growing", "rising", "with load", "filling")
        is_notable = self.key.process == "worker" or self.state not in ("flat", "unknown")
        return TrendRow(self.key, self.state, floor, self.per_second if is_moving else None, is_notable)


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


def observe(label: Label, ops: int, rows: Sequence[GaugeRow], meant_to_fill: Collection[str]) -> Observation:
    """What the trends alone show, after `ops` requests or connections."""
    series = {}
    for row in rows:
        points = row.worst.points
        series[row.key] = [(point.ops - points[0].ops, point.value) for point in floors.thinned(points, _PLOTTED)]

    judged = [row for row in rows if row.key.gauge not in meant_to_fill]
    findings, settled = [], []
    for row in judged:
        trend = row.worst.trend
        if row.state == "growing" and row.worst.facts is not None:
            findings.append(_finding(label, row))
        elif row.state == "settled":
            settled.append(Settled(row.key, trend.settled_growth, trend.first.ops - row.worst.points[0].ops))

    counts = [row for row in judged if row.key.process == "worker" and READ[gauge_of(row.key.gauge)].is_count]
    claims = [Claim((row.key.gauge,), label.unit, row.rules_out_one_in) for row in counts]
    quiet = Quiet(min((row.worst.trend.ops for row in counts), default=0), claims, settled)
    doubt = _doubt_of_trends(judged)
    # Flat must rule out at least a leak on every request.
    if not doubt and min((claim.one_in for claim in claims), default=ops) < 1:
        doubt = f"{ops} {label.unit}s are too few to show a leak on each; watch for longer, or at a busier time"
    doubts = [Doubt(DoubtKind.LIMIT, doubt)] if doubt else []
    return Observation(label, ops, findings=findings, doubts=doubts, quiet=quiet, series=series)


def _finding(label: Label, row: GaugeRow) -> Finding:
    course, facts = row.worst, row.worst.facts or ()
    evidence = in_words(facts)
    if course.seconds_to_limit is not None:
        time_left = format_duration(course.seconds_to_limit)
        evidence.append(f"at this rate it reaches its limit of {course.limit} in {time_left}")
    return Finding(
        label.operation,
        row.key.process,
        gauge_of(row.key.gauge),
        round(sum(one.trend.growth / one.trend.ops for one in row.alike if one.trend.ops), 6),
        evidence,
        course.trend.ops,
        unit="reload" if row.key.process == "master" else label.unit,
        per_second=round(row.per_second, 6),
        limit=course.limit,
        seconds_to_limit=course.seconds_to_limit,
    )


def _doubt_of_trends(rows: Sequence[GaugeRow]) -> str | None:
    by_state: Mapping[State, list[str]] = defaultdict(list)
    for row in rows:
        if row.key.process == "worker":
            by_state[row.state].append(" ".join(row.key))
    if all(row.state == "unknown" for row in rows if row.key.process == "worker" and row.worst.is_of_one_process):
        return f"no worker was read {floors.MIN_POINTS} times; watch for longer, or lower --every"
    if names := by_state["unknown"]:
        return f"too few readings of {', '.join(names)} were whole; watch for longer, or --ignore them"
    if names := by_state["rising"]:
        return f"{', '.join(names)} rose lately, but too little or too unevenly to tell from a cache; watch for longer"
    if names := by_state["with load"]:
        return f"{', '.join(names)} grew, but so did the number of clients; watch for longer, or at a steadier time"
    if names := by_state["filling"]:
        return f"{', '.join(names)} grew while `ssl_session_cache builtin` filled; watch until well after that is full"
    return None
