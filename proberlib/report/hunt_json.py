"""A hunt's report as JSON. Keys may be added; none is renamed or dropped while the version is 1."""

from __future__ import annotations

import json

from proberlib.hunting import wording
from proberlib.hunting.causes import Cause
from proberlib.hunting.findings import Finding
from proberlib.hunting.results import Report, Trial
from proberlib.process.outcome import measured
from proberlib.report import blocks, coverage, watch
from proberlib.suites.results import SuiteReport
from proberlib.trace.stack import Halt, Stack
from proberlib.watching.results import WatchReport


def _finding(finding: Finding) -> dict[str, object]:
    keys = (
        "operation",
        "process",
        "gauge",
        "per_op",
        "evidence",
        "ops",
        "path",
        "per_second",
        "limit",
        "seconds_to_limit",
    )
    places = [coverage.place_as_json(place) for place in finding.places]
    return measured(
        {key: getattr(finding, key) for key in keys} | {"way": finding.way or None, "locations": places or None}
    )


def _stack(stack: Stack) -> list[dict[str, object]]:
    keys = ("object", "offset", "function", "file", "line")
    return [measured({key: getattr(frame, key) for key in keys}) for frame in stack]


def _cause(cause: Cause, numbers: dict[int, int]) -> dict[str, object]:
    what = cause.sightings[0].what
    return measured(
        {
            "id": cause.id,
            "kind": cause.kind,
            "owner": cause.owner,
            "accepted": cause.accepted,
            "summary": wording.headline(cause),
            "signal": what.signal if isinstance(what, Halt) else None,
            "address": what.address if isinstance(what, Halt) else None,
            "findings": sorted(numbers[id(finding)] for finding in cause.findings),
            "stack": _stack(cause.stack),
            "failed": _stack(cause.failed) or None,
            "failure": cause.sightings[0].failure or None,
            "replay": cause.sightings[0].replay or None,
            "locations": [coverage.place_as_json(place) for place in cause.places] or None,
        }
    )


def _operation(trial: Trial) -> dict[str, object]:
    is_clean = trial.verdict == "clean"
    return measured(
        {
            "operation": trial.operation,
            "path": trial.path,
            "way": trial.way or None,
            "verdict": trial.verdict,
            "reason": trial.doubt if trial.verdict == "inconclusive" else None,
            "unexercised": trial.unexercised,
            "untraced": trial.untraced,
            "ops": trial.ops,
            "duration_s": round(trial.seconds, 3),
            "statuses": {str(status) if status > 0 else "none": n for status, n in sorted(trial.statuses.items())},
            "sites": trial.sites
            and {key: getattr(trial.sites, key) for key in ("found", "tried", "handled", "skipped")},
            "quiet_ops": trial.quiet_ops if is_clean else None,
            "rules_out_one_in": trial.rules_out_one_in if is_clean else None,
            "settled": [{**key._asdict(), "growth": growth, "by_ops": ops} for key, growth, ops in trial.settled],
            "logged": trial.logged,
            "series": [{**key._asdict(), "points": points} for key, points in trial.series.items()],
        }
    )


def render(report: Report) -> str:
    numbers = {id(finding): number for number, finding in enumerate(report.findings)}
    document: dict[str, object] = {
        "version": 1,
        "verdict": report.verdict,
        "causes": [_cause(cause, numbers) for cause in report.causes],
        "findings": [_finding(finding) for finding in report.findings],
        "not_measured": report.not_measured,
        "not_run": [measured(skipped._asdict()) for skipped in report.not_run],
        "operations": [_operation(trial) for trial in report.trials],
    }
    if report.coverage.reaches:
        document["coverage"] = coverage.as_json(report.coverage)
    if report.changes:
        document["changes"] = dict(report.changes)
    if isinstance(report, SuiteReport):
        document["blocks"] = blocks.as_json(report)
    if isinstance(report, WatchReport):
        document["watch"] = watch.as_json(report)
    return json.dumps(document, indent=1) + "\n"
