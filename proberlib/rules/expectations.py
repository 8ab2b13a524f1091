"""Judging a response, and what the server logged meanwhile."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from proberlib.errors import CheckFailed
from proberlib.rules.model import Expectation, LogCheck, RuleExchange
from proberlib.rules.pattern import matches
from proberlib.rules.transforms import transformed
from proberlib.server.error_log import LogCursor, parse_line
from proberlib.syntax import quoted
from proberlib.traffic.request import Response


def failures(exchange: RuleExchange, response: Response) -> Iterator[str]:
    head = response.head
    body: bytes | None = None
    try:
        body = transformed(head or b"", response.body, exchange.lines)
    except CheckFailed as error:
        yield str(error)

    for expectation in exchange.expectations:
        subject = expectation.subject
        if subject in ("status=", "error_code_like"):
            problem = _status_problem(expectation, response.status)
        elif head is None:
            if not expectation.wanted:
                continue
            problem = f"the response has no complete head ({len(response.raw)} bytes)"
        elif subject.startswith("body"):
            problem = None if body is None else _body_problem(expectation, body)
        else:
            problem = _head_problem(expectation, head)
        if problem:
            yield f"{_written(expectation)}: {problem}"


def _written(expectation: Expectation) -> str:
    if expectation.subject == "error_code_like":
        return f"error_code_like {quoted(expectation.text)}"
    if expectation.subject == "status=":
        return f"expect status={expectation.value!r}"
    directive = "expect" if expectation.wanted else "expect_not"
    return f"{directive} {expectation.subject}{quoted(expectation.text)}"


def _status_problem(expectation: Expectation, status: int) -> str | None:
    value = expectation.value
    if status == value or (not isinstance(value, int | bytes) and matches(value, b"%d" % status)):
        return None
    if status < 0:
        return f"have {status} (no valid status line)"
    return f"have {status}"


def _body_problem(expectation: Expectation, body: bytes) -> str | None:
    if expectation.subject == "body_sha256=":
        import hashlib

        digest = hashlib.sha256(body).hexdigest()
        if digest.encode() == expectation.text:
            return None
        problem = f"have {digest} of {len(body)} bytes"
        if not re.fullmatch(b"[0-9a-f]{64}", expectation.text):
            problem += " (a digest is 64 hex digits in lower case)"
        return problem
    offset = body.find(expectation.text)
    if expectation.wanted and offset < 0:
        return f"not in the {len(body)} bytes {quoted(body)}"
    if not expectation.wanted and offset >= 0:
        return f"found at byte {offset}"
    return None


def _head_problem(expectation: Expectation, head: bytes) -> str | None:
    # The head is not shown: its Date would make two runs differ.
    if not isinstance(expectation.value, int | bytes):
        return None if matches(expectation.value, head) else "the head does not match"
    text = expectation.text.lower()
    found = next((line for line in head.split(b"\r\n") if text in line.lower()), None)
    if expectation.wanted and found is None:
        return "no line of the head contains it"
    if not expectation.wanted and found is not None:
        return f"found in {quoted(found)}"
    return None


def log_failures(log: LogCursor, checks: Sequence[LogCheck]) -> Iterator[str]:
    try:
        lines = list(log.raw_lines())
    except OSError as error:
        yield f"the error log {log.path} cannot be read: {error.strerror or error}"
        return
    for check in checks:
        found = next((line for line in lines if matches(check.pattern, line)), None)
        if check.wanted and found is None:
            yield f"grep_error_log {quoted(check.text)}: no line that this case logged matches"
        elif not check.wanted and found is not None:
            # Latin-1 keeps every byte as it was.
            line = parse_line(found.decode("latin-1"))
            yield f"no_error_log {quoted(check.text)}: logged {quoted(line.unstamped.encode('latin-1', 'replace'))}"
