"""The sentences that qualify a verdict: doubts, growth that stopped, gauges not read, and what clean means."""

from __future__ import annotations

from collections import defaultdict

from proberlib.probe.evidence import counted
from proberlib.probe.gauges import WATCHED
from proberlib.report import blocks, watch
from proberlib.text import one_line
from proberlib.verdict import wording
from proberlib.verdict.findings import joined
from proberlib.verdict.observations import NotRun
from proberlib.verdict.report import Outcome, Report


def notes(report: Report) -> list[str]:
    lines = [f"Inconclusive: {doubt.rstrip('.')}." for doubt in report.doubts]
    lines += [*_about_causes(report), *blocks.notes(report), *_about_trials(report), *_about_call_sites(report)]
    checkers = dict.fromkeys(filter(None, (trial.observation.checker for trial in report.trials)))
    lines += [f"Memcheck ran under {checker.name}, which cannot see {checker.cannot_see}." for checker in checkers]
    logged = dict.fromkeys(line for trial in report.trials for line in trial.observation.logged)
    lines += [f"Logged: {line}" for line in logged]

    unread = defaultdict(list)
    for gauge, reason in report.not_measured.items():
        unread[reason].append(gauge)
    lines += [f"Not measured: {', '.join(names)}: {reason}." for reason, names in unread.items()]
    if changes := "; ".join(f"{why} ({count})" for why, count in report.run.changes.items()):
        lines.append(f"Changed in a copy of the conf: {changes}. --show-diff prints each line.")
    lines += [*report.run.remarks, *_not_run(report)]
    lines += watch.notes(report, report.run.watched) if report.run.watched else _ruled_out(report)
    return list(map(one_line, lines))


def _about_trials(report: Report) -> list[str]:
    if report.blocks:
        # There would be a line for each of thousands of blocks.
        return []
    lines = []
    for trial in report.trials:
        seen = trial.observation
        is_in_the_table = report.run.locations.is_derived and seen.label.locations
        if trial.outcome is Outcome.CLEAN and trial.unexercised and not is_in_the_table:
            lines.append(f"Not exercised: {trial.name}: {trial.unexercised}.")
        settled = [one for one in seen.quiet.settled if one.growth > 0]
        if seen.label.unit == "tour":
            # The first large replies always write to buffers that small ones had left untouched.
            settled = [one for one in settled if one.key.gauge != "arena_kb"]
        if settled:
            grown = [f"{key.process} {key.gauge} {growth:+}" for key, growth, _ in settled]
            by_ops = max(one.by_ops for one in settled)
            lines.append(f"Settled: {trial.name}: {', '.join(grown)} within {by_ops} operations, then no more.")
    return lines


def _about_call_sites(report: Report) -> list[str]:
    swept = [trial.sites for trial in report.trials if trial.sites]
    found = {site for sites in swept for site in sites.ids}
    tried = {site for sites in swept for site in sites.tried_ids}
    handled = tried - {site for sites in swept for site in sites.tried_ids - sites.handled_ids}
    if not found:
        return []
    lines = [f"Call sites: {len(found)} found, {len(tried)} tried, {len(handled)} handled."]
    if found - tried:
        lines.append(f"Not tried: {len(found - tried)} of the call sites, which were not reached again in time.")
    if growing := wording.few(gauge for sites in swept for gauge in sites.growing_anyway):
        lines.append(f"Not judged: {growing} grew even when nothing failed; a hunt without --op looks into that.")
    return lines


def _about_causes(report: Report) -> list[str]:
    untraced = dict.fromkeys(trial.observation.untraced for trial in report.trials)
    lines = [f"No stack: {why}." for why in untraced if why]
    failing = [cause for cause in report.causes if not cause.is_excused]
    without_lines = [cause.sightings[0].own_frames for cause in failing if not cause.source_line]
    for name in dict.fromkeys(frames[0].object for frames in without_lines if frames):
        lines.append(f"No lines: {name} has no debug information; build it with -g, or install its -dbgsym package.")
    for cause in failing:
        if cause.excuses.accept and not cause.can_be_accepted:
            lines.append(
                "A leak in Lua or in an arena could hide another, so it cannot be accepted; --ignore its gauge."
            )
        elif cause.is_named_only_by_owner:
            lines.append(f"Not accepted: the owner of {cause.id} is only a guess; accept it by that id or a function.")
    lines += [f"Unused: --accept {pattern} matched no cause." for pattern in report.unused_patterns]
    return list(dict.fromkeys(lines))


def _not_run(report: Report) -> list[str]:
    by_reason = defaultdict(list)
    shapes: dict[str | None, list[NotRun]] = defaultdict(list)
    unchecked = defaultdict(list)
    for skipped in report.not_run:
        if skipped.shapes:
            shapes[skipped.reason].append(skipped)
        elif skipped.operation == "memcheck" and skipped.reason:
            unchecked[skipped.reason].append(skipped.path or "")
        else:
            by_reason[skipped.reason].append(joined(skipped.operation, skipped.path))
    unasked = by_reason.pop(None, [])
    lines = [f"Does not apply: {wording.few(names)}: {reason}." for reason, names in by_reason.items()]
    for why, paths in unchecked.items():
        places = wording.few(filter(None, paths))
        lines.append(f"Memcheck did not run{places and f' to the end at {places}'}: {why}.")
    for reason, alike in shapes.items():
        names = wording.few(name for skipped in alike for name in skipped.shapes or ())
        places = wording.few(place for skipped in alike if skipped.path for place in skipped.path.split(", "))
        lines.append(f"Shapes left out{places and f' at {places}'}: {names}: {reason}.")
    if unasked:
        lines.append(f"Not run: {', '.join(unasked)}; --op all runs every operation that applies.")
    return lines


def _ruled_out(report: Report) -> list[str]:
    things = [gauge.unit for name, gauge in WATCHED.items() if name not in report.not_measured]
    rarest: dict[str, int] = {}
    for claim in report.claims:
        rarest[claim.unit] = min(claim.one_in, rarest.get(claim.unit, claim.one_in))
    if not (things and rarest):
        return []
    rates = []
    for unit, one_in in rarest.items():
        rates.append(f"on every {unit}" if one_in < 3 else f"on 1 {unit} in {one_in} or more often")

    scope = "In the clean operations, this" if report.causes else "This"
    if report.blocks:
        full = [block for block in report.blocks if block.is_in_the_claims]
        scope = f"In {counted(len(full), 'block')}, this"
    listed = " or ".join(filter(None, [", ".join(things[:-1]), things[-1]]))
    text = f"{scope} rules out a leak of one {listed}, {', or '.join(rates)}."
    if "round" in rarest:
        text += " A round is one operation in each location of a mix; --ops raises their number."
    if "tour" in rarest:
        text += " A tour sends each shape once."
    return [text]
