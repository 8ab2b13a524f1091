"""The bounds of one run, and their spellings."""

from __future__ import annotations

import re
from dataclasses import dataclass

from proberlib.errors import UsageError

MECHANISMS = ("auto", "cgroup", "rlimit", "watchdog")
MIN_MEMORY = 1 << 20
MAX_MEMORY = 1 << 60

_NUMBER = r"(\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})"
_SECONDS_PER = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def _checked_size(size: int, spelling: object) -> int:
    if type(size) is not int:
        raise UsageError(f"a memory limit is a whole number of bytes, not {spelling!r}")
    if size < MIN_MEMORY:
        raise UsageError(f"a memory limit must be at least 1M, not {spelling!r} (a bare number is bytes)")
    if size > MAX_MEMORY:
        raise UsageError(f"a memory limit must be at most {MAX_MEMORY >> 40}T, not {spelling!r}")
    return size


def parse_size(text: str) -> int:
    """Bytes from `512M`, `512MiB`, `1.5g` or `536870912`. Every unit is a power of 1024."""
    match = re.fullmatch(_NUMBER + r"\s*(?:([kmgt])(?:i?b|i)?|b)?", text.strip().lower(), re.ASCII)
    if not match:
        raise UsageError(f"{text[:40]!r} is not a size: write it like 512M, 1.5G or 536870912")
    whole, _, fraction = match[1].partition(".")
    shift = 10 * " kmgt".index(match[2] or " ")
    return _checked_size((int(whole + fraction) << shift) // 10 ** len(fraction), text)


def parse_seconds(text: str) -> float:
    """Seconds from `90`, `0.5`, or a number with one of GNU timeout's suffixes, such as `10m`."""
    match = re.fullmatch(_NUMBER + r"\s*([smhd]?)", text.strip(), re.ASCII)
    if not match or not float(match[1]):
        raise UsageError(f"{text[:40]!r} is not a time above 0: write it like 90, 0.5 or 10m")
    return float(match[1]) * _SECONDS_PER[match[2]]


def parse_mechanism(text: str) -> str:
    if text not in MECHANISMS:
        raise UsageError(f"the memory mechanism must be one of {', '.join(MECHANISMS)}, not {text!r}")
    return text


@dataclass(frozen=True)
class Limits:
    timeout: float | None = None
    """Seconds, for the whole run."""
    max_memory: int | None = None
    """Bytes, for all of the run's processes together."""
    mechanism: str = "auto"
    instrumented: bool = False
    """Sanitized or under valgrind, so RLIMIT_AS must not be used."""
    grace: float = 2.0
    """Seconds between a sweep's SIGTERM and its SIGKILL."""
    may_move: bool = False
    """The caller may be moved into a child of its cgroup while the run lasts, to make room for the run's."""

    def __post_init__(self) -> None:
        for name, seconds in (("timeout", self.timeout), ("grace", self.grace)):
            if seconds is not None and not (isinstance(seconds, int | float) and 0 < seconds < float("inf")):
                raise UsageError(f"the {name} must be a number of seconds above 0, not {seconds!r}")
        if self.max_memory is not None:
            _checked_size(self.max_memory, self.max_memory)
        parse_mechanism(self.mechanism)
