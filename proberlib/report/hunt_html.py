"""A hunt's report as one page that needs nothing else: no script, no font, no image file."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple
from urllib.parse import quote

from proberlib.report import blocks, code, coverage, watch
from proberlib.report.notes import notes
from proberlib.report.source import excerpt
from proberlib.report.templates import template
from proberlib.verdict import wording
from proberlib.verdict.coverage import statuses_in_words
from proberlib.verdict.findings import Key
from proberlib.verdict.report import Outcome, Report, TrialResult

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
    dots = []
    for ops, value in points:
        height = (value - low) / (high - low) if high > low else 0.5
        x = _LEFT + (_RIGHT - _LEFT) * ops / (points[-1][0] or 1)
        dots.append(_Dot(round(x, 1), round(_BOTTOM - (_BOTTOM - _TOP) * height, 1), ops, value))
    return dots


def _state(report: Report, trial: TrialResult, key: Key) -> str:
    seen = trial.observation
    if any(finding.key == key for finding in seen.findings):
        return "leak"
    if any(settled.key == key for settled in seen.quiet.settled):
        return "settled"
    if report.run.watched:
        has_grown = not any(row.key == key and row.trend == "flat" for row in report.run.watched.rows)
    else:
        has_grown = seen.series[key][-1][1] > seen.series[key][0][1] and trial.outcome is not Outcome.CLEAN
    return "grew" if has_grown else "flat"


def _plots(report: Report, trial: TrialResult) -> list[_Plot]:
    plots = [_Plot(key, _state(report, trial, key), _dots(points)) for key, points in trial.observation.series.items()]
    return sorted(plots, key=lambda plot: (_STATES.index(plot.state), plot.key.process != "worker"))


def _anchor(place: str) -> str:
    return "block-" + quote(os.fsencode(place), safe="/:")


def render(report: Report) -> str:
    return template("hunt.html").render(
        report=report,
        anchor=_anchor,
        blocks=blocks,
        code=code,
        coverage=coverage,
        trends=report.run.watched and watch.overview(report.run.watched),
        notes=notes(report),
        plots=partial(_plots, report),
        wording=wording,
        excerpt=excerpt,
        statuses_in_words=statuses_in_words,
    )
