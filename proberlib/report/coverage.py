"""A hunt's coverage of a conf, in words and as rows."""

from __future__ import annotations

from proberlib.probe.evidence import counted
from proberlib.report import code
from proberlib.report.table import table
from proberlib.verdict.coverage import Reach, statuses_in_words
from proberlib.verdict.report import Report, Verdict

HEADING = ("server", "location", "at", "statuses", "not covered because")
_MOST_ROWS = 50


def row(reach: Reach) -> list[str]:
    place, answers = reach.place, statuses_in_words(reach.statuses)
    return [place.server, place.location or "-", f"{place.file}:{place.line}", answers or "-", reach.reason or ""]


def _is_shown(report: Report) -> bool:
    return report.run.locations.is_surveyed and report.run.locations.is_sought


def lines(report: Report) -> list[str]:
    """Of a long table, only what was not covered."""
    if not _is_shown(report):
        return []
    missed = [reach for reach in report.coverage if reach.reason]
    is_long = len(report.coverage) > _MOST_ROWS
    shown = missed if is_long else report.coverage
    columns = len(HEADING) if missed else len(HEADING) - 1
    text = table([cells[:columns] for cells in (HEADING, *map(row, shown))]) if shown else []
    if is_long:
        text.append(f"{len(report.coverage) - len(missed)} locations were exercised; --json and --html list them.")
    return text


def extent(report: Report) -> str:
    """What follows the word "clean"."""
    extents = code.extents(report)
    if report.verdict is Verdict.CLEAN and _is_shown(report):
        exercised = sum(reach.reason is None for reach in report.coverage)
        extents.insert(0, f"{exercised} of {counted(len(report.coverage), 'location')}")
    return f" in {' and '.join(extents)}" if extents else ""
