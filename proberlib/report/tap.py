"""Test lines in TAP, for a driver.py."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from proberlib import tap
from proberlib.errors import ProberError


class Tap:
    """Prints the plan at once. Leaving the `with` block exits with status 1 unless every planned check passed."""

    def __init__(self, planned: int) -> None:
        self._planned = planned
        self._count = 0
        self._failed = False
        tap.emit(tap.plan(planned))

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
        tap.emit(*tap.comments(*map(str, notes), indent=2))

    def skip(self, description: str, reason: str) -> None:
        self._report(True, description, reason)

    def _report(self, passed: bool, description: str, skip: str | None = None) -> None:
        self._count += 1
        tap.emit(tap.result(passed, self._count, description, skip=skip))

    def __enter__(self) -> Tap:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, AssertionError | ProberError | OSError):
            tap.emit(*tap.bail_out(str(error) or repr(error)))
            raise SystemExit(1)
        if error is None and self._count != self._planned:
            tap.emit(*tap.comments(f"planned {self._planned} checks but ran {self._count}"))
        if error is None and (self._failed or self._count != self._planned):
            raise SystemExit(1)
