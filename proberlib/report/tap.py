"""Test lines in TAP, for a driver.py."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from proberlib.errors import ProberError
from proberlib.text import printable


def one_line(text: str) -> str:
    """As `printable`, but for prose: line ends and tabs become blanks."""
    return printable(re.sub(r"\s", " ", text))


def test_line(passed: bool, number: int, description: str, skip: str | None = None) -> str:
    # An unescaped "#" would let a name such as "a # TODO" excuse its own failure.
    escaped = one_line(description).replace("\\", "\\\\").replace("#", "\\#")
    return f"{'ok' if passed else 'not ok'} {number} - {escaped}" + (
        "" if skip is None else f" # SKIP {one_line(skip)}"
    )


class Tap:
    """Prints the plan at once. Leaving the `with` block exits with status 1 unless every planned check passed."""

    def __init__(self, planned: int) -> None:
        self._planned = planned
        self._count = 0
        self._failed = False
        print(f"1..{planned}", flush=True)

    @contextmanager
    def check(self, description: str) -> Iterator[Callable[[object], None]]:
        """One test line: `not ok` if the block raises AssertionError. Call what it yields to add a `#` note."""
        notes: list[object] = []
        passed = True
        try:
            yield notes.append
        except (AssertionError, ProberError, OSError) as failure:
            passed, self._failed = False, True
            notes.append(str(failure) or repr(failure))
        self._report(passed, description)
        for line in "\n".join(map(str, notes)).splitlines():
            print(f"#   {one_line(line)}", flush=True)

    def skip(self, description: str, reason: str) -> None:
        self._report(True, description, reason)

    def _report(self, passed: bool, description: str, skip: str | None = None) -> None:
        self._count += 1
        print(test_line(passed, self._count, description, skip), flush=True)

    def __enter__(self) -> Tap:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, AssertionError | ProberError | OSError):
            headline, *details = (str(error) or repr(error)).splitlines()
            print(f"Bail out! {headline}", *(f"# {line}" for line in details), sep="\n", flush=True)
            raise SystemExit(1)
        if error is None and self._count != self._planned:
            print(f"# planned {self._planned} checks but ran {self._count}", flush=True)
        if error is None and (self._failed or self._count != self._planned):
            raise SystemExit(1)
