"""From rule files to cases. Every file loads before anything is sent."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path

from proberlib.errors import UsageError
from proberlib.rules import combinations, directives
from proberlib.rules.model import Case
from proberlib.syntax import as_text, first_word, lines, one_of
from proberlib.text import read_up_to

MAX_FILE_BYTES = 32 << 20
MAX_CASES = 100_000
DEFAULT_TIMEOUT_MS = 5000


def load(paths: Iterable[str], timeout_ms: int = DEFAULT_TIMEOUT_MS) -> list[Case]:
    """Raises UsageError, which names the file and the line."""
    cases: list[Case] = []
    for path in paths:
        for case in parse(read_up_to(Path(path), MAX_FILE_BYTES), path, timeout_ms):
            cases.append(case)
            if len(cases) > MAX_CASES:
                raise UsageError(f"{path}:{case.line}: a run holds at most {MAX_CASES} cases")
    return cases


def parse(data: bytes, path: str, timeout_ms: int = DEFAULT_TIMEOUT_MS) -> Iterator[Case]:
    for case in _cases(data, path):
        for line, problem in combinations.problems(case, timeout_ms):
            raise UsageError(f"{path}:{line}: {problem}")
        yield case


def _cases(data: bytes, path: str) -> Iterator[Case]:
    case = None
    for number, line in lines(data, path):
        directive, argument = first_word(line)
        if directive in ("", "name"):
            if case:
                yield case
            case = Case(as_text(argument.strip()), number) if directive else None
            continue
        try:
            one_of(directive, directives.USAGE, "directive")
            if case is None:
                raise UsageError(f"{directive} is outside a case; name opens one, and a blank line closes it")
            directives.apply(case, directive, argument, number)
        except UsageError as error:
            raise UsageError(f"{path}:{number}: {error}") from None
    if case:
        yield case
