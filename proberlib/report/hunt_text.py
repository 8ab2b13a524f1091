"""A hunt's report in words. The HTML page says the same."""

from __future__ import annotations

import os
import textwrap
from collections import defaultdict

from proberlib.hunting import wording
from proberlib.hunting.findings import label
from proberlib.hunting.results import Report
from proberlib.probe.gauges import WATCHED
from proberlib.report.table import table
from proberlib.text import one_line

_COLOURS = {"clean": 32, "leak": 31, "crash": 31, "hang": 31, "inconclusive": 33, "accepted": 33}


def notes(report: Report) -> list[str]:
    """All that qualifies the verdict: doubts, growth that stopped, gauges not read, and what clean means."""
    lines = [f"Inconclusive: {doubt}." for doubt in report.doubts] + _about_causes(report)
    for trial in report.trials:
        if trial.verdict == "clean" and trial.unexercised:
            lines.append(f"Not exercised: {trial.label}: {trial.unexercised}.")
        if grown := [f"{key.process} {key.gauge} {growth:+}" for key, growth, _ in trial.settled]:
            by_ops = max(settled.by_ops for settled in trial.settled)
            lines.append(f"Settled: {trial.label}: {', '.join(grown)} within {by_ops} operations, then no more.")
    lines += [f"Logged: {line}" for line in dict.fromkeys(line for trial in report.trials for line in trial.logged)]

    unread = defaultdict(list)
    for gauge, reason in report.not_measured.items():
        unread[reason].append(gauge)
    lines += [f"Not measured: {', '.join(names)}: {reason}." for reason, names in unread.items()]
    return [one_line(line) for line in (*lines, *_not_run(report), *_ruled_out(report))]


def _about_causes(report: Report) -> list[str]:
    lines = [f"No stack: {why}." for why in dict.fromkeys(trial.untraced for trial in report.trials) if why]
    failing = [cause for cause in report.causes if not cause.accepted]
    for owner in dict.fromkeys(c.owner for c in failing if c.stack and not c.source_line and c.owner != "nginx"):
        lines.append(f"No lines: {owner} has no debug information; build it with -g, or install its -dbgsym package.")
    if any(cause.owner == "nginx" for cause in failing):
        lines.append("No dynamic module is on the stack of a cause in nginx. To let such causes pass: --accept nginx.")
    used = {pattern for cause in report.causes for pattern in cause.accepted_by}
    return lines + [f"Unused: --accept {pattern} matched no cause." for pattern in report.accept if pattern not in used]


def _not_run(report: Report) -> list[str]:
    by_reason = defaultdict(list)
    for operation, path, reason in report.not_run:
        by_reason[reason].append(label(operation, path))
    unasked = by_reason.pop(None, [])
    lines = [f"Does not apply: {', '.join(dict.fromkeys(labels))}: {reason}." for reason, labels in by_reason.items()]
    return lines + [f"Not run: {', '.join(unasked)}; --op all runs every operation that applies."] * bool(unasked)


def _ruled_out(report: Report) -> list[str]:
    clean = [trial for trial in report.trials if trial.verdict == "clean" and not trial.unexercised]
    things = [gauge.unit for name, gauge in WATCHED.items() if name not in report.not_measured]
    if report.verdict != "clean" or not (things and clean):
        return []
    rates = []
    for unit in dict.fromkeys(trial.unit for trial in clean):
        if rarest := min(trial.rules_out_one_in for trial in clean if trial.unit == unit):
            rates.append(f"on every {unit}" if rarest < 3 else f"on 1 {unit} in {rarest} or more often")
    listed = " or ".join(filter(None, [", ".join(things[:-1]), things[-1]]))
    scope = f"In {', '.join(trial.label for trial in clean)}, this" if report.causes else "This"
    return [f"{scope} rules out a leak of one {listed}, {', or '.join(rates)}."]


def render(report: Report, *, colour: bool = False) -> str:
    def painted(word: str) -> str:
        return f"\x1b[1;{_COLOURS[word]}m{word}\x1b[0m" if colour and not os.environ.get("NO_COLOR") else word

    paragraphs = [*map(wording.describe, report.causes), *map(wording.describe_finding, report.unexplained)]
    rows = [
        [trial.label, str(trial.ops), trial.statuses_seen or "-", report.word_for(trial)] for trial in report.trials
    ]
    if rows:
        heading, *lines = table([["operation", "ops", "statuses", "verdict"], *rows])
        paragraphs.append(
            [heading, *(line.removesuffix(row[-1]) + painted(row[-1]) for line, row in zip(lines, rows, strict=True))]
        )
    wrapper = textwrap.TextWrapper(100, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False)
    paragraphs.append([*map(wrapper.fill, notes(report)), f"verdict: {painted(report.word_for())}"])
    return "\n\n".join("\n".join(paragraph) for paragraph in paragraphs)
