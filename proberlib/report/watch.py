"""A watch in words, as a table that is kept up to date on a terminal, and as JSON."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from proberlib.probe.allocators import glibc
from proberlib.probe.gauges import WATCHED
from proberlib.process.outcome import measured
from proberlib.report.progress import has_terminal_to_itself
from proberlib.report.table import table
from proberlib.text import format_duration, format_size
from proberlib.watching.results import COUNTED, GaugeRow, WatchReport

BEFORE_COMMAND = "To find the line: "


def summary(report: WatchReport) -> str:
    trial = report.trials[0]
    counts = [(trial.ops, trial.unit), *[(report.reloads, "reload")] * bool(report.reloads)]
    seen = " and ".join(f"{count} {noun}{'s' * (count != 1)}" for count, noun in counts)
    return f"Watched master {report.master} for {format_duration(trial.seconds)}: {seen}."


def overview(report: WatchReport) -> list[list[str]]:
    """A table with its heading. The master has a row only where something happened."""
    shown = [row for row in report.rows if row.key.process == "worker" or row.state not in ("flat", "unknown")]
    return [["gauge", "floor", "a second", "trend"], *map(_cells, shown)]


def _cells(row: GaugeRow) -> list[str]:
    is_moving = row.state in ("growing", "rising", "with load")
    floor = sum(course.trend.last.value for course in row.alike)
    return [" ".join(row.key), str(floor), f"{row.per_second:+.1f}" if is_moving else "-", row.state]


def notes(report: WatchReport) -> list[str]:
    lines = [f"{BEFORE_COMMAND}{report.hunt}"] * bool(report.hunt) + list(report.remarks)
    if any(row.key.gauge == "heap_chunks" for row in report.rows):
        lines.append(
            f"Freed blocks in malloc's caches count as live, so a worker's heap may seem up to {glibc.CACHED_BLOCKS} "
            f"blocks or {format_size(glibc.CACHED_BYTES)} too large. So much growth is never a finding."
        )
    claimed = [row for row in report.rows if row.key.process == "worker" and row.key.gauge in COUNTED]
    if report.verdict == "clean" and claimed:
        unit = report.trials[0].unit
        rates = [f"one {WATCHED[row.key.gauge].unit} in {row.rules_out_one_in} {unit}s" for row in claimed]
        lines.append(f"For the traffic that it saw, this rules out a leak of {', '.join(rates)}.")
    return [*lines, summary(report)]


def as_json(report: WatchReport) -> dict[str, object]:
    trends = [
        {**row.key._asdict(), "trend": row.state, "floor": sum(course.trend.last.value for course in row.alike)}
        for row in report.rows
    ]
    return measured({"master": report.master, "reloads": report.reloads, "hunt": report.hunt, "gauges": trends})


@contextmanager
def live_table() -> Iterator[Callable[[WatchReport], object] | None]:
    """Gives what to call with each interim report, or None without a terminal."""
    if not has_terminal_to_itself():
        yield None
        return
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    with Live(console=Console(stderr=True), transient=True, auto_refresh=False, redirect_stdout=False) as live:
        yield lambda report: live.update(
            Text("\n".join([*table(overview(report)), "", f"{summary(report)} Ctrl-C ends it with a report."])),
            refresh=True,
        )
