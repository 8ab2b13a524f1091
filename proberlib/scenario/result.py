"""How one scenario went."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

from proberlib.process.outcome import Outcome
from proberlib.scenario.directory import Scenario

_MAX_LINE_BYTES = 64 << 10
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

    def lines(self) -> Iterator[str]:
        return log_lines(self.log)


def log_lines(log: BinaryIO) -> Iterator[str]:
    log.seek(0)
    while line := log.readline(_MAX_LINE_BYTES):
        yield line.decode(errors="replace").rstrip("\n")


def skipped_checks(log: BinaryIO) -> tuple[str, ...]:
    matches = (_SKIPPED_CHECK.match(line) for line in log_lines(log) if "#" in line)
    return tuple(match[1] or "no reason given" for match in matches if match)
