"""Turns what users write for one value, such as `512M` or `10m`, into that value. Each raises UsageError."""

from __future__ import annotations

import os
import re
from collections.abc import Callable

from proberlib.errors import UsageError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pathlib import Path

MIN_MEMORY = 1 << 20
MAX_MEMORY = 1 << 60

_NUMBER = r"(\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})"
_SECONDS_PER = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


class MustBe(UsageError):
    """Its message reads on from the name of a setting, as in "--jobs must be a whole number"."""


def checked_size(size: int, spelling: object) -> int:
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
    return checked_size((int(whole + fraction) << shift) // 10 ** len(fraction), text)


def parse_seconds(text: str) -> float:
    """Seconds from `90`, `0.5`, or a number with one of GNU timeout's suffixes, such as `10m`."""
    match = re.fullmatch(_NUMBER + r"\s*([smhd]?)", text.strip(), re.ASCII)
    if not match or not float(match[1]):
        raise UsageError(f"{text[:40]!r} is not a time above 0: write it like 90, 0.5 or 10m")
    return float(match[1]) * _SECONDS_PER[match[2]]


def parse_positive(text: str) -> float:
    if not re.fullmatch(r"[0-9]{0,6}\.?[0-9]{1,6}", text) or float(text) == 0:
        raise MustBe(f"must be a number above 0, not {text!r}")
    return float(text)


def parse_switch(text: str) -> bool:
    if text.lower() not in ("1", "on", "yes", "true", "0", "off", "no", "false"):
        raise MustBe(f"must be 1 or 0, not {text!r}")
    return text.lower() in ("1", "on", "yes", "true")


def parse_shard(text: str) -> tuple[int, int]:
    match = re.fullmatch("([0-9]{1,9})/([0-9]{1,9})", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise MustBe(f"must be I/N with I from 1 to N, such as 2/4, not {text!r}")
    return int(match[1]), int(match[2])


def parse_path(text: str) -> Path:
    # The helpers never get here, and start faster without pathlib.
    from pathlib import Path

    return Path(text)


def parse_absolute_path(text: str) -> Path:
    return parse_path(os.path.abspath(text))


def parse_percent(text: str) -> float:
    """From 0 to 100, with or without the sign."""
    number = text.strip().removesuffix("%")
    if not re.fullmatch(r"[0-9]{1,3}(\.[0-9]{1,9})?", number) or float(number) > 100:
        raise UsageError(f"{text[:40]!r} is not a percentage from 0 to 100")
    return float(number)


def parse_list(text: str) -> tuple[str, ...]:
    """Items between commas or on lines of their own."""
    return tuple(filter(None, map(str.strip, re.split("[,\n]", text))))


def whole_number(most: int | None = None, what: str = "a whole number") -> Callable[[str], int]:
    """A parser for decimal numbers from 1 up. Leading zeros do not make them octal."""

    def parse(text: str) -> int:
        if not (text.isascii() and text.isdigit() and len(text) < 20 and 1 <= int(text) <= (most or int(text))):
            span = f"from 1 to {most}" if most else "above 0"
            raise MustBe(f"must be {what} {span}, not {text!r}")
        return int(text)

    return parse


def one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in choices:
            raise MustBe(f"must be {', '.join(choices[:-1])} or {choices[-1]}, not {text!r}")
        return text

    return parse
