"""A hunt's report as JUnit XML: a test case for each trial, which fails with the causes that it saw."""

from __future__ import annotations

from proberlib.hunting import wording
from proberlib.hunting.findings import label
from proberlib.hunting.results import Report, Trial
from proberlib.report import blocks, junit
from proberlib.suites.results import SuiteReport


def render(report: Report) -> str:
    if isinstance(report, SuiteReport):
        return junit.render(blocks.as_test_cases(report))
    cases = [_of_trial(report, trial) for trial in report.trials]
    cases += [
        junit.TestCase(label(name, path), 0, "skipped", reason) for name, path, reason in report.not_run if reason
    ]
    missed = [reach for reach in report.coverage.reaches if reach.reason and report.coverage.is_surveyed]
    cases += [junit.TestCase(wording.name_of(reach.place), 0, "skipped", reach.reason or "") for reach in missed]
    if report.coverage.doubt in report.doubts:
        cases.append(junit.TestCase("coverage", 0, "error", report.doubts[0], type="inconclusive"))
    if not report.trials:
        # A file with only skips would show as green.
        cases.append(junit.TestCase("hunt", 0, "error", "no operation applied", type="inconclusive"))
    return junit.render(cases)


def _of_trial(report: Report, trial: Trial) -> junit.TestCase:
    lines, word = report.faults_in_words(trial), report.word_for(trial)
    case = junit.TestCase(trial.label, trial.seconds, output="\n".join(lines))
    if word == "inconclusive":
        return case._replace(state="error", message=trial.doubt or "", type=word)
    return case if word in ("clean", "accepted") else case._replace(state="failure", message=lines[0], type=word)
