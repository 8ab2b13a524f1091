"""A suite's blocks in each of a hunt's reports: words, TAP, JUnit and JSON."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple, get_args

from proberlib import tap
from proberlib.hunting import wording
from proberlib.hunting.causes import Cause
from proberlib.hunting.results import Trial
from proberlib.process.outcome import measured
from proberlib.report import junit
from proberlib.suites.results import BlockRow, BlockVerdict, SuiteReport
from proberlib.text import one_line

VERDICTS: tuple[BlockVerdict, ...] = get_args(BlockVerdict)
_MAX_NAMED = 3


class FaultInBlocks(NamedTuple):
    """One cause, or like findings that have none, with every block that showed it."""

    lines: list[str]
    rows: list[BlockRow]


def faults(report: SuiteReport) -> list[FaultInBlocks]:
    alike: dict[object, FaultInBlocks] = {}
    for row in report.rows:
        if row.unexplained:
            key = tuple((one.operation, one.process, one.gauge, f"{one.per_op:.2g}") for one in row.unexplained)
            lines = [line for finding in row.unexplained for line in wording.describe_finding(finding)]
            alike.setdefault(key, FaultInBlocks(lines, [])).rows.append(row)
    return [
        *(FaultInBlocks(wording.describe(cause), showing(report, cause)) for cause in report.causes),
        *alike.values(),
    ]


def showing(report: SuiteReport, cause: Cause) -> list[BlockRow]:
    return [row for row in report.rows if any(one.id == cause.id for one in row.causes)]


def where(report: SuiteReport, rows: Sequence[BlockRow]) -> list[str]:
    """The blocks of one fault, and how to see it again."""
    lines = [f"  in {_blocks(len(rows))}:", *(f"    {row.title}" for row in rows[:_MAX_NAMED])]
    lines += [f"    {text}" for text in _places(rows[_MAX_NAMED:])]
    return [one_line(line) for line in (*lines, f"  rerun: {rerun(report, rows[0])}")]


def rerun(report: SuiteReport, row: BlockRow) -> str:
    return f"{report.rerun} {row.heading.argument}"


def _blocks(count: int) -> str:
    return f"{count} block{'s' * (count != 1)}"


def _places(rows: Iterable[BlockRow]) -> list[str]:
    """Such as `t/a.t:9, 21`, for each file."""
    return [f"{file}:{', '.join(str(row.heading.line) for row in own)}" for file, own in by_file(rows).items()]


def by_file(rows: Iterable[BlockRow]) -> dict[str, list[BlockRow]]:
    grouped = defaultdict(list)
    for row in rows:
        grouped[row.heading.file].append(row)
    return grouped


def overview(report: SuiteReport) -> list[list[str]]:
    """A table with its heading: a row for each block of a single file, and otherwise one for each file."""
    files = by_file(report.rows)
    if len(files) > 1:
        counts = {file: [sum(row.verdict == one for row in own) for one in VERDICTS] for file, own in files.items()}
        return [["file", *VERDICTS], *([file, *(str(n or "-") for n in counted)] for file, counted in counts.items())]
    rows = [[row.title[:70], str(sum(trial.ops for trial in row.trials) or "-"), row.word] for row in report.rows]
    return [["block", "ops", "verdict"], *rows]


def notes(report: SuiteReport) -> list[str]:
    return [*_reasons(report), *_shortened(report)]


def _reasons(report: SuiteReport) -> list[str]:
    """Each reason once, with the blocks that it holds for."""
    grouped = defaultdict(list)
    for row in sorted(report.rows, key=lambda row: row.verdict):
        if row.reason:
            grouped[row.verdict, row.reason.rstrip(".")].append(row)
    return [f"{word.capitalize()}: {reason} ({'; '.join(_places(rows))})." for (word, reason), rows in grouped.items()]


def _shortened(report: SuiteReport) -> list[str]:
    by_rate = defaultdict(list)
    for row in report.rows:
        for trial in filter(report.is_shortened, row.trials if row.verdict == "clean" else ()):
            by_rate[trial.rules_out_one_in].append(row)
    return [
        f"Slow: there was time only to rule out a leak on {'every request' if n < 3 else f'1 request in {n}'} "
        f"({'; '.join(_places(rows))}); raise --max-seconds for more."
        for n, rows in sorted(by_rate.items())
    ]


def claim(report: SuiteReport) -> tuple[str, list[Trial]]:
    """Of which blocks the report says what is ruled out, and their trials."""
    rows = [row for row in report.rows if row.word == "clean" and not any(map(report.is_shortened, row.trials))]
    return f"In {_blocks(len(rows))}, this", [trial for row in rows for trial in row.trials]


def summary(report: SuiteReport) -> str:
    return f"{_blocks(len(report.rows))}: " + ", ".join(f"{report.counts[one]} {one}" for one in VERDICTS)


def counted(rows: Sequence[BlockRow]) -> str:
    return ", ".join(f"{n} {one}" for one in VERDICTS if (n := sum(row.verdict == one for row in rows)))


def in_words(row: BlockRow) -> list[str]:
    paragraphs = [*map(wording.describe, row.causes), *map(wording.describe_finding, row.unexplained)]
    return [line for paragraph in paragraphs for line in paragraph]


def as_tap(report: SuiteReport, text: str) -> str:
    """`text` is the report in words, which follows as comments. TAP has no word for inconclusive, so that is a skip."""
    lines = [tap.plan(len(report.rows) + (report.verdict == "inconclusive"))]
    for number, row in enumerate(report.rows, 1):
        skip = f"inconclusive: {row.reason}" if row.verdict == "inconclusive" else row.reason
        lines.append(tap.result(row.verdict != "leak", number, row.title, skip=skip))
        lines += tap.comments(*(f"{wording.headline(cause)}   [{cause.id}]" for cause in row.causes))
    if report.verdict == "inconclusive":
        lines.append(tap.result(False, len(report.rows) + 1, "some block reached a verdict"))
    return "\n".join([*lines, *map(str.rstrip, tap.comments(text))])


def as_test_cases(report: SuiteReport) -> list[junit.TestCase]:
    cases = [_test_case(report, row) for row in report.rows]
    if report.verdict == "inconclusive":
        # A file with only skips would show as green.
        cases.append(junit.TestCase("hunt", 0, "error", "no block reached a verdict", type="inconclusive"))
    return cases


def _test_case(report: SuiteReport, row: BlockRow) -> junit.TestCase:
    lines = in_words(row)
    if row.verdict == "leak":
        output = "\n".join([*lines, f"rerun: {rerun(report, row)}"])
        return junit.TestCase(row.title, row.seconds, "failure", lines[0], output, row.word)
    if row.reason:
        return junit.TestCase(row.title, row.seconds, "skipped", f"{row.verdict}: {row.reason}")
    return junit.TestCase(row.title, row.seconds, output="\n".join(lines))


def as_json(report: SuiteReport) -> list[dict[str, object]]:
    numbers = {id(trial): number for number, trial in enumerate(report.trials)}
    return [
        measured(
            {
                "file": row.heading.file,
                "line": row.heading.line,
                "name": row.heading.name,
                "verdict": row.verdict,
                "reason": row.reason,
                "causes": [cause.id for cause in row.causes],
                "operations": [numbers[id(trial)] for trial in row.trials],
                "duration_s": round(row.seconds, 3),
            }
        )
        for row in report.rows
    ]
