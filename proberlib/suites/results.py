"""What a hunt of a suite hands back: a verdict for each block, and one report over all their trials."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from proberlib.hunting.causes import Cause
from proberlib.hunting.findings import Finding
from proberlib.hunting.options import HuntOptions
from proberlib.hunting.results import NotRun, Report, Trial
from proberlib.suites.outline import Heading

BlockVerdict = Literal["clean", "leak", "inconclusive", "skipped"]


class Hunted(NamedTuple):
    """What came of one block, before causes are merged and accepted."""

    heading: Heading
    trials: Sequence[Trial] = ()
    not_run: Sequence[NotRun] = ()
    skipped: str | None = None
    doubt: str | None = None
    """Why it could not be hunted, although nothing that it needs is missing."""
    seconds: float = 0.0


class BlockRow(NamedTuple):
    heading: Heading
    verdict: BlockVerdict
    word: str
    """The verdict as people read it, such as "crash"."""
    reason: str | None
    causes: Sequence[Cause]
    unexplained: Sequence[Finding]
    trials: Sequence[Trial]
    seconds: float

    @property
    def title(self) -> str:
        return f"{self.heading.place} {self.heading.name}".rstrip()


@dataclass(frozen=True)
class SuiteReport(Report):
    """Blocks without a verdict are counted and listed, but cast no doubt on the others."""

    hunted: Sequence[Hunted] = ()
    rerun: str = "proberlib hunt"
    """The command that hunts one block again as this run did, if its place is added."""
    quiet_ops: int = 0
    """What --ops asked for."""

    @classmethod
    def of(cls, hunted: Sequence[Hunted], options: HuntOptions, rerun: str, named: Collection[str]) -> SuiteReport:
        trials = [trial for block in hunted for trial in block.trials]
        not_run = dict.fromkeys(step for block in hunted for step in block.not_run)
        return cls(trials, list(not_run), options.accept, hunted, rerun, options.ops, named=named)

    def is_shortened(self, trial: Trial) -> bool:
        """Its requests block the worker for so long that there was no time for all of them."""
        return trial.operation == "request" and trial.quiet_ops < self.quiet_ops

    @cached_property
    def rows(self) -> list[BlockRow]:
        return [self._row(block) for block in self.hunted]

    def _row(self, block: Hunted) -> BlockRow:
        faults = [self.faults(trial) for trial in block.trials if trial.findings]
        causes = list({cause.id: cause for of_trial, _ in faults for cause in of_trial}.values())
        unexplained = [finding for _, findings in faults for finding in findings]
        words = {self.word_for(trial) for trial in block.trials}
        doubts = [block.doubt, *(_doubt_of(trial) for trial in block.trials if trial.doubt)]

        verdict: BlockVerdict
        word: str
        if failure := next((word for word in ("crash", "hang", "leak") if word in words), None):
            verdict, word, reason = "leak", failure, None
        elif block.skipped:
            verdict, word, reason = "skipped", "skipped", block.skipped
        elif doubt := next(filter(None, doubts), None if block.trials else "no operation applied to it"):
            verdict, word, reason = "inconclusive", "inconclusive", doubt
        else:
            verdict, word, reason = "clean", "accepted" if causes else "clean", None
        return BlockRow(block.heading, verdict, word, reason, causes, unexplained, block.trials, block.seconds)

    @cached_property
    def counts(self) -> Counter[BlockVerdict]:
        return Counter(row.verdict for row in self.rows)

    def word_for(self, trial: Trial | None = None) -> str:
        word = super().word_for(trial)
        if trial is None and word in ("clean", "inconclusive"):
            return "clean" if self.counts["clean"] and not self.doubts else "inconclusive"
        return word

    @property
    def doubts(self) -> list[str]:
        return self._lack_of_sites()


def _doubt_of(trial: Trial) -> str | None:
    return (
        trial.doubt if trial.operation == "request" else f"{trial.operation} {trial.way}".strip() + f": {trial.doubt}"
    )
