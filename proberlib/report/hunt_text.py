"""A hunt's report in words. The HTML page says the same."""

from __future__ import annotations

import os
import re
import textwrap
from collections import defaultdict

from proberlib.hunting.results import Report, label
from proberlib.probe.gauges import WATCHED
from proberlib.report.table import table
from proberlib.report.tap import one_line

_COLOURS = {"clean": 32, "leak": 31, "inconclusive": 33}


def notes(report: Report) -> list[str]:
    """All that qualifies the verdict: doubts, growth that stopped, gauges not read, and what clean means."""
    doubted = defaultdict(list)
    for trial in report.trials:
        if trial.verdict == "inconclusive":
            doubted[trial.doubt].append(trial.label)
    lines = [f"Inconclusive: {', '.join(labels)}: {doubt}." for doubt, labels in doubted.items()]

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
    if report.verdict != "clean" or not things:
        return []
    rates = []
    for noun in ("request", "reload"):
        if rarest := [trial.rules_out_one_in for trial in clean if (trial.operation == "reload") == (noun == "reload")]:
            rates.append(f"on every {noun}" if min(rarest) < 3 else f"on 1 {noun} in {min(rarest)} or more often")
    listed = " or ".join(filter(None, [", ".join(things[:-1]), things[-1]]))
    return [f"This rules out a leak of one {listed}, {', or '.join(rates)}."]


def render(report: Report, *, colour: bool = False) -> str:
    rows = [["operation", "ops", "statuses", "verdict"]]
    rows += [[trial.label, str(trial.ops), trial.statuses_seen or "-", trial.verdict] for trial in report.trials]
    lines = table(rows)
    for finding in report.findings:
        lines += ["", one_line(str(finding)), *(f"    {one_line(line)}" for line in finding.evidence)]
    lines.append("")
    for note in notes(report):
        lines += textwrap.wrap(note, 100, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False)
    lines.append(f"verdict: {report.verdict}")

    if colour and not os.environ.get("NO_COLOR"):
        for index in (*range(1, len(rows)), -1):
            lines[index] = re.sub(r"\w+$", lambda word: f"\x1b[1;{_COLOURS[word[0]]}m{word[0]}\x1b[0m", lines[index])
    return "\n".join(lines)
