"""The functions of lib.sh that only transform text."""

from __future__ import annotations

import re
from collections.abc import Iterable

_QUOTED = ("flavor", "flavor_version")
_COUNTS = ("pid", "ppid", "config_generation", "cycle_used", "cycle_blocks", "cycle_large", "free")
_MAY_BE_SENTINEL = ("cycle_cleanup", "fds", "socket", "file", "anon", "other", "pss", "private_dirty")
_MASKS = [
    *((key, '"[^"]*"', '"MASKED"') for key in _QUOTED),
    *((key, "[0-9]+", "MASKED") for key in _COUNTS),
    *((key, "-?[0-9]+", "MASKED") for key in _MAY_BE_SENTINEL),
]
_SYSCALL = re.compile("[a-z][a-z0-9_]*")


def normalize(text: str) -> str:
    """Mask what differs from run to run, so that a document can be compared with a golden file."""
    lines = text.split("\n")
    for key, value, mask in _MASKS:
        lines = [re.sub(f'"{key}":{value}', f'"{key}":{mask}', line, count=1) for line in lines]
    return "\n".join(lines)


def strace_counts(table: Iterable[str]) -> list[tuple[str, str]]:
    """The name and number of calls in each row of an `strace -c` table."""
    rows = [line.split() for line in table if "total" not in line]
    return [(row[-1], row[3]) for row in rows if len(row) >= 5 and _SYSCALL.fullmatch(row[-1]) and row[3].isdecimal()]


def strace_family_sum(counts: str, family: str) -> int | None:
    """None rather than 0 if no member was counted: a misspelt name must not look like a call never made."""
    members = family.split("+")
    rows = [row for row in map(str.split, counts.splitlines()) if len(row) == 2 and row[1].isdecimal()]
    calls = [int(count) for name, count in rows if name in members]
    if calls and all(map(_SYSCALL.fullmatch, members)):
        return sum(calls)
    return None
