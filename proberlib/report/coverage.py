"""A hunt's coverage of a conf, in words, as rows and as JSON."""

from __future__ import annotations

from collections.abc import Mapping

from proberlib.hunting.coverage import Coverage, Reach
from proberlib.hunting.findings import ConfPlace
from proberlib.hunting.results import Report
from proberlib.process.outcome import measured
from proberlib.report.table import table

HEADING = ("server", "location", "at", "statuses", "not covered because")
_MOST_ROWS = 50


def row(reach: Reach) -> list[str]:
    place, statuses = reach.place, _statuses(reach)
    answers = ", ".join(f"{status} x{count}" for status, count in statuses.items())
    return [place.server, place.location or "-", f"{place.file}:{place.line}", answers or "-", reach.reason or ""]


def lines(coverage: Coverage) -> list[str]:
    """Of a long table, only what was not covered."""
    if not coverage.is_surveyed:
        return []
    is_short = len(coverage.reaches) <= _MOST_ROWS
    shown = [reach for reach in coverage.reaches if is_short or not reach.is_exercised]
    columns = len(HEADING) - all(reach.is_exercised for reach in shown)
    rows = table([cells[:columns] for cells in (HEADING, *map(row, shown))]) if shown else []
    return rows if is_short else [*rows, f"{coverage.exercised} locations were exercised; --json and --html list them."]


def extent(report: Report) -> str:
    """What follows the word "clean"."""
    coverage, total = report.coverage, len(report.coverage.reaches)
    if report.verdict != "clean" or not coverage.is_surveyed:
        return ""
    return f" in {coverage.exercised} of {total} location{'s' * (total != 1)}"


def changes(counts: Mapping[str, int]) -> list[str]:
    counted = "; ".join(f"{why} ({count})" for why, count in counts.items())
    return [f"Changed in a copy of the conf: {counted}. --show-diff prints each line."] if counted else []


def place_as_json(place: ConfPlace) -> dict[str, object]:
    return {"server": place.server, "location": place.location, "file": place.file, "line": place.line}


def as_json(coverage: Coverage) -> list[dict[str, object]]:
    return [
        place_as_json(reach.place)
        | measured({"requests": reach.statuses.total(), "statuses": _statuses(reach), "reason": reach.reason})
        for reach in coverage.reaches
    ]


def _statuses(reach: Reach) -> dict[str, int]:
    return {str(status) if status > 0 else "none": count for status, count in sorted(reach.statuses.items())}
