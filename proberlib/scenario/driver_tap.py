"""Reads the TAP on a driver's stdout as it arrives, for what the exit status does not say.

Drivers print loose TAP: a plan may come late or not at all, and a child's TAP is indented or prefixed.
"""

from __future__ import annotations

import re

NO_REASON = "no reason given"
# The output can be endless, so only this much of it is kept.
_MAX_LINE_BYTES = 64 << 10
_MAX_SKIPS = 1000
_MAX_QUOTED = 200

_TAP_LINE = re.compile(rb"\n((?:1\.\.|Bail out!|[ \t]*(?:not )?ok\b)[^\r\n]*)")
_PLAN = re.compile(r"1\.\.([0-9]{1,18})\s*(?:#\s*(?:skip\S*)?\s*(.*))?", re.IGNORECASE)
_DIRECTIVE = re.compile(r"(?<!\\)#\s*(skip|todo)\S*\s*(.*)", re.IGNORECASE)


class DriverTap:
    def __init__(self) -> None:
        self.skip_reason: str | None = None
        """Set if the TAP opens with a plan of no tests."""
        self.skipped_checks: list[str] = []
        """The reason for each test line that was skipped, a child's included."""
        self.bailed_out = False
        self._planned: int | None = None
        self._ran = 0
        self._has_test_line = False
        self._first_failure: str | None = None
        self._unfinished = b""

    def feed(self, data: bytes) -> None:
        """A line counts once it has ended."""
        whole, _, unfinished = (self._unfinished + data).rpartition(b"\n")
        self._unfinished = unfinished[:_MAX_LINE_BYTES]
        for line in _TAP_LINE.findall(b"\n" + whole):
            self._read(line[:_MAX_LINE_BYTES].decode(errors="replace"))

    def _read(self, line: str) -> None:
        if line.startswith("Bail out!"):
            self.bailed_out = True
            self._first_failure = self._first_failure or line
        elif not line.startswith("1.."):
            self._read_test(line)
        elif plan := _PLAN.fullmatch(line):
            if self._is_empty and int(plan[1]) == 0:
                self.skip_reason = plan[2] or NO_REASON
            # A driver that runs `prober` twice prints two plans.
            self._planned = (self._planned or 0) + int(plan[1])

    def _read_test(self, line: str) -> None:
        self._has_test_line = True
        self._ran += not line[0].isspace()
        directive = _DIRECTIVE.search(line)
        word, reason = (directive[1].lower(), directive[2]) if directive else (None, None)
        if line.startswith("not ok") and word != "todo":
            self._first_failure = self._first_failure or line
        if word == "skip" and line.lstrip().startswith("ok") and len(self.skipped_checks) < _MAX_SKIPS:
            self.skipped_checks.append(reason or NO_REASON)

    @property
    def _is_empty(self) -> bool:
        return self._planned is None and not self._has_test_line

    @property
    def failure(self) -> str | None:
        """Why this TAP is no pass, worded to follow "it"."""
        if self._first_failure:
            return f"printed `{self._first_failure[:_MAX_QUOTED]}`"
        if self._planned and self._ran < self._planned:
            return f"ran {self._ran} of the {self._planned} tests that it planned"
        return None

    @property
    def looks_green(self) -> bool:
        """Whether someone who sees only this TAP would take the run for a pass or a skip."""
        return not self._is_empty and not self.failure

    @property
    def doubts(self) -> list[str]:
        """What is odd about a pass, but does not contradict it."""
        if not self._has_test_line:
            return ["the driver exited 0 without printing a test line"]
        if self._planned is not None and self._ran > self._planned:
            return [f"the driver planned {self._planned} tests but ran {self._ran}"]
        return []
