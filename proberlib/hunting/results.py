"""What a hunt hands back."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, Literal, NamedTuple

from proberlib.errors import CheckFailed
from proberlib.hunting import wording
from proberlib.hunting.causes import Cause, Traced, group
from proberlib.hunting.coverage import Coverage
from proberlib.hunting.findings import ConfPlace, Finding, Key, label
from proberlib.probe.evidence import Leftover
from proberlib.traffic.request import NO_STATUS

Verdict = Literal["clean", "leak", "inconclusive"]


class Settled(NamedTuple):
    key: Key
    growth: int
    by_ops: int


@dataclass
class Sites:
    """The calls that can fail, in one trial of `faults`."""

    found: int = 0
    tried: int = 0
    handled: int = 0
    skipped: int = 0
    """Another trial of the hunt has tried them."""
    growing_anyway: Sequence[str] = ()
    """The gauges that grow even when nothing fails."""


@dataclass
class Trial:
    """One operation, repeated until the answer was clear."""

    operation: str
    path: str | None = None
    way: str = ""
    target: str = ""
    """The path that was requested, where `path` may be the name of a request file."""
    unit: str = "operation"
    ops: int = 0
    seconds: float = 0.0
    statuses: Counter[int] = field(default_factory=Counter)
    statuses_of_parts: Sequence[Counter[int]] = ()
    """In a mix, those of each part of its workload."""
    places: Sequence[ConfPlace] = ()
    served: int = 0
    """The replies that were no error, or an expected one."""
    series: dict[Key, Sequence[tuple[int, int]]] = field(default_factory=dict)
    """For each gauge, its value after so many operations."""
    findings: list[Finding] = field(default_factory=list)
    is_provisional: bool = False
    """Convicted before a cache could have filled, which holds only if its causes are known from another trial."""
    traced: list[Traced] = field(default_factory=list)
    untraced: str | None = None
    """Why its findings have no stack."""
    settled: list[Settled] = field(default_factory=list)
    doubt: str | None = None
    """Why a trial without findings still proves nothing."""
    unexercised: str | None = None
    """Why its requests were refused, if that is harmless. The report's claim then leaves it out."""
    sites: Sites | None = None
    quiet_ops: int = 0
    rules_out_one_in: int = 0
    not_measured: dict[str, str] = field(default_factory=dict)
    logged: list[str] = field(default_factory=list)
    """Severe log lines that are no finding."""

    def finding(self, key: Key, amount: int, facts: Sequence[Leftover | str], ops: int) -> Finding:
        per_op = round(amount / ops, 6)
        return Finding(self.operation, *key, per_op, facts, ops, self.path, self.way, self.unit, self.places)

    @property
    def label(self) -> str:
        return label(self.operation, self.path, self.way)

    @property
    def verdict(self) -> Verdict:
        return "leak" if self.findings else "inconclusive" if self.doubt else "clean"

    @property
    def statuses_seen(self) -> str:
        return ", ".join(f"{'none' if s == NO_STATUS else s} x{n}" for s, n in sorted(self.statuses.items()))


class NotRun(NamedTuple):
    operation: str
    path: str | None = None
    reason: str | None = None
    """Why it does not apply. None for one that is no default and was not asked for."""


@dataclass(frozen=True)
class Report:
    job: ClassVar[str] = "hunt"

    trials: Sequence[Trial]
    not_run: Sequence[NotRun] = ()
    accept: Collection[str] = ()
    """The patterns of --accept."""
    coverage: Coverage = field(default_factory=Coverage, kw_only=True)
    changes: Mapping[str, int] = field(default_factory=dict, kw_only=True)
    """How many directives of a real conf were changed, for each reason."""
    named: Collection[str] = field(default=(), kw_only=True)
    """The operations that the user asked for."""

    @cached_property
    def findings(self) -> list[Finding]:
        return [finding for trial in self.trials for finding in trial.findings]

    @cached_property
    def causes(self) -> list[Cause]:
        """Those that fail the run come first."""
        causes = group((traced for trial in self.trials for traced in trial.traced), self.accept)
        return sorted(causes, key=lambda cause: cause.accepted)

    @cached_property
    def unexplained(self) -> list[Finding]:
        """The findings that no cause accounts for. They have no owner, so nothing can accept them."""
        explained = {id(finding) for cause in self.causes for finding in cause.findings}
        return [finding for finding in self.findings if id(finding) not in explained]

    def faults(self, trial: Trial | None = None) -> tuple[list[Cause], list[Finding]]:
        """The causes and the unexplained findings, of one trial or of all."""
        if trial is None:
            return self.causes, self.unexplained
        sites, own = {traced.site for traced in trial.traced}, set(map(id, trial.findings))
        causes = [cause for cause in self.causes if cause.sightings[0].site in sites]
        return causes, [finding for finding in self.unexplained if id(finding) in own]

    def faults_in_words(self, trial: Trial | None = None) -> list[str]:
        causes, findings = self.faults(trial)
        paragraphs = [*map(wording.describe, causes), *map(wording.describe_finding, findings)]
        return [line for paragraph in paragraphs for line in paragraph]

    def word_for(self, trial: Trial | None = None) -> str:
        """The verdict as people read it: a crash or a hang by that name, and "accepted" for an excused trial."""
        causes, findings = self.faults(trial)
        kinds = {cause.kind for cause in causes if not cause.accepted} | {finding.kind for finding in findings}
        if kinds:
            return next(kind for kind in ("crash", "hang", "leak") if kind in kinds)
        if trial is None:
            return "inconclusive" if self.doubts or not self.trials else "clean"
        return "inconclusive" if trial.doubt else "accepted" if causes else "clean"

    @property
    def verdict(self) -> Verdict:
        word = self.word_for()
        return "clean" if word == "clean" else "inconclusive" if word == "inconclusive" else "leak"

    @property
    def doubts(self) -> list[str]:
        """One line for each reason why trials that do not fail the run still prove nothing."""
        labels: dict[str, list[str]] = {}
        for trial in self.trials:
            if trial.doubt and self.word_for(trial) == "inconclusive":
                labels.setdefault(trial.doubt, []).append(trial.label)
        if self.coverage.doubt and not self.findings and all(trial.unexercised for trial in self.trials if trial.doubt):
            return [self.coverage.doubt]
        return [f"{', '.join(doubted)}: {doubt}" for doubt, doubted in labels.items()] or self._lack_of_sites()

    def _lack_of_sites(self) -> list[str]:
        """The user's own requests are always sent, and their clean trial must not vouch for a sweep."""
        if "faults" not in self.named or any(trial.sites and trial.sites.found for trial in self.trials):
            return []
        return ["faults: no call was found that could be made to fail"] * bool(self.trials)

    @property
    def not_measured(self) -> dict[str, str]:
        """The reason for each gauge that could not be read."""
        return {gauge: reason for trial in self.trials for gauge, reason in trial.not_measured.items()}

    def check(self) -> None:
        """Fail, with the evidence, unless the verdict is clean."""
        if self.verdict != "clean":
            measured = [line for finding in self.findings for line in wording.describe_finding(finding)]
            lines = [*(line for cause in self.causes for line in wording.describe(cause)), *measured, *self.doubts]
            lines += [f"{label(name, path)} does not apply: {reason}" for name, path, reason in self.not_run if reason]
            raise CheckFailed(f"{self.job}: {self.word_for()}", lines)
