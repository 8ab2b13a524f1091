"""Reads the TAP on a driver's stdout as it arrives, for what the exit status does not say.

Drivers print loose TAP: a plan may come late or not at all, and a child's TAP is indented or prefixed. A child
whose TAP is neither, such as a plain `./prober FILE`, brings a plan of its own, and numbers its tests from 1 again.
So a test number may appear once for each plan that reaches it. A driver's own plan is its first or its last line of
TAP. If neither of those is a plan, the driver has none, and each number may appear once more.

Some drivers of the shell harness plan a test for `./prober FILE | sed 's/^/# prober: /'` and print no line for it.
Such a nested run takes the next test number once all its cases have passed. If the driver then prints that number
itself, the two are one test.
"""

from __future__ import annotations

import re
from collections import Counter

NO_REASON = "no reason given"
# The output can be endless, so only this much of it is kept.
_MAX_LINE_BYTES = 64 << 10
_MAX_SKIPS = 1000
_MAX_QUOTED = 200
_MAX_NUMBER = 100_000

_NESTED_PREFIX = "# prober: "
_TAP_LINE = re.compile(rb"\n((?:1\.\.|Bail out!|# prober: |[ \t]*(?:not )?ok\b)[^\r\n]*)")
_PLAN = re.compile(r"1\.\.([0-9]{1,18})\s*(?:#\s*(?:skip\S*)?\s*(.*))?", re.IGNORECASE)
_NUMBER = re.compile(r"(?:not )?ok\s+([0-9]{1,18})(?!\w|\.[0-9])")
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
        self._plans: Counter[int] = Counter()
        """For each number of tests, how many plans gave it."""
        self._numbers: Counter[int] = Counter()
        """How often each test number was printed."""
        self._starts_with_plan = False
        self._ran_at_last_plan: int | None = None
        self._nested_cases_left = 0
        self._nested_numbers: set[int] = set()
        """The test numbers that nested runs took, and that the driver has not printed."""

    def feed(self, data: bytes) -> None:
        """A line counts once it has ended."""
        whole, _, unfinished = (self._unfinished + data).rpartition(b"\n")
        self._unfinished = unfinished[:_MAX_LINE_BYTES]
        for line in _TAP_LINE.findall(b"\n" + whole):
            self._read(line[:_MAX_LINE_BYTES].decode(errors="replace"))

    def _read(self, line: str) -> None:
        if line.startswith("Bail out!"):
            self.bailed_out = True
            self._fail(line)
        elif line.startswith(_NESTED_PREFIX):
            self._read_nested(line.removeprefix(_NESTED_PREFIX))
        elif not line.startswith("1.."):
            self._read_test(line)
        elif plan := _PLAN.fullmatch(line):
            self._read_plan(int(plan[1]), plan[2])

    def _read_plan(self, count: int, comment: str | None) -> None:
        if self._is_empty and count == 0:
            self.skip_reason = comment or NO_REASON
        if not self._ran:
            self._starts_with_plan = True
        self._ran_at_last_plan = self._ran
        self._plans[min(count, _MAX_NUMBER)] += 1
        self._planned = (self._planned or 0) + count

    def _read_test(self, line: str) -> None:
        self._has_test_line = True
        if _is_failure(line):
            self._fail(line)
        if not line[0].isspace():
            self._count(line)
        word, reason = _directive(line)
        if word == "skip" and line.lstrip().startswith("ok") and len(self.skipped_checks) < _MAX_SKIPS:
            self.skipped_checks.append(reason or NO_REASON)

    def _count(self, line: str) -> None:
        self._ran += 1
        numbered = _NUMBER.match(line)
        if not numbered:
            self._nested_numbers.discard(self._ran)
            return
        number = int(numbered[1])
        self._nested_numbers.discard(number)
        if number <= _MAX_NUMBER:
            self._numbers[number] += 1

    def _read_nested(self, line: str) -> None:
        """A nested run that fails or stops early takes no number. Whether that is wrong is for the plan to say."""
        if plan := _PLAN.fullmatch(line):
            self._nested_cases_left = int(plan[1])
        elif re.match(r"(not )?ok\b", line) and not _is_failure(line):
            self._nested_cases_left -= 1
            if self._nested_cases_left == 0 and self._ran_with_nested < _MAX_NUMBER:
                self._nested_numbers.add(self._ran_with_nested + 1)

    def _fail(self, line: str) -> None:
        self._first_failure = self._first_failure or f"printed `{line[:_MAX_QUOTED]}`"

    def _programs_that_may_print(self, number: int) -> int:
        programs = sum(plans for count, plans in self._plans.items() if count >= number)
        ends_with_plan = self._ran_at_last_plan == self._ran
        if not (self._starts_with_plan or ends_with_plan):
            programs += 1
        return programs

    @property
    def _ran_with_nested(self) -> int:
        return self._ran + len(self._nested_numbers)

    @property
    def _is_empty(self) -> bool:
        return self._planned is None and not self._has_test_line

    @property
    def failure(self) -> str | None:
        """Why this TAP is no pass, worded to follow "it"."""
        if self._first_failure:
            return self._first_failure
        for number, times in self._numbers.items():
            if times > 1 and times > self._programs_that_may_print(number):
                return f"printed test number {number} twice"
        if self._planned and self._ran_with_nested < self._planned:
            return f"ran {self._ran_with_nested} of the {self._planned} tests that it planned"
        return None

    @property
    def looks_green(self) -> bool:
        """Whether someone who sees only this TAP would take the run for a pass or a skip."""
        return not self._is_empty and not self.failure

    @property
    def doubts(self) -> list[str]:
        """What is odd about a pass, but does not contradict it."""
        if not (self._has_test_line or self._nested_numbers):
            return ["the driver exited 0 without printing a test line"]
        if self._planned is not None and self._ran > self._planned:
            return [f"the driver planned {self._planned} tests but ran {self._ran}"]
        return []


def _directive(line: str) -> tuple[str, str]:
    """`skip` or `todo`, and the reason. Both are empty if the test line has no directive."""
    found = _DIRECTIVE.search(line)
    return (found[1].lower(), found[2]) if found else ("", "")


def _is_failure(line: str) -> bool:
    return line.startswith("not ok") and _directive(line)[0] != "todo"
