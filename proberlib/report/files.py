"""The report files that the user asked for.

A report replaces only an empty file, or an earlier report of ours in the same format. Anything else at its path is
the user's own, as when the shell expands `--json t/*.t`, and is refused before the work starts.

An earlier report is emptied before the work, so that it cannot pass for the result of a run that failed or was killed.
Files are emptied and written in place, because a path may be a link, a pipe or /dev/stdout.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

from proberlib.errors import ProberError, UsageError

_MAX_REPORT_BYTES = 256 << 20


def _is_json(data: bytes) -> bool:
    report = json.loads(data)
    is_account = report.keys() == {"version", "processes"} and "parts" in report["processes"][0]
    return is_account or {"version", "verdict", "findings", "operations"}.issubset(report.keys())


def _is_outcomes(data: bytes) -> bool:
    return {"version", "outcomes", "summary"}.issubset(json.loads(data).keys())


def _is_sarif(data: bytes) -> bool:
    return {run["tool"]["driver"]["name"] for run in json.loads(data)["runs"]} == {"proberlib"}


def _is_html(data: bytes) -> bool:
    return data.startswith(b"<!doctype html>") and bool(re.search(rb"<title>proberlib (hunt|watch|memory): ", data))


def _is_junit(data: bytes) -> bool:
    root = ElementTree.fromstring(data)
    names = {suite.get("name") for suite in root} | {case.get("classname") for case in root.iter("testcase")}
    return root.tag == "testsuites" and names == {"proberlib"}


def _is_lcov(data: bytes) -> bool:
    return set(re.findall(rb"(?m)^TN:.*", data)) == {b"TN:proberlib"}


# For each format, whether some bytes are a report that we wrote. Bytes of another shape may make the test raise.
_RECOGNISERS: dict[str, Callable[[bytes], bool]] = {
    "json": _is_json,
    "html": _is_html,
    "junit": _is_junit,
    "sarif": _is_sarif,
    "lcov": _is_lcov,
    "outcomes": _is_outcomes,
}


def is_stored(path: Path) -> bool:
    """Whether this is a file that a report replaces. A device or a pipe is not, nor is the file that we print to."""
    return os.path.isfile(path) and _own_stream(path) is None


def is_earlier_report(path: Path, format_name: str) -> bool:
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError, ElementTree.ParseError):
        if is_stored(path) and path.stat().st_size <= _MAX_REPORT_BYTES:
            return _RECOGNISERS[format_name](path.read_bytes())
    return False


def withdraw_reports(paths: Mapping[str, Path]) -> None:
    """Empty each path that holds an earlier report in the format of its key, and leave any other alone."""
    for format_name, path in paths.items():
        if is_earlier_report(path, format_name):
            # If this fails, `claim_reports` refuses the path.
            with suppress(OSError):
                os.truncate(path, 0)


def claim_reports(paths: Mapping[str, Path]) -> None:
    """Call this before the work, with the path for each format. Raises UsageError for a path that is refused."""
    withdraw_reports(paths)
    claimed: dict[str, str] = {}
    for format_name, path in paths.items():
        refuse_foreign(path, format_name)
        _require_writable(path)
        if is_stored(path) or not path.exists():
            first = claimed.setdefault(os.path.realpath(path), format_name)
            if first != format_name:
                raise UsageError(f"--{first} and --{format_name} both name {path}")


def refuse_foreign(path: Path, format_name: str) -> None:
    if is_stored(path) and path.stat().st_size and not is_earlier_report(path, format_name):
        raise UsageError(
            f"will not overwrite {path}, which is not an earlier {format_name} report of proberlib's; "
            "write the report elsewhere, or delete that file"
        )


def _require_writable(path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        is_new = not path.exists()
    except OSError as error:
        raise UsageError(f"cannot write a report to {path}: {error.strerror}; name another path") from None
    to_change = os.path.dirname(os.path.realpath(path)) if is_new else path
    if path.is_dir() or not (_own_stream(path) or os.access(to_change, os.W_OK)):
        raise UsageError(f"cannot write a report to {path}; name a file in a folder that you can write to")


def _own_stream(path: Path) -> int | None:
    """The descriptor of our stdout or stderr, if the path leads to one of them."""
    for descriptor in (1, 2):
        with suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return descriptor
    return None


def write_reports(texts: Mapping[Path, str]) -> None:
    """Tries every file, then raises a ProberError that names those that failed. Print and flush the verdict first."""
    failures = []
    for path, text in texts.items():
        try:
            _write(path, text.encode(errors="backslashreplace"))
        except OSError as error:
            failures.append(f"cannot write {path}: {error.strerror}")
    if failures:
        raise ProberError("; ".join(failures))


def _write(path: Path, data: bytes) -> None:
    if descriptor := _own_stream(path):
        # Opening the path again would erase what was printed before, or the log that the shell appends to.
        with open(descriptor, "wb", closefd=False) as stream:
            stream.write(data)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        path.write_bytes(data)
    except BaseException:
        # The next run would not recognise half a report, and would refuse the path.
        with suppress(OSError):
            os.truncate(path, 0)
        raise
