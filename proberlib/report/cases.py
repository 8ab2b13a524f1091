"""A report as a list of tests, which JUnit XML, TAP and pytest all show.

A run that is not clean always has a case that fails or errs, and a clean one never has.
"""

from __future__ import annotations

from proberlib import tap
from proberlib.report import junit
from proberlib.report.junit import TestCase
from proberlib.verdict import wording
from proberlib.verdict.findings import joined
from proberlib.verdict.report import Part, Report, Verdict


def case_of(part: Part) -> TestCase:
    lines = part.in_words()
    if part.verdict is Verdict.LEAK:
        if part.rerun:
            lines.append(f"rerun: {part.rerun}")
        return TestCase(part.name, part.seconds, "failure", lines[0], "\n".join(lines), part.outcome)
    case = TestCase(part.name, part.seconds, output="\n".join(lines))
    if part.spoils_the_run:
        return case._replace(state="error", message=part.reason or "", type=part.outcome)
    if part.reason:
        return case._replace(state="skipped", message=f"{part.verdict}: {part.reason}")
    return case


def cases(report: Report) -> list[TestCase]:
    found = [case_of(part) for part in report.parts]
    for skipped in report.run.not_run:
        if skipped.reason:
            name = joined(skipped.operation, skipped.path, wording.few(skipped.shapes or ()))
            found.append(TestCase(name, 0, "skipped", skipped.reason))
    for reach in report.coverage:
        if reach.reason and report.run.locations.is_surveyed:
            found.append(TestCase(wording.name_of(reach.place), 0, "skipped", reach.reason))
    for shortfall in report.shortfalls:
        found.append(TestCase("enough was tested", 0, "error", shortfall, type=Verdict.INCONCLUSIVE))
    return found


def as_junit(report: Report) -> str:
    return junit.render(cases(report))


def as_tap(report: Report, text: str) -> str:
    """`text` is the report in words, which follows as comments."""
    found = cases(report)
    lines = [tap.plan(len(found))]
    for number, case in enumerate(found, 1):
        passes = case.state in ("passed", "skipped")
        lines.append(tap.result(passes, number, case.name, skip=case.message if case.state == "skipped" else None))
        if not passes:
            lines += tap.comments(case.message)
    return "\n".join([*lines, *map(str.rstrip, tap.comments(text))])
