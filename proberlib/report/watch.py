"""A watch in words, and as a table that is kept up to date on a terminal."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from proberlib.probe.evidence import counted
from proberlib.probe.gauges import WATCHED
from proberlib.report.progress import has_terminal_to_itself
from proberlib.report.table import table
from proberlib.text import format_duration
from proberlib.verdict.observations import Observation, Watched
from proberlib.verdict.report import Report


def _summary(seen: Observation, watched: Watched) -> str:
    traffic = counted(seen.ops, seen.label.unit)
    if watched.reloads:
        traffic += f" and {counted(watched.reloads, 'reload')}"
    return f"Watched master {watched.master} for {format_duration(seen.seconds)}: {traffic}."


def overview(watched: Watched) -> list[list[str]]:
    """A table with its heading."""
    rows = [["gauge", "floor", "a second", "trend"]]
    for row in watched.rows:
        if row.is_notable:
            pace = "-" if row.per_second is None else f"{row.per_second:+.1f}"
            rows.append([" ".join(row.key), str(row.floor), pace, row.trend])
    return rows


def notes(report: Report, watched: Watched) -> list[str]:
    lines = []
    if rates := [f"one {WATCHED[claim.gauges[0]].unit} in {claim.one_in} {claim.unit}s" for claim in report.claims]:
        lines.append(f"For the traffic that it saw, this rules out a leak of {', '.join(rates)}.")
    return [*lines, _summary(report.trials[0].observation, watched)]


@contextmanager
def live_table() -> Iterator[Callable[[Report], None] | None]:
    """Gives what to call with each report so far, or None without a terminal."""
    if not has_terminal_to_itself():
        yield None
        return
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    with Live(console=Console(stderr=True), transient=True, auto_refresh=False, redirect_stdout=False) as live:

        def show(report: Report) -> None:
            run = report.run
            assert run.watched
            summary = f"{_summary(run.observations[0], run.watched)} Ctrl-C ends it with a report."
            live.update(Text("\n".join([*table(overview(run.watched)), "", summary])), refresh=True)

        yield show
