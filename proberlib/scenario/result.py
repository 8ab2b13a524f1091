"""How one scenario went."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import BinaryIO

from proberlib.process.outcome import Outcome
from proberlib.scenario.directory import Scenario

NO_REASON = "no reason given"
_MAX_LINE_BYTES = 64 << 10
_TAIL_LINES = 500
_TAIL_CHARACTERS = 256 << 10
_SKIPPED_CHECK = re.compile(r"\s*ok\b.*?(?<!\\)# *SKIP\S* *(.*)", re.IGNORECASE)


@dataclass(frozen=True)
class Result:
    scenario: Scenario
    outcome: Outcome
    skipped_checks: tuple[str, ...]
    """The reason for each test line that the driver skipped."""
    log: BinaryIO

    @property
    def failed(self) -> bool:
        return self.outcome.status in ("failed", "timeout")

    @property
    def skipped(self) -> bool:
        """As a whole, or in one of its checks."""
        return self.outcome.status == "skipped" or bool(self.skipped_checks)

    def lines(self) -> Iterator[str]:
        return log_lines(self.log)

    def tail(self) -> str:
        """The end of its output, small enough for a report: XML readers refuse a text of 10 MB."""
        return "\n".join(deque(self.lines(), _TAIL_LINES))[-_TAIL_CHARACTERS:]


def log_lines(log: BinaryIO) -> Iterator[str]:
    log.seek(0)
    while line := log.readline(_MAX_LINE_BYTES):
        yield line.decode(errors="replace").rstrip("\n")


def skipped_checks(log: BinaryIO) -> tuple[str, ...]:
    matches = (_SKIPPED_CHECK.match(line) for line in log_lines(log) if "#" in line)
    return tuple(match[1] or NO_REASON for match in matches if match)


@dataclass(frozen=True)
class SkipPolicy:
    forbidden: bool = False
    allowed: Collection[str] = ()
    """The names of the scenarios that may skip all the same."""

    def objection(self, result: Result) -> str | None:
        """Why this result's skip fails the run, or None."""
        if not self.forbidden or result.failed or not result.skipped or result.outcome.name in self.allowed:
            return None
        return f"skipped but not allowlisted: {next(iter(result.skipped_checks), result.outcome.reason or NO_REASON)}"
