"""A report as JSON. Keys may be added; none is renamed or dropped while the version is 1."""

from __future__ import annotations

import json
from collections import defaultdict

from proberlib.process.outcome import measured
from proberlib.report import code
from proberlib.trace.stack import Halt, Stack
from proberlib.verdict import wording
from proberlib.verdict.causes import Cause
from proberlib.verdict.coverage import Reach, by_name
from proberlib.verdict.findings import ConfPlace, Finding, Kind
from proberlib.verdict.observations import CallSites, Watched
from proberlib.verdict.report import Report, TrialResult, Verdict

_Json = dict[str, object]
_FINDING_KEYS = ("operation", "process", "gauge", "per_op", "evidence", "ops", "path")
_WATCH_KEYS = ("per_second", "limit", "seconds_to_limit")


def _place(place: ConfPlace) -> _Json:
    return {"server": place.server, "location": place.location, "file": place.file, "line": place.line}


def _finding(finding: Finding) -> _Json:
    plain = {key: getattr(finding, key) for key in (*_FINDING_KEYS, *_WATCH_KEYS)}
    optional = {"way": finding.way, "locations": list(map(_place, finding.locations)), "replay": finding.replay}
    return measured(plain | {key: value for key, value in optional.items() if value})


def _stack(stack: Stack) -> list[_Json]:
    keys = ("object", "offset", "function", "file", "line")
    return [measured({key: getattr(frame, key) for key in keys}) for frame in stack]


def _numbers_of_findings(report: Report) -> dict[object, set[int]]:
    """For each cause's signature, where its findings stand in the report's list of them."""
    numbers: dict[object, set[int]] = defaultdict(set)
    first = 0
    for trial in report.trials:
        findings = trial.observation.findings
        for sighting in trial.observation.sightings:
            numbers[sighting.signature] |= {n for n, one in enumerate(findings, first) if one in sighting.findings}
        first += len(findings)
    return numbers


def _cause(cause: Cause, findings: set[int]) -> _Json:
    what = cause.sightings[0].what
    halt: _Json = {"signal": what.signal, "address": what.address} if isinstance(what, Halt) else {}
    if isinstance(what, Halt) and cause.kind is Kind.MEMORY:
        halt |= {"allocated": _stack(what.allocated), "freed": _stack(what.freed)}
    failures = [{"failure": failure.words, "failed": _stack(failure.stack)} for failure in cause.failures]
    return measured(
        {
            "id": cause.id,
            "kind": cause.kind,
            "owner": cause.owner,
            "accepted": cause.accepted,
            "known": cause.known,
            "summary": wording.headline(cause),
            **halt,
            "findings": sorted(findings),
            "stack": _stack(cause.stack),
            "failed": _stack(cause.failed) or None,
            "failure": cause.failure.words or None,
            "failures": failures if len(failures) > 1 else None,
            "replay": cause.replay or None,
            "locations": list(map(_place, cause.locations)) or None,
        }
    )


def _call_sites(sites: CallSites) -> _Json:
    return {"found": len(sites.ids), "tried": sites.tried, "handled": len(sites.handled_ids), "skipped": sites.skipped}


def _operation(trial: TrialResult) -> _Json:
    seen, quiet = trial.observation, trial.observation.quiet
    ruled_out = {"quiet_ops": quiet.ops, "rules_out_one_in": quiet.rules_out_one_in}
    return measured(
        {
            "operation": seen.label.operation,
            "path": seen.label.path,
            "way": seen.label.way or None,
            "verdict": trial.verdict,
            "reason": trial.reason,
            "unexercised": trial.unexercised,
            "untraced": seen.untraced,
            "ops": seen.ops,
            "duration_s": round(seen.seconds, 3),
            "statuses": by_name(seen.traffic.statuses),
            "tool": seen.checker and seen.checker.name,
            "cannot_see": seen.checker and seen.checker.cannot_see,
            "sites": seen.sites and _call_sites(seen.sites),
            **(ruled_out if trial.verdict is Verdict.CLEAN else {}),
            "settled": [{**key._asdict(), "growth": growth, "by_ops": ops} for key, growth, ops in quiet.settled],
            "logged": seen.logged,
            "series": [{**key._asdict(), "points": points} for key, points in seen.series.items()],
        }
    )


def _reach(reach: Reach) -> _Json:
    answers = {"requests": reach.statuses.total(), "statuses": by_name(reach.statuses), "reason": reach.reason}
    return _place(reach.place) | measured(answers)


def _blocks(report: Report) -> list[_Json]:
    entries = []
    first = len(report.run.observations)
    for one in report.blocks:
        entry = {
            "file": one.block.file,
            "line": one.block.line,
            "name": one.block.name,
            "verdict": one.verdict,
            "reason": one.reason,
            "causes": [cause.id for cause in one.causes],
            "operations": list(range(first, first + len(one.trials))),
            "duration_s": round(one.seconds, 3),
        }
        entries.append(measured(entry))
        first += len(one.trials)
    return entries


def _watch(watched: Watched) -> _Json:
    trends = [{**row.key._asdict(), "trend": row.trend, "floor": row.floor} for row in watched.rows]
    return measured({"master": watched.master, "reloads": watched.reloads, "hunt": watched.hunt, "gauges": trends})


def render(report: Report) -> str:
    numbers, run = _numbers_of_findings(report), report.run
    document = {
        "version": 1,
        "verdict": report.verdict,
        "partial": run.is_partial or None,
        "doubts": report.doubts,
        "causes": [_cause(cause, numbers[cause.signature]) for cause in report.causes],
        "findings": list(map(_finding, report.findings)),
        "not_measured": report.not_measured,
        "not_run": [measured(skipped._asdict()) for skipped in report.not_run],
        "operations": list(map(_operation, report.trials)),
        "coverage": list(map(_reach, report.coverage)) or None,
        "code": list(map(code.as_json, run.code)) or None,
        "changes": dict(run.changes) or None,
        "remarks": list(run.remarks) or None,
        "blocks": _blocks(report) or None,
        "watch": run.watched and _watch(run.watched),
    }
    return json.dumps(measured(document), indent=1) + "\n"
