"""A hunt's report as SARIF 2.1.0, from which a code host marks the faulty line in a pull request.

GitHub reads only a part of the format. It shows a result only at a line of a file in the repository, it shows code
flows but not stacks, and it tracks an alert from one commit to the next by `primaryLocationLineHash` alone.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from importlib import metadata
from pathlib import Path

from proberlib.report.sarif_lines import AlertLine
from proberlib.report.sarif_rules import rules
from proberlib.report.source import find_source
from proberlib.text import one_line
from proberlib.trace.stack import Frame, Halt, Stack
from proberlib.verdict import wording
from proberlib.verdict.causes import Cause, blamed
from proberlib.verdict.findings import Finding, Kind
from proberlib.verdict.report import Report, Verdict

# GitHub keeps no more results than this. It refuses a file with far more, or with 10,000 steps in a result's flows.
_MOST_RESULTS = 5000
_MOST_FAILURES = 20
# In SARIF's text, square brackets make a link and braces a placeholder.
_ESCAPES = str.maketrans({"\\": "\\\\", "[": "\\[", "]": "\\]", "{": "{{", "}": "}}"})


def render(report: Report, fallback: str) -> str:
    """A code host drops a result that has no location, so one without a line is put on the file `fallback`."""
    results = _Results(report, Path(fallback))
    failing = [results.of_cause(cause) for cause in report.causes if not cause.is_excused]
    failing += [results.of_finding(finding) for finding in report.unexplained]
    excused = [results.of_cause(cause) for cause in report.causes if cause.is_excused]
    doubts = [{"level": "error", "message": _message([doubt])} for doubt in report.doubts]
    run = {
        "tool": {"driver": {"name": "proberlib", "version": metadata.version("proberlib"), "rules": rules()}},
        "invocations": [
            {"executionSuccessful": report.verdict is not Verdict.INCONCLUSIVE, "toolExecutionNotifications": doubts}
        ],
        "columnKind": "utf16CodeUnits",
        "results": [*failing, *excused][:_MOST_RESULTS],
    }
    schema = "https://json.schemastore.org/sarif-2.1.0.json"
    return json.dumps({"$schema": schema, "version": "2.1.0", "runs": [run]}, indent=1) + "\n"


class _Results:
    def __init__(self, report: Report, fallback: Path) -> None:
        # A module's folder is marked at its `config` file.
        self._fallback = AlertLine(fallback / "config" if os.path.isdir(fallback) else fallback)
        self._blocks = {block.place: AlertLine(Path(block.file), block.line) for block in report.run.blocks}
        self._marked: set[tuple[Kind, AlertLine]] = set()

    def of_cause(self, cause: Cause) -> dict[str, object]:
        stacks = _stacks_of(cause)
        own_lines = _lines_of_cause(cause)
        line = _first_in_repository([*own_lines, *self._places_of(cause.findings)]) or next(iter(own_lines), None)
        fingerprint = None
        # Two results with one rule, file and fingerprint would be one alert.
        if line and line in own_lines and (cause.kind, line) not in self._marked:
            self._marked.add((cause.kind, line))
            fingerprint = line.fingerprint()

        message = _message(wording.describe(cause))
        related: list[dict[str, object]] = []
        for title, stack in list(stacks.items())[1:]:
            if other := _first_in_repository(_lines(blamed(stack))):
                related.append({"id": len(related) + 1, **_location(other, title)})
                message["text"] += f"\n[{title.translate(_ESCAPES)}]({len(related)})"
        excuse = {"kind": "external", "justification": cause.known or f"--accept {', '.join(cause.accepted_by)}"}
        return {
            "ruleId": cause.kind,
            "level": "note" if cause.is_excused else "error",
            "message": message,
            "locations": [{"physicalLocation": (line or self._fallback).physical_location()}],
            "relatedLocations": related,
            "stacks": [_stack(title, stack) for title, stack in stacks.items() if stack],
            "codeFlows": list(_code_flows(stacks)),
            "partialFingerprints": {"primaryLocationLineHash": fingerprint or cause.id, "proberlibCause/v1": cause.id},
            "suppressions": [excuse] if cause.is_excused else [],
        }

    def of_finding(self, finding: Finding) -> dict[str, object]:
        line = _first_in_repository(self._places_of([finding])) or self._fallback
        identity = repr([finding.label, finding.process, finding.gauge])
        return {
            "ruleId": finding.kind,
            "level": "error",
            "message": _message(wording.describe_finding(finding)),
            "locations": [{"physicalLocation": line.physical_location()}],
            "partialFingerprints": {"primaryLocationLineHash": hashlib.sha256(identity.encode()).hexdigest()[:16]},
        }

    def _places_of(self, findings: Sequence[Finding]) -> list[AlertLine]:
        """The blocks of a suite and the locations of a conf in which they were found."""
        blocks = [self._blocks[finding.path] for finding in findings if finding.path in self._blocks]
        return blocks + [AlertLine(Path(at.file), at.line) for finding in findings for at in finding.locations]


def _stacks_of(cause: Cause) -> dict[str, Stack]:
    """By their titles. The first is where it happened."""
    stacks = {"where it happened": cause.stack}
    if isinstance(what := cause.sightings[0].what, Halt):
        stacks |= {"where the memory was allocated": what.allocated, "where the memory was freed": what.freed}
    for failure in cause.failures[:_MOST_FAILURES]:
        caller = " at ".join(filter(None, wording.name_and_place(blamed(failure.stack)[0])))
        stacks[one_line(f"after {failure.words} in {caller}")] = failure.stack
    return stacks


def _lines_of_cause(cause: Cause) -> list[AlertLine]:
    """The best first. A line in a system's header or an installed library leads on to its caller."""
    guilty = cause.sightings[0].guilty_stack
    callers = [frame for frame in (*guilty, *cause.failed) if frame.object_kind in ("module", "script")]
    return _lines([*blamed(guilty), *callers])


