"""The server's logs: following one as it grows, and the gates that judge them after a run."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

_MAX_LINE_BYTES = 64 << 10
_MAX_QUOTED_LINES = 20

SEVERE = r"\[(?:alert|crit|emerg)\]"
_SANITIZER = r"(?:Address|Leak|Thread|UndefinedBehavior)Sanitizer|SUMMARY: .*Sanitizer|runtime error:"
_VALGRIND = r"ERROR SUMMARY: [1-9]|definitely lost: [1-9]"


def read_lines(path: str | os.PathLike[str], offset: int = 0) -> Iterator[str]:
    """Nothing for a file that is missing. A log can be huge, so it is never held whole."""
    if os.path.isfile(path):
        with open(path, "rb") as file:
            file.seek(offset)
            while line := file.readline(_MAX_LINE_BYTES):
                yield line.decode(errors="replace").rstrip("\n")


class LogTail:
    """The lines written to a log from now on."""

    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        self.path = path if path and os.path.isfile(path) and os.access(path, os.R_OK) else None
        self._offset = os.path.getsize(self.path) if self.path else 0

    def matching(self, pattern: str) -> Iterator[str]:
        return filter(re.compile(pattern).search, read_lines(self.path, self._offset) if self.path else ())

    def first(self, pattern: str) -> str | None:
        return next(self.matching(pattern), None)


class Gate(NamedTuple):
    failure: str | None
    lines: list[str]
    """What to show, which for a gate that passed is the lines that it excused."""


def _quoted(heading: str, lines: Iterator[str], limit: int = _MAX_QUOTED_LINES) -> list[str]:
    shown = [f"  {line}" for _, line in zip(range(limit), lines, strict=False)]
    more = sum(1 for _ in lines)
    return [f"{heading}:", *shown, *([f"  and {more} more"] if more else [])] if shown else []


def failing_gate(failure: str, lines: Iterator[str], limit: int = _MAX_QUOTED_LINES) -> Gate:
    quoted = _quoted(failure, lines, limit)
    return Gate(failure if quoted else None, quoted)


def log_gate(logs: str | os.PathLike[str], is_excused: Callable[[str], object]) -> Gate:
    path = os.path.join(logs, "error.log")
    if not os.path.isfile(path):
        return Gate("the error log is missing", [f"the error log is missing: {path}"])

    def severe(excused: bool) -> Iterator[str]:
        lines = filter(re.compile(SEVERE).search, read_lines(path))
        return (line for line in lines if bool(is_excused(line)) == excused)

    gate = failing_gate("the error log has alert, crit or emerg lines", severe(excused=False))
    return gate._replace(lines=_quoted("excused in the error log", severe(excused=True)) + gate.lines)


def sanitizer_gate(logs: str | os.PathLike[str]) -> Gate:
    def reports() -> Iterator[str]:
        for name in ("error.log", "server.err"):
            frames = 0
            for line in read_lines(os.path.join(logs, name)):
                if re.search(_SANITIZER, line):
                    frames = 6
                    yield line
                elif frames and re.match(r"\s+#\d+ ", line):
                    frames -= 1
                    yield line

    return failing_gate("a sanitizer reported an error", reports())


def valgrind_gate(logs: str | os.PathLike[str]) -> Gate:
    def reports() -> Iterator[str]:
        for name in sorted(os.listdir(logs) if os.path.isdir(logs) else ()):
            path = os.path.join(logs, name)
            if name.startswith("valgrind.") and any(re.search(_VALGRIND, line) for line in read_lines(path)):
                yield from _valgrind_findings(path)

    return failing_gate("valgrind reported errors", reports(), limit=60)


def _valgrind_findings(path: str) -> Iterator[str]:
    """The paragraphs that hold an error, without the banner and the lists of open descriptors."""
    paragraph: list[str] = []
    for line in read_lines(path):
        if re.search(_VALGRIND, line):
            yield line
        elif re.fullmatch(r"==\d+== \S.*|==\d+==  .*", line):
            paragraph.append(line)
        else:
            has_stack = any(" at 0x" in text for text in paragraph)
            if has_stack and not re.search("Open |FILE DESCRIPTORS|possibly lost|still reachable", paragraph[0]):
                yield from paragraph
            paragraph = []
