"""A suite's results as nested TAP."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from proberlib.process.outcome import summarize
from proberlib.report.tap import test_line
from proberlib.scenario.result import Result


def nested(number: int, result: Result, forbidden_skip: str | None) -> Iterator[str]:
    for line in result.lines():
        # prove stops the whole suite at a bail-out, however deeply it is indented.
        yield "    " + re.sub(r"^(\s*)(?=Bail out!)", r"\1# ", line)
    outcome = result.outcome
    if forbidden_skip is not None:
        yield test_line(False, number, f"{outcome.name} (skipped but not allowlisted: {forbidden_skip})")
    else:
        yield test_line(
            not result.failed, number, outcome.name, outcome.reason if outcome.status == "skipped" else None
        )


def summary(results: Sequence[Result]) -> str:
    counts = summarize([result.outcome for result in results])
    parts = [f"{counts['passed']} passed", f"{counts['failed']} failed", f"{counts['skipped']} skipped"]
    if counts["out_of_memory"]:
        parts[1] += f" ({counts['out_of_memory']} out of memory)"
    if counts["timeout"]:
        parts.append(f"{counts['timeout']} timed out")
    checks = [f"{len(r.skipped_checks)} in {r.outcome.name}" for r in results if r.skipped_checks]
    return ", ".join(parts) + (f"; checks skipped: {', '.join(checks)}" if checks else "")
