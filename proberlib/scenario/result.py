"""How one scenario went."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import BinaryIO

from proberlib.process.outcome import ProcessOutcome
from proberlib.scenario.directory import Scenario
from proberlib.scenario.driver_tap import NO_REASON

_MAX_LINE_BYTES = 64 << 10
_TAIL_LINES = 500
_TAIL_CHARACTERS = 256 << 10


@dataclass(frozen=True)
class ScenarioResult:
    scenario: Scenario
    outcome: ProcessOutcome
    skipped_checks: tuple[str, ...]
    """The reason for each test line that the driver skipped."""
    log: BinaryIO

    @property
    def failed(self) -> bool:
        return self.outcome.failed

    @property
    def skipped(self) -> bool:
        """As a whole, or in one of its checks."""
        return self.outcome.status == "skipped" or bool(self.skipped_checks)

    def lines(self) -> Iterator[str]:
        self.log.seek(0)
        while line := self.log.readline(_MAX_LINE_BYTES):
            yield line.decode(errors="replace").rstrip("\n")

    def tail(self) -> str:
        """The end of its output, small enough for a report: XML readers refuse a text of 10 MB."""
        return "\n".join(deque(self.lines(), _TAIL_LINES))[-_TAIL_CHARACTERS:]


@dataclass(frozen=True)
class SkipPolicy:
    forbidden: bool = False
    allowed: Collection[str] = ()
    """The names of the scenarios that may skip all the same."""

    def objection(self, result: ScenarioResult) -> str | None:
        """Why this result's skip fails the run, or None."""
        if not self.forbidden or result.failed or not result.skipped or result.outcome.name in self.allowed:
            return None
        return f"skipped but not allowlisted: {next(iter(result.skipped_checks), result.outcome.reason or NO_REASON)}"
