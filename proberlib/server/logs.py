"""The server's logs: following one as it grows, and the gates that judge them after a run."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import NamedTuple

from proberlib.server.error_log import LogCursor, parse_line, parse_lines
from proberlib.server.error_log import read_lines as read_lines

_MAX_QUOTED_LINES = 20
_FRAMES_SHOWN = 6

_VALGRIND_TOTALS = r"ERROR SUMMARY: [1-9]|definitely lost: [1-9]"
# These are written as they happen, so they also convict a process that never got to its summary.
_VALGRIND_ERROR = r"Invalid (?:read|write|free)|Mismatched free|uninitialised|unaddressable|are definitely lost"
_VALGRIND_NO_ERROR = r"Open |File descriptor|FILE DESCRIPTORS|possibly lost|indirectly lost|still reachable"


class LogTail(LogCursor):
    def matching(self, pattern: str) -> Iterator[str]:
        return (line.text for line in self.lines() if re.search(pattern, line.text))


class Gate(NamedTuple):
    failure: str | None
    lines: list[str]
    """What to show, which for a gate that passed is the lines that it excused."""


def _quoted(heading: str, lines: Iterator[str], limit: int = _MAX_QUOTED_LINES) -> list[str]:
    shown = [f"  {line}" for line in islice(lines, limit)]
    if not shown:
        return []
    if more := sum(1 for _ in lines):
        shown.append(f"  and {more} more")
    return [f"{heading}:", *shown]


def failing_gate(failure: str, lines: Iterator[str], limit: int = _MAX_QUOTED_LINES) -> Gate:
    quoted = _quoted(failure, lines, limit)
    return Gate(failure if quoted else None, quoted)


def log_gate(logs: str | os.PathLike[str], is_excused: Callable[[str], object]) -> Gate:
    path = os.path.join(logs, "error.log")
    if not os.path.isfile(path):
        return Gate("the error log is missing", [f"the error log is missing: {path}"])

    def severe(excused: bool) -> Iterator[str]:
        lines = parse_lines(read_lines(path), only_notable=True)
        return (line.text for line in lines if line.is_severe and bool(is_excused(line.text)) == excused)

    gate = failing_gate("the error log has alert, crit or emerg lines", severe(excused=False))
    return gate._replace(lines=_quoted("excused in the error log", severe(excused=True)) + gate.lines)


def sanitizer_gate(logs: str | os.PathLike[str]) -> Gate:
    def reports() -> Iterator[str]:
        for name in ("error.log", "server.err"):
            frames = 0
            for line in read_lines(os.path.join(logs, name)):
                if ("Sanitizer" in line or "runtime error" in line) and parse_line(line).kind == "sanitizer":
                    frames = _FRAMES_SHOWN
                    yield line
                elif frames and re.match(r"\s+#\d+ ", line):
                    frames -= 1
                    yield line

    return failing_gate("a sanitizer reported an error", reports())


def valgrind_gate(logs: str | os.PathLike[str], *, required: bool = False) -> Gate:
    """With `required`, the server has stopped and each of its processes must have been checked to its end."""
    paths = sorted(glob.glob(os.path.join(glob.escape(os.fspath(logs)), "valgrind.*")))
    convicted = list(filter(_has_errors, paths))
    if convicted:
        # Every worker, and every reload's, reports the same fault at its own addresses.
        findings = {re.sub(r"\d[\dA-Fx,]*", "", "".join(f)): f for path in convicted for f in _valgrind_findings(path)}
        totals = (line for path in convicted for line in read_lines(path) if re.search(_VALGRIND_TOTALS, line))
        gate = failing_gate("valgrind reported errors", chain(*findings.values(), totals), limit=60)
        failure = "valgrind reported errors"
        if first := next(iter(findings.values()), None):
            failure += f": {_headline(first)}"
        return Gate(failure, gate.lines)
    if required and not paths:
        return Gate("valgrind wrote no log", ["valgrind wrote no log: the server did not run under it"])
    unfinished = [path for path in paths if required and not _holds(path, "ERROR SUMMARY: ")]
    return failing_gate(
        "valgrind did not finish its check",
        (f"{os.path.basename(path)} has no summary: the process was killed, or ran exec()" for path in unfinished),
    )


def _has_errors(path: str) -> bool:
    return _holds(path, _VALGRIND_TOTALS) or any(re.search(_VALGRIND_ERROR, f[0]) for f in _valgrind_findings(path))


def _holds(path: str, pattern: str) -> bool:
    return any(map(re.compile(pattern).search, read_lines(path)))


def _valgrind_findings(path: str) -> Iterator[list[str]]:
    """Each paragraph that holds an error, with the top of its stacks."""
    paragraph: list[str] = []
    frames = 0
    for line in chain(read_lines(path), [""]):
        if match := re.fullmatch(r"==\d+== (.*\S.*)", line):
            frames = frames + 1 if re.match(r" +(?:at|by) 0x", match[1]) else 0
            # The name of a thread comes before the error that it made.
            if frames <= _FRAMES_SHOWN and not re.match(r"Thread \d+", match[1]):
                paragraph.append(match[1])
        else:
            if any(" at 0x" in text for text in paragraph[1:]) and not re.search(_VALGRIND_NO_ERROR, paragraph[0]):
                yield paragraph
            paragraph = []


def _headline(finding: list[str]) -> str:
    """What went wrong, and the nearest function that is not an allocator."""
    what = finding[0].partition(" in loss record")[0]
    places = (line.partition(": ")[2] for line in finding[1:] if re.match(r" +(?:at|by) 0x", line))
    where = next((place for place in places if not re.search(r"vgpreload|vg_replace|^ngx_\w*alloc", place)), None)
    return f"{what}, at {where}" if where else what
