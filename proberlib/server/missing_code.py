"""Learns from the error logs of a real conf's servers which Lua modules its code asked for and did not find."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path

from proberlib.conf.additions import ERROR_LOG

_NOT_FOUND = re.compile(rb": module '([\w./-]{1,200})' not found:\n")
# Each location's first request shows it, and those come early.
_MOST_BYTES = 4 << 20
_MOST_NAMED = 10


class MissingCode:
    def __init__(self) -> None:
        self._names: set[str] = set()

    @property
    def gaps(self) -> list[str]:
        return [f"the Lua module {name}" for name in sorted(self._names)[:_MOST_NAMED]]

    def add(self, other: MissingCode) -> None:
        self._names |= other._names

    def read_log_in(self, prefix: Path) -> None:
        """Call it once the server has ended."""
        with suppress(OSError), (prefix / ERROR_LOG).open("rb") as log:
            self._names.update([name.decode() for name in _NOT_FOUND.findall(log.read(_MOST_BYTES))])
