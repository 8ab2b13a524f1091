"""A suite's blocks in words and as tables."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from proberlib.probe.evidence import counted
from proberlib.text import one_line
from proberlib.verdict import wording
from proberlib.verdict.causes import Cause
from proberlib.verdict.report import BlockResult, Outcome, Report, Verdict

_MAX_NAMED = 3
_ALWAYS_LISTED = (Outcome.CLEAN, Outcome.LEAK, Outcome.INCONCLUSIVE, Outcome.SKIPPED)


def paragraphs(report: Report) -> list[list[str]]:
    """One for each cause, and for like findings that have none, with every block that showed it."""
    found = [[*wording.describe(cause), *_where(showing(report, cause))] for cause in report.causes]
    alike: dict[object, list[BlockResult]] = defaultdict(list)
    for block in report.blocks:
        if block.unexplained:
            alike[tuple((one.operation, one.key, f"{one.per_op:.2g}") for one in block.unexplained)].append(block)
    for blocks in alike.values():
        lines = [line for finding in blocks[0].unexplained for line in wording.describe_finding(finding)]
        found.append([*lines, *_where(blocks)])
    return found


def showing(report: Report, cause: Cause) -> list[BlockResult]:
    return [block for block in report.blocks if any(one.id == cause.id for one in block.causes)]


def _where(blocks: Sequence[BlockResult]) -> list[str]:
    """The blocks of one bug, and how to see it again."""
    names = [*(block.name for block in blocks[:_MAX_NAMED]), *_places(blocks[_MAX_NAMED:])]
    lines = [
        f"  in {counted(len(blocks), 'block')}:",
        *(f"    {name}" for name in names),
        f"  rerun: {blocks[0].rerun}",
    ]
    return list(map(one_line, lines))


def _places(blocks: Iterable[BlockResult]) -> list[str]:
    """Such as `t/a.t:9, 21`, for each file."""
    return [f"{file}:{', '.join(str(one.block.line) for one in own)}" for file, own in by_file(blocks).items()]


def by_file(blocks: Iterable[BlockResult]) -> dict[str, list[BlockResult]]:
    grouped = defaultdict(list)
    for one in blocks:
        grouped[one.block.file].append(one)
    return grouped


def overview(report: Report) -> list[list[str]]:
    """A table with its heading: a row for each block of a single file, and otherwise one for each file."""
    files = by_file(report.blocks)
    if len(files) > 1:
        columns = list(_tally(report.blocks))
        rows: list[list[str]] = [["file", *columns]]
        for file, own in files.items():
            counts = _tally(own)
            rows.append([file, *(str(counts.get(outcome) or "-") for outcome in columns)])
        return rows
    rows = [["block", "ops", "verdict"]]
    for block in report.blocks:
        ops = sum(trial.observation.ops for trial in block.trials)
        rows.append([block.name[:70], str(ops or "-"), block.outcome])
    return rows


def notes(report: Report) -> list[str]:
    """Each reason for a block's lack of a verdict once, and the blocks that were too slow for a full trial."""
    by_reason, by_rate = defaultdict(list), defaultdict(list)
    for block in sorted(report.blocks, key=lambda block: block.verdict):
        # One that spoils the run is among the report's doubts.
        if block.reason and not block.spoils_the_run:
            by_reason[block.verdict, block.reason.rstrip(".")].append(block)
        for trial in block.trials:
            if block.verdict is Verdict.CLEAN and trial.observation.quiet.is_shortened:
                by_rate[trial.observation.quiet.rules_out_one_in].append(block)

    lines = []
    for (verdict, reason), blocks in by_reason.items():
        lines.append(f"{verdict.capitalize()}: {reason} ({'; '.join(_places(blocks))}).")
    for one_in, blocks in sorted(by_rate.items()):
        rate = "every request" if one_in < 3 else f"1 request in {one_in}"
        places = "; ".join(_places(blocks))
        lines.append(
            f"Slow: there was time only to rule out a leak on {rate} ({places}); raise --max-seconds for more."
        )
    return lines


def summary(blocks: Sequence[BlockResult]) -> str:
    counts = ", ".join(f"{count} {outcome}" for outcome, count in _tally(blocks).items())
    return f"{counted(len(blocks), 'block')}: {counts}"


def _tally(blocks: Sequence[BlockResult]) -> dict[Outcome, int]:
    """A block counts under its worst bug. A kind of bug other than a leak is listed only if a block has it."""
    counts = Counter(Outcome.CLEAN if block.verdict is Verdict.CLEAN else block.outcome for block in blocks)
    return {outcome: counts[outcome] for outcome in Outcome if counts[outcome] or outcome in _ALWAYS_LISTED}
