"""A hunt's report as JSON. Keys may be added; none is renamed or dropped while the version is 1."""

from __future__ import annotations

import json

from proberlib.hunting.results import Finding, Report, Trial
from proberlib.process.outcome import measured


def _finding(finding: Finding) -> dict[str, object]:
    keys = ("operation", "process", "gauge", "per_op", "evidence", "ops", "path")
    return measured({**{key: getattr(finding, key) for key in keys}, "way": finding.way or None})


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
            "ops": trial.ops,
            "duration_s": round(trial.seconds, 3),
            "statuses": {str(status) if status > 0 else "none": n for status, n in sorted(trial.statuses.items())},
            "quiet_ops": trial.quiet_ops if is_clean else None,
            "rules_out_one_in": trial.rules_out_one_in if is_clean else None,
            "settled": [{**key._asdict(), "growth": growth, "by_ops": ops} for key, growth, ops in trial.settled],
            "logged": trial.logged,
            "series": [{**key._asdict(), "points": points} for key, points in trial.series.items()],
        }
    )


def render(report: Report) -> str:
    document = {
        "version": 1,
        "verdict": report.verdict,
        "findings": [_finding(finding) for finding in report.findings],
        "not_measured": report.not_measured,
        "not_run": [measured(skipped._asdict()) for skipped in report.not_run],
        "operations": [_operation(trial) for trial in report.trials],
    }
    return json.dumps(document, indent=1) + "\n"
