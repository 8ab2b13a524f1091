"""A hunt's report in words. The HTML page says the same."""

from __future__ import annotations

import os
import textwrap
from collections import defaultdict

from proberlib.hunting import wording
from proberlib.hunting.findings import label
from proberlib.hunting.results import Report, Trial
from proberlib.probe.gauges import WATCHED
from proberlib.report import blocks, coverage, watch
from proberlib.report.table import table
from proberlib.suites.results import SuiteReport
from proberlib.text import one_line
from proberlib.watching.results import WatchReport

_COLOURS = {"clean": 32, "leak": 31, "crash": 31, "hang": 31, "inconclusive": 33, "accepted": 33}


def notes(report: Report) -> list[str]:
    """All that qualifies the verdict: doubts, growth that stopped, gauges not read, and what clean means."""
    lines = [f"Inconclusive: {doubt}." for doubt in report.doubts] + _about_causes(report)
    lines += blocks.notes(report) if isinstance(report, SuiteReport) else _about_trials(report)
    lines += _about_sites(report)
    lines += [f"Logged: {line}" for line in dict.fromkeys(line for trial in report.trials for line in trial.logged)]

    unread = defaultdict(list)
    for gauge, reason in report.not_measured.items():
        unread[reason].append(gauge)
    lines += [f"Not measured: {', '.join(names)}: {reason}." for reason, names in unread.items()]
    lines += coverage.changes(report.changes)
    lines += watch.notes(report) if isinstance(report, WatchReport) else [*_not_run(report), *_ruled_out(report)]
    return list(map(one_line, lines))


def _about_trials(report: Report) -> list[str]:
    lines = []
    for trial in report.trials:
        # The table of locations says the same of derived requests.
        if trial.verdict == "clean" and trial.unexercised and not (report.coverage.is_derived and trial.places):
            lines.append(f"Not exercised: {trial.label}: {trial.unexercised}.")
        if grown := [f"{key.process} {key.gauge} {growth:+}" for key, growth, _ in trial.settled if growth > 0]:
            by_ops = max(settled.by_ops for settled in trial.settled)
            lines.append(f"Settled: {trial.label}: {', '.join(grown)} within {by_ops} operations, then no more.")
    return lines


def _about_sites(report: Report) -> list[str]:
    swept = [trial.sites for trial in report.trials if trial.sites]
    if not (found := sum(sites.found - sites.skipped for sites in swept)):
        return []
    tried, handled = sum(sites.tried for sites in swept), sum(sites.handled for sites in swept)
    lines = [f"Sites: {found} found, {tried} tried, {handled} handled."]
    lines += [f"Not tried: {found - tried} of the sites, which were not reached again in time."] * (found > tried)
    if growing := wording.few([gauge for sites in swept for gauge in sites.growing_anyway]):
        lines.append(f"Not judged: {growing} grew even when nothing failed; a hunt without --op looks into that.")
    return lines


def _about_causes(report: Report) -> list[str]:
    lines = [f"No stack: {why}." for why in dict.fromkeys(trial.untraced for trial in report.trials) if why]
    failing = [cause for cause in report.causes if not cause.accepted]
    for owner in dict.fromkeys(c.owner for c in failing if c.stack and not c.source_line):
        lines.append(f"No lines: {owner} has no debug information; build it with -g, or install its -dbgsym package.")
    if any(cause.owner == "nginx" and cause.matches("nginx") for cause in failing):
        lines.append("No dynamic module is on the stack of a cause in nginx. To let such causes pass: --accept nginx.")
    if any(finding.gauge == "lua_bytes" for finding in report.unexplained):
        lines.append(
            "No Lua line is known: only a hunt can trace one, and only in code that LuaJIT has not yet compiled."
        )
    if report.accept and not all(cause.can_be_accepted for cause in report.causes):
        lines.append(
            "A leak in Lua or in an arena cannot be accepted, since it could hide another; --ignore its gauge."
        )
    used = {pattern for cause in report.causes for pattern in cause.accepted_by}
    return lines + [f"Unused: --accept {pattern} matched no cause." for pattern in report.accept if pattern not in used]


def _not_run(report: Report) -> list[str]:
    by_reason = defaultdict(list)
    for operation, path, reason in report.not_run:
        by_reason[reason].append(label(operation, path))
    unasked = by_reason.pop(None, [])
    lines = [f"Does not apply: {wording.few(labels)}: {reason}." for reason, labels in by_reason.items()]
    return lines + [f"Not run: {', '.join(unasked)}; --op all runs every operation that applies."] * bool(unasked)


def _claim(report: Report) -> tuple[str, list[Trial]]:
    """Of what the report says what is ruled out, and its trials."""
    clean = [trial for trial in report.trials if trial.verdict == "clean" == report.verdict and not trial.unexercised]
    return "In the clean operations, this" if report.causes else "This", clean


def _ruled_out(report: Report) -> list[str]:
    scope, trials = blocks.claim(report) if isinstance(report, SuiteReport) else _claim(report)
    clean = [trial for trial in trials if not (trial.unexercised or trial.sites)]
    things = [gauge.unit for name, gauge in WATCHED.items() if name not in report.not_measured]
    if not (things and clean):
        return []
    rates = []
    for unit in (units := dict.fromkeys(trial.unit for trial in clean)):
        if rarest := min(trial.rules_out_one_in for trial in clean if trial.unit == unit):
            rates.append(f"on every {unit}" if rarest < 3 else f"on 1 {unit} in {rarest} or more often")
    listed = " or ".join(filter(None, [", ".join(things[:-1]), things[-1]]))
    rounds = " A round is one operation in each location of a mix; --ops raises their number."
    return [f"{scope} rules out a leak of one {listed}, {', or '.join(rates)}.{rounds * ('round' in units)}"]


def _overview(report: Report) -> list[list[str]]:
    rows = [[one.label, str(one.ops), one.statuses_seen or "-", report.word_for(one)] for one in report.trials]
    return [["operation", "ops", "statuses", "verdict"], *rows]


def render(report: Report, *, colour: bool = False) -> str:
    def painted(word: str) -> str:
        return f"\x1b[1;{_COLOURS[word]}m{word}\x1b[0m" if colour and not os.environ.get("NO_COLOR") else word

    def painted_table(rows: list[list[str]]) -> list[str]:
        words = [row[-1] if row[-1] in _COLOURS and rows[0][-1] == "verdict" else "" for row in rows]
        return [
            line.removesuffix(word) + (word and painted(word)) for line, word in zip(table(rows), words, strict=True)
        ]

    if isinstance(report, SuiteReport):
        paragraphs = [[*fault.lines, *blocks.where(report, fault.rows)] for fault in blocks.faults(report)]
        rows, totals = blocks.overview(report), [blocks.summary(report)]
    else:
        paragraphs = [*map(wording.describe, report.causes), *map(wording.describe_finding, report.unexplained)]
        rows, totals = watch.overview(report) if isinstance(report, WatchReport) else _overview(report), []
    if rows[1:]:
        paragraphs.append(painted_table(rows))
    paragraphs += filter(None, [coverage.lines(report.coverage)])
    verdict = f"verdict: {painted(report.word_for())}{coverage.extent(report)}"
    wrapper = textwrap.TextWrapper(100, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False)
    # A command must stay on one line, to be copied.
    wrapped = [line if line.startswith(watch.BEFORE_COMMAND) else wrapper.fill(line) for line in notes(report)]
    paragraphs.append([*wrapped, *totals, verdict])
    return "\n\n".join("\n".join(paragraph) for paragraph in paragraphs)
