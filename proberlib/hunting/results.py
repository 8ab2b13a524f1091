"""What a hunt hands back."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from proberlib.errors import CheckFailed
from proberlib.probe.evidence import Leftover, in_words
from proberlib.traffic.request import NO_STATUS

Verdict = Literal["clean", "leak", "inconclusive"]

INCIDENTS = {
    "crashes": "a worker crashed",
    "hangs": "a worker hung",
    "exhaustion": "a worker ran out of descriptors, slots or memory",
    "retiring_workers": "an old worker failed to exit",
    "open_sockets": "sockets were left open",
    "undefined_behavior": "UBSan reported undefined behavior",
}


def label(*parts: str | None) -> str:
    """How reports name a trial: its operation, its path and its way."""
    return " ".join(filter(None, parts))


class Key(NamedTuple):
    process: str
    """"worker" for all of them together, or "master"."""
    gauge: str


@dataclass(frozen=True)
class Finding:
    operation: str
    process: str
    gauge: str
    """A gauge's name, or one of INCIDENTS."""
    per_op: float
    facts: Sequence[Leftover | str]
    """What was left behind or, for an incident, what was seen or logged."""
    ops: int
    """The operations over which `per_op` and the evidence were taken."""
    path: str | None = None
    way: str = ""

    @property
    def label(self) -> str:
        return label(self.operation, self.path, self.way)

    @property
    def evidence(self) -> list[str]:
        return in_words(self.facts)

    def __str__(self) -> str:
        if self.gauge in INCIDENTS:
            return f"{self.label}: {INCIDENTS[self.gauge]}, in a run of {self.ops} operation{'s' * (self.ops != 1)}"
        rate = f"{self.per_op:+.4g}" if abs(self.per_op) < 1000 else f"{self.per_op:+.0f}"
        return f"{self.label}: {self.process} {self.gauge} {rate} per operation, over {self.ops} operations"


class Settled(NamedTuple):
    key: Key
    growth: int
    by_ops: int


@dataclass
class Trial:
    """One operation, repeated until the answer was clear."""

    operation: str
    path: str | None = None
    way: str = ""
    target: str = ""
    """The path that was requested, where `path` may be the name of a request file."""
    ops: int = 0
    seconds: float = 0.0
    statuses: Counter[int] = field(default_factory=Counter)
    served: int = 0
    """The replies that were no error, or an expected one."""
    series: dict[Key, Sequence[tuple[int, int]]] = field(default_factory=dict)
    """For each gauge, its value after so many operations."""
    findings: list[Finding] = field(default_factory=list)
    settled: list[Settled] = field(default_factory=list)
    doubt: str | None = None
    """Why a trial without findings still proves nothing."""
    unexercised: str | None = None
    """Why its requests were refused, if that is harmless. The report's claim then leaves it out."""
    quiet_ops: int = 0
    rules_out_one_in: int = 0
    not_measured: dict[str, str] = field(default_factory=dict)
    logged: list[str] = field(default_factory=list)
    """Severe log lines that are no finding."""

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
    trials: list[Trial]
    not_run: list[NotRun] = field(default_factory=list)

    @property
    def findings(self) -> list[Finding]:
        return [finding for trial in self.trials for finding in trial.findings]

    @property
    def verdict(self) -> Verdict:
        verdicts = {trial.verdict for trial in self.trials}
        return "leak" if "leak" in verdicts else "clean" if verdicts == {"clean"} else "inconclusive"

    @property
    def not_measured(self) -> dict[str, str]:
        """The reason for each gauge that could not be read."""
        return {gauge: reason for trial in self.trials for gauge, reason in trial.not_measured.items()}

    def check(self) -> None:
        """Fail, with the evidence, unless the verdict is clean."""
        lines = [line for f in self.findings for line in (str(f), *(f"  {text}" for text in f.evidence))]
        lines += [f"{trial.label}: {trial.doubt}" for trial in self.trials if trial.verdict == "inconclusive"]
        lines += [f"{label(name, path)} does not apply: {reason}" for name, path, reason in self.not_run if reason]
        if self.verdict != "clean":
            raise CheckFailed(f"hunt: {self.verdict}", lines)