def _lines(frames: Sequence[Frame]) -> list[AlertLine]:
    return [line for frame in frames if (line := _line_of(frame))]


def _line_of(frame: Frame) -> AlertLine | None:
    is_of_a_flag = frame.object_kind == "script" and not frame.source
    if not (frame.file and frame.line) or is_of_a_flag:
        return None
    return AlertLine(find_source(frame) or Path(frame.file), frame.line)


def _first_in_repository(lines: Sequence[AlertLine]) -> AlertLine | None:
    return next((line for line in lines if line.in_repository), None)


def _message(lines: Sequence[str]) -> dict[str, str]:
    return {"text": "\n".join(map(one_line, lines)).translate(_ESCAPES)}


def _location(line: AlertLine, words: str) -> dict[str, object]:
    return {"physicalLocation": line.physical_location(), "message": _message([words])}


def _stack(title: str, stack: Stack) -> dict[str, object]:
    frames = []
    for frame in stack:
        name = one_line(wording.name_and_place(frame)[0])
        location: dict[str, object] = {"logicalLocations": [{"name": name, "kind": "function"}]}
        if line := _line_of(frame):
            location["physicalLocation"] = line.physical_location()
        frames.append({"module": one_line(frame.object), "location": location})
    return {"message": _message([title]), "frames": frames}


def _code_flows(stacks: Mapping[str, Stack]) -> Iterator[dict[str, object]]:
    """Each stack as steps from the outermost call inwards, as far as they are in the repository."""
    for title, stack in stacks.items():
        steps = []
        for frame in reversed(stack):
            if (line := _line_of(frame)) and line.in_repository:
                steps.append({"location": _location(line, wording.name_and_place(frame)[0])})
        if steps:
            yield {"message": _message([title]), "threadFlows": [{"locations": steps}]}
