"""One lookup for every setting: a flag beats a PROBER_* variable, which beats [proberlib] in ./setup.cfg."""

from __future__ import annotations

import argparse
import configparser
import difflib
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from proberlib.errors import UsageError

T = TypeVar("T")

CONFIG = Path("setup.cfg")
SECTION = "proberlib"


def setting(args: argparse.Namespace, name: str, parse: Callable[[str], T]) -> T | None:
    """The value of `name`, such as "max_memory", or None if it is set nowhere.

    Its flag must default to None. An empty variable or key counts as unset. `parse` raises ValueError.
    """
    origin, text = f"--{name.replace('_', '-')}", getattr(args, name, None)
    if text == "":
        raise UsageError(f"{origin} needs a value")
    if text is None:
        origin = f"PROBER_{name.upper()}"
        text = os.environ.get(origin) or None
    if text is None:
        origin, text = f"{name} in [{SECTION}] of {CONFIG}", _configured(name)
    try:
        return None if text is None else parse(text)
    except ValueError as error:
        raise UsageError(f"{origin}: {error}") from None


def _configured(name: str) -> str | None:
    section = _section()
    # A misspelt key would otherwise mean a run without its limit, and no word of it.
    if name not in section and (misspelt := difflib.get_close_matches(name, section, 1, cutoff=0.85)):
        raise UsageError(f"{CONFIG}: [{SECTION}] has no key {misspelt[0]}; did you mean {name}?")
    return section.get(name) or None


def _section() -> dict[str, str]:
    try:
        text = CONFIG.read_text(encoding="utf-8-sig", errors="surrogateescape")
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise UsageError(f"cannot read {CONFIG}: {error.strerror}") from None
    if "\0" in text:
        raise UsageError(f"{CONFIG} is not UTF-8 text; if it is UTF-16, save it again as UTF-8")
    # The file belongs to other tools too, and its faults are none of ours unless it speaks to us.
    if not re.search(rf"^\s*\[{SECTION}\]", text, re.MULTILINE):
        return {}
    parser = _Parser(interpolation=None, inline_comment_prefixes=("#", ";"))
    try:
        parser.read_string(text, source=str(CONFIG))
    except configparser.Error as error:
        raise UsageError(" ".join(str(error).split())) from None
    if SECTION not in parser:
        raise UsageError(f"{CONFIG}: [{SECTION}] is indented, which makes it part of the value above it")
    for key, value in parser[SECTION].items():
        if "\n" in value.strip():
            raise UsageError(f"{CONFIG}: the line after {key} is indented, which makes it part of that value")
    return {key: value.strip() for key, value in parser[SECTION].items()}


class _Parser(configparser.ConfigParser):
    def optionxform(self, optionstr: str) -> str:
        return optionstr.lower().replace("-", "_")
