"""From rule files to cases. Every file loads before anything is sent."""

from __future__ import annotations

import codecs
import io
from collections.abc import Iterable, Iterator

from proberlib.errors import UsageError
from proberlib.rules import combinations, directives
from proberlib.rules.arguments import nearest
from proberlib.rules.model import Case
from proberlib.rules.text import as_text, quoted

MAX_FILE_BYTES = 32 << 20
MAX_LINE_BYTES = 1 << 20
MAX_CASES = 100_000
DEFAULT_TIMEOUT_MS = 5000


def load(paths: Iterable[str], timeout_ms: int = DEFAULT_TIMEOUT_MS) -> list[Case]:
    """Raises UsageError, which names the file and the line."""
    cases: list[Case] = []
    for path in paths:
        for case in parse(_read(path), path, timeout_ms):
            cases.append(case)
            if len(cases) > MAX_CASES:
                raise UsageError(f"{path}:{case.line}: a run holds at most {MAX_CASES} cases")
    return cases


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise UsageError(f"{path}: a rule file holds at most {MAX_FILE_BYTES >> 20} MiB")
    return data


def parse(data: bytes, path: str, timeout_ms: int = DEFAULT_TIMEOUT_MS) -> Iterator[Case]:
    for case in _cases(data, path):
        for line, problem in combinations.problems(case, timeout_ms):
            raise UsageError(f"{path}:{line}: {problem}")
        yield case


def _cases(data: bytes, path: str) -> Iterator[Case]:
    case = None
    for number, line in _lines(data, path):
        word = line.split(None, 1)[0] if line else b""
        directive, argument = as_text(word), line[len(word) :].lstrip(b" \t")
        if directive in ("", "name"):
            if case:
                yield case
            case = Case(as_text(argument.strip()), number) if directive else None
            continue
        try:
            if directive not in directives.USAGE:
                guess = nearest(directive, directives.USAGE)
                note = "" if directive.isprintable() else ", with a no-break space or another hidden character"
                raise UsageError(f'unknown directive {quoted(word)}{note}; the nearest is "{guess}"')
            if case is None:
                raise UsageError(f"{directive} is outside a case; name opens one, and a blank line closes it")
            directives.apply(case, directive, argument, number)
        except UsageError as error:
            raise UsageError(f"{path}:{number}: {error}") from None
    if case:
        yield case


def _lines(data: bytes, path: str) -> Iterator[tuple[int, bytes]]:
    """All but the comments. Trailing blanks stay, since `send` sends them."""
    if b"\0" in data[:4]:
        raise UsageError(f"{path}:1: the file is UTF-16 or binary; save it as UTF-8")
    if b"\r" in data.strip() and b"\n" not in data.strip():
        raise UsageError(f"{path}:1: its lines end in CR alone; save it with LF or CRLF")
    for number, raw in enumerate(io.BytesIO(data), 1):
        # On any line, because files that were joined with cat bring their BOMs along.
        line = raw.removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n")
        if len(line) > MAX_LINE_BYTES:
            raise UsageError(f"{path}:{number}: a line holds at most {MAX_LINE_BYTES >> 20} MiB")
        if not (line := line.lstrip()).startswith(b"#"):
            yield number, line
