"""The report of a hunt, a suite or a watch in words. The HTML page says the same."""

from __future__ import annotations

import os
import textwrap

from proberlib.report import blocks, code, coverage, watch
from proberlib.report.notes import notes
from proberlib.report.table import table
from proberlib.text import one_line
from proberlib.verdict import wording
from proberlib.verdict.coverage import statuses_in_words
from proberlib.verdict.report import Outcome, Report, Verdict

_RED, _GREEN, _AMBER = 31, 32, 33


def _painted(outcome: Outcome) -> str:
    if outcome is Outcome.SKIPPED:
        return outcome
    colour = _AMBER
    if outcome is Outcome.CLEAN:
        colour = _GREEN
    elif outcome.verdict is Verdict.LEAK:
        colour = _RED
    return f"\x1b[1;{colour}m{outcome}\x1b[0m"


def _overview(report: Report) -> list[list[str]]:
    if report.run.watched:
        return watch.overview(report.run.watched)
    if report.blocks:
        return blocks.overview(report)
    rows = [["operation", "ops", "statuses", "verdict"]]
    for trial in report.trials:
        seen = trial.observation
        rows.append([trial.name, str(seen.ops), statuses_in_words(seen.traffic.statuses) or "-", trial.outcome])
    return rows


def render(report: Report, *, colour: bool = False) -> str:
    paint = _painted if colour and not os.environ.get("NO_COLOR") else str
    if report.blocks:
        paragraphs = blocks.paragraphs(report)
    else:
        paragraphs = [*map(wording.describe, report.causes), *map(wording.describe_finding, report.unexplained)]

    heading, *rows = _overview(report)
    if rows:
        lines = table([heading, *rows])
        if heading[-1] == "verdict":
            for number, row in enumerate(rows, 1):
                lines[number] = lines[number].removesuffix(row[-1]) + paint(Outcome(row[-1]))
        paragraphs.append(lines)
    paragraphs.append(coverage.lines(report))

    wrapper = textwrap.TextWrapper(100, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False)
    ending = [wrapper.fill(line) for line in notes(report)]
    if report.blocks:
        ending.append(blocks.summary(report.blocks))
    ending += code.lines(report)
    if report.run.watched and report.run.watched.hunt:
        # A command must stay on one line, to be copied.
        ending.append(one_line(f"To find the line: {report.run.watched.hunt}"))
    paragraphs.append([*ending, f"verdict: {paint(report.outcome)}{coverage.extent(report)}"])
    return "\n\n".join("\n".join(paragraph) for paragraph in paragraphs if paragraph)
