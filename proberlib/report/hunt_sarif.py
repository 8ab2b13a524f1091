"""A hunt's report as SARIF 2.1.0, from which a code host marks the faulty line in a pull request."""

from __future__ import annotations

import json
import os
from pathlib import Path
from urllib.parse import quote

from proberlib.report.source import find_source
from proberlib.trace.stack import Frame, Stack
from proberlib.verdict import wording
from proberlib.verdict.causes import Cause
from proberlib.verdict.findings import Finding
from proberlib.verdict.report import Report, Verdict

_RULES = {
    "leak": "Something is taken again and again, and never given back",
    "crash": "A worker process dies",
    "hang": "A worker process no longer returns to its event loop",
    "stuck": "A request waits, and nothing could end the wait",
    "reply": "A reply is cut short, badly framed or missing",
}


def render(report: Report, fallback: str) -> str:
    """A code host drops a result that has no location, so one without a line is put on the file `fallback`."""
    results = [_of_cause(cause, fallback) for cause in report.causes]
    results += [_of_finding(finding, fallback) for finding in report.unexplained]
    doubts = [{"level": "error", "message": _message(doubt)} for doubt in report.doubts]
    rules = [{"id": kind, "shortDescription": {"text": text}} for kind, text in _RULES.items()]
    run = {
        "tool": {"driver": {"name": "proberlib", "rules": rules}},
        "invocations": [
            {"executionSuccessful": report.verdict is not Verdict.INCONCLUSIVE, "toolExecutionNotifications": doubts}
        ],
        "results": results,
    }
    schema = "https://json.schemastore.org/sarif-2.1.0.json"
    return json.dumps({"$schema": schema, "version": "2.1.0", "runs": [run]}, indent=1) + "\n"


def _of_cause(cause: Cause, fallback: str) -> dict[str, object]:
    stacks = {"where it happened": cause.stack, "the call that was made to fail": cause.failed}
    excuse = {"kind": "external", "justification": cause.known or f"--accept {', '.join(cause.accepted_by)}"}
    return {
        "ruleId": cause.kind,
        "level": "note" if cause.is_excused else "error",
        "message": _message("\n".join(wording.describe(cause))),
        "locations": [_location(cause.source_line) if cause.source_line else _in_file(Path(fallback))],
        "stacks": [_stack(title, stack) for title, stack in stacks.items() if stack],
        "partialFingerprints": {"proberlibCause/v1": cause.id},
        "suppressions": [excuse] if cause.is_excused else [],
    }


def _of_finding(finding: Finding, fallback: str) -> dict[str, object]:
    message = _message("\n".join(wording.describe_finding(finding)))
    return {"ruleId": finding.kind, "level": "error", "message": message, "locations": [_in_file(Path(fallback))]}


def _message(text: str) -> dict[str, str]:
    # In SARIF's text, square brackets make a link.
    return {"text": text.replace("\\", "\\\\").replace("[", "\\[").replace("]", "\\]")}


def _stack(title: str, stack: Stack) -> dict[str, object]:
    return {"message": {"text": title}, "frames": [{"module": f.object, "location": _location(f)} for f in stack]}


def _location(frame: Frame) -> dict[str, object]:
    named: dict[str, object] = {"logicalLocations": [{"name": wording.name_and_place(frame)[0], "kind": "function"}]}
    if frame.file and frame.line:
        named |= _in_file(find_source(frame) or Path(frame.file), frame.line)
    return named


def _in_file(path: Path, line: int = 1) -> dict[str, object]:
    """A code host knows files by their path from the top of the repository."""
    top = next((folder for folder in (Path.cwd(), *Path.cwd().parents) if (folder / ".git").exists()), Path.cwd())
    if path.exists() and path.resolve().is_relative_to(top):
        path = path.resolve().relative_to(top)
    uri = path.as_uri() if path.is_absolute() else quote(os.fsencode(path))
    return {"physicalLocation": {"artifactLocation": {"uri": uri}, "region": {"startLine": line}}}
