"""The one result of a hunt, a suite or a watch. `decide` makes it, and every output only formats it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from proberlib.errors import CheckFailed
from proberlib.verdict import wording
from proberlib.verdict.causes import Cause
from proberlib.verdict.coverage import Reach
from proberlib.verdict.findings import Finding, Kind, TextEnum, joined
from proberlib.verdict.observations import BlockRun, CallSites, Claim, NotRun, Observation, Run


class Verdict(TextEnum):
    """The answer for programs. Every kind of bug is a `leak` here."""

    CLEAN = "clean"
    LEAK = "leak"
    INCONCLUSIVE = "inconclusive"
    SKIPPED = "skipped"
    """Only a block can be skipped, and never a whole run."""

    def exit_code(self) -> int:
        return {Verdict.CLEAN: 0, Verdict.LEAK: 1}.get(self, 2)


class Outcome(TextEnum):
    """The answer as people read it."""

    CLEAN = "clean"
    ACCEPTED = "accepted"
    KNOWN = "known"
    LEAK = "leak"
    MEMORY = "memory error"
    CRASH = "crash"
    HANG = "hang"
    STUCK = "stuck request"
    REPLY = "broken reply"
    LOCK = "missing lock"
    BLOCKING = "blocking call"
    INCONCLUSIVE = "inconclusive"
    SKIPPED = "skipped"

    @property
    def verdict(self) -> Verdict:
        if self in (Outcome.ACCEPTED, Outcome.KNOWN):
            return Verdict.CLEAN
        if any(self.value == kind.words for kind in Kind):
            return Verdict.LEAK
        return Verdict(self.value)


@dataclass(frozen=True)
class Result:
    """What was decided of a trial, of a block or of the whole run."""

    outcome: Outcome
    causes: Sequence[Cause]
    """Those that fail the run come first."""
    unexplained: Sequence[Finding]
    """The findings that no cause accounts for. They have no owner, so nothing can accept them."""

    @property
    def verdict(self) -> Verdict:
        return self.outcome.verdict

    def in_words(self) -> list[str]:
        paragraphs = [*map(wording.describe, self.causes), *map(wording.describe_finding, self.unexplained)]
        return [line for paragraph in paragraphs for line in paragraph]


@dataclass(frozen=True)
class Part(Result):
    """A trial or a block: what JUnit, TAP and pytest show as one test."""

    name: str
    seconds: float
    reason: str | None
    """Why it is inconclusive or skipped."""
    spoils_the_run: bool
    """Whether its lack of a verdict is enough to leave the whole run without one."""
    rerun: str

    @property
    def short_name(self) -> str:
        return self.name


@dataclass(frozen=True)
class TrialResult(Part):
    observation: Observation
    unexercised: str | None
    """Why its requests were refused, if that may be harmless. It then adds nothing to what the report rules out."""

    @property
    def way(self) -> str:
        return self.observation.label.way

    @property
    def sites(self) -> CallSites | None:
        return self.observation.sites


@dataclass(frozen=True)
class BlockResult(Part):
    block: BlockRun
    trials: Sequence[TrialResult]
    is_counted: bool
    """False if the suite itself skips it."""

    @property
    def short_name(self) -> str:
        return self.block.place

    @property
    def is_in_the_claims(self) -> bool:
        """Whether what the report rules out holds for it."""
        is_shortened = any(trial.observation.quiet.is_shortened for trial in self.trials)
        return self.outcome is Outcome.CLEAN and not is_shortened


@dataclass(frozen=True, repr=False)
class Report(Result):
    run: Run
    parts: Sequence[Part]
    """The blocks, and the trials that belong to no block."""
    blocks: Sequence[BlockResult]
    trials: Sequence[TrialResult]
    """All of them, those of the blocks included."""
    not_run: Sequence[NotRun]
    shortfalls: Sequence[str]
    """Why the run as a whole has tested too little, whatever its parts say."""
    coverage: Sequence[Reach]
    claims: Sequence[Claim]
    """What a clean verdict rules out."""
    unused_patterns: Sequence[str]
    """Those of --accept that matched no cause."""

    def __repr__(self) -> str:
        return f"<Report of a {self.run.command}: {self.outcome}>"

    @property
    def findings(self) -> list[Finding]:
        return [finding for trial in self.trials for finding in trial.observation.findings]

    @property
    def not_measured(self) -> Mapping[str, str]:
        """The reason for each gauge that was not watched."""
        return {gauge: why for trial in self.trials for gauge, why in trial.observation.not_measured.items()}

    @property
    def doubts(self) -> list[str]:
        """One line for each reason why the run could not be clean, even with no finding."""
        names: dict[str | None, list[str]] = {}
        for part in self.parts:
            if part.spoils_the_run:
                names.setdefault(part.reason, []).append(part.short_name)
        return [*self.shortfalls, *(f"{wording.few(alike)}: {reason}" for reason, alike in names.items())]

    def check(self) -> None:
        """Fail, with the evidence, unless the verdict is clean."""
        if self.verdict is Verdict.CLEAN:
            return
        lines = [line for cause in self.causes for line in wording.describe(cause)]
        lines += [line for finding in self.findings for line in wording.describe_finding(finding)]
        lines += self.doubts
        for skipped in self.not_run:
            if skipped.reason:
                lines.append(f"{joined(skipped.operation, skipped.path)} does not apply: {skipped.reason}")
        raise CheckFailed(f"{self.run.command}: {self.outcome}", lines)
