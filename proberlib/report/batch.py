"""Reports a run as its results arrive: nested TAP for a batch, and JUnit XML if that is wanted."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from proberlib import tap
from proberlib.process.outcome import summarize
from proberlib.report import junit
from proberlib.report.files import claim_reports, is_stored, write_reports
from proberlib.scenario.result import ScenarioResult, SkipPolicy
from proberlib.text import one_line


def remark(text: str) -> None:
    """A comment on stderr, so that stdout is the same from run to run."""
    tap.emit(*tap.comments(one_line(text)), file=sys.stderr)


class BatchReporter:
    """A lone scenario has printed its own TAP already, so without `is_batch` little is added."""

    def __init__(
        self, skips: SkipPolicy, junit_path: Path | None, rerun: Callable[[ScenarioResult], str], is_batch: bool
    ) -> None:
        self.results: list[ScenarioResult] = []
        self.failed = False
        self._skips = skips
        self._junit_path = junit_path
        self._cases: list[junit.TestCase] = []
        self._rerun = rerun
        self._is_batch = is_batch

    def begin(self, planned: int) -> None:
        if self._junit_path:
            claim_reports({"junit": self._junit_path})
            # If this run is killed, the file tells CI so. A pipe takes only one report, which must be the last.
            if is_stored(self._junit_path) or not self._junit_path.exists():
                self._write_junit("the run did not finish")
        if self._is_batch and planned:
            tap.emit(tap.plan(planned))

    def add(self, result: ScenarioResult) -> None:
        self.results.append(result)
        objection = self._skips.objection(result)
        self._cases.append(_test_case(result, objection))
        if self._is_batch:
            sys.stdout.writelines(f"{line}\n" for line in nested(len(self.results), result, objection))
        elif objection:
            tap.emit(*tap.bail_out(objection))
        if result.failed or objection:
            self.failed = True
            stream = sys.stdout if self._is_batch else sys.stderr
            tap.emit(*tap.comments(f"rerun: {self._rerun(result)}"), file=stream)
        elif result.outcome.name in self._skips.allowed and not result.skipped:
            remark(f"{result.outcome.name} is allowed to skip, but did not")
        sys.stdout.flush()

    def end(self) -> None:
        if not self._is_batch or any(result.outcome.status != "skipped" for result in self.results):
            self._close(None)
        elif self.results:
            self._close("nothing ran: every scenario was skipped")
        else:
            self._close("nothing ran: no scenario was selected")

    def cut_short(self) -> None:
        self._close("the run did not finish")

    def _close(self, failure: str | None) -> None:
        if failure:
            self.failed = True
        try:
            if self._is_batch:
                tap.emit(*tap.comments(summary(self.results)))
                if failure:
                    tap.emit(*tap.bail_out(failure))
        finally:
            self._write_junit(failure)

    def _write_junit(self, failure: str | None) -> None:
        if not self._junit_path:
            return
        cases = list(self._cases)
        if failure:
            # A failure of the batch as a whole needs a case too, or a CI system would show the file as green.
            # JUnit calls the whole a suite.
            cases.append(junit.TestCase("suite", 0, "failure", failure))
        write_reports({self._junit_path: junit.render(cases)})


def _test_case(result: ScenarioResult, objection: str | None) -> junit.TestCase:
    outcome = result.outcome
    case = junit.TestCase(outcome.name, outcome.duration_s, output=result.tail())
    if result.failed or objection:
        return case._replace(state="failure", message=objection or outcome.line(), type=outcome.status)
    if outcome.status == "skipped":
        return case._replace(state="skipped", message=outcome.reason or "")
    return case


def nested(number: int, result: ScenarioResult, objection: str | None) -> Iterator[str]:
    yield from map(tap.nested, result.lines())
    outcome = result.outcome
    if objection:
        yield tap.result(False, number, f"{outcome.name} ({objection})")
    else:
        skip = outcome.reason if outcome.status == "skipped" else None
        yield tap.result(not result.failed, number, outcome.name, skip=skip)


def summary(results: Sequence[ScenarioResult]) -> str:
    counts = summarize([result.outcome for result in results])
    parts = [f"{counts['passed']} passed", f"{counts['failed']} failed", f"{counts['skipped']} skipped"]
    if counts["out_of_memory"]:
        parts[1] += f" ({counts['out_of_memory']} out of memory)"
    if counts["timeout"]:
        parts.append(f"{counts['timeout']} timed out")
    line = ", ".join(parts)
    if checks := [f"{len(one.skipped_checks)} in {one.outcome.name}" for one in results if one.skipped_checks]:
        line += f"; checks skipped: {', '.join(checks)}"
    return one_line(line)
