"""A hunt's report as one page that needs nothing else: no script, no font, no image file."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jinja2

from proberlib.hunting import wording
from proberlib.hunting.findings import Key
from proberlib.hunting.results import Report, Trial
from proberlib.report import blocks, coverage, watch
from proberlib.report.hunt_text import notes
from proberlib.report.source import excerpt
from proberlib.suites.results import SuiteReport
from proberlib.watching.results import WatchReport

# The plotting area, within the template's 220 by 96 view box.
_LEFT, _RIGHT, _TOP, _BOTTOM = 8, 212, 10, 72
_STATES = ("leak", "grew", "settled", "flat")


class _Dot(NamedTuple):
    x: float
    y: float
    ops: int
    value: int


class _Plot(NamedTuple):
    key: Key
    state: str
    dots: list[_Dot]


def _dots(points: Sequence[tuple[int, int]]) -> list[_Dot]:
    low, high = min(value for _, value in points), max(value for _, value in points)
    return [
        _Dot(
            round(_LEFT + (_RIGHT - _LEFT) * ops / (points[-1][0] or 1), 1),
            round(_BOTTOM - (_BOTTOM - _TOP) * ((value - low) / (high - low) if high > low else 0.5), 1),
            ops,
            value,
        )
        for ops, value in points
    ]


def _plots(report: Report, trial: Trial) -> list[_Plot]:
    def state(key: Key) -> str:
        if any(key == (finding.process, finding.gauge) for finding in trial.findings):
            return "leak"
        if any(key == settled.key for settled in trial.settled):
            return "settled"
        if isinstance(report, WatchReport):
            return "flat" if any(row.key == key and row.state == "flat" for row in report.rows) else "grew"
        return "grew" if trial.series[key][-1][1] > trial.series[key][0][1] and trial.verdict != "clean" else "flat"

    plots = [_Plot(key, state(key), _dots(points)) for key, points in trial.series.items()]
    return sorted(plots, key=lambda plot: (_STATES.index(plot.state), plot.key.process != "worker"))


def render(report: Report) -> str:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    page = environment.from_string(Path(__file__).with_name("hunt.html").read_text(encoding="utf-8"))
    suite = blocks if isinstance(report, SuiteReport) else None
    return page.render(
        report=report,
        blocks=suite,
        coverage=coverage,
        trends=watch.overview(report) if isinstance(report, WatchReport) else None,
        notes=notes(report),
        plots=partial(_plots, report),
        wording=wording,
        excerpt=excerpt,
    )
