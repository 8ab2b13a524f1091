"""Has the survey's nginx tell which files a request looked for. It expands their variables, so we need not."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from proberlib.conf.tree import Directive

VARIABLE = "$proberlib_wants"
_IS_MISSING = re.compile(r"\(\s*!-([fed]) (.+?)\s*\)")
# Any other name is often that of a maintenance page, which would take every request away from the application.
_FOLLOWS_THE_REQUEST = re.compile(r"\$\{?(\d|\w*(uri|request_filename|script_name))")
_TESTED, _SERVED = "tested", "served"


class Want(NamedTuple):
    block: Directive
    """The server or location that looked."""
    path: str
    """It ends with a slash for a folder."""
    is_tested: bool
    """It follows from the request, and `try_files` or an `if` chooses the request's way by it."""


def mark(block: Directive, number: int, why: str) -> None:
    """Make a server or location add to VARIABLE what it looks for. Of its own, the likeliest comes last."""

    def note(within: Directive, kind: str, path: str, *, at_start: bool = False) -> None:
        within.add("set", VARIABLE, f"{VARIABLE}\t{number} {kind} {path}", why=why, at_start=at_start)

    for condition in block.children("if"):
        if condition.body is not None and (missing := _IS_MISSING.fullmatch(" ".join(condition.arguments))):
            path = f"{missing[2]}/" if missing[1] == "d" else missing[2]
            note(condition, _TESTED if _FOLLOWS_THE_REQUEST.search(path) else _SERVED, path, at_start=True)
    names = [name for directive in block.children("try_files") for name in directive.arguments[:-1]]
    for name in names:
        if not _FOLLOWS_THE_REQUEST.search(name):
            note(block, _SERVED, f"$document_root{name}")
    for name in reversed(names):
        if name.startswith("$uri"):
            # Unlike the root and the URI put together, this is right under an `alias` too.
            note(block, _TESTED, f"${{request_filename}}{name.removeprefix('$uri')}")
        elif _FOLLOWS_THE_REQUEST.search(name):
            note(block, _TESTED, f"$document_root{name}")
    if not names:
        note(block, _SERVED, "$request_filename")


def read(logged: bytes, blocks: Sequence[Directive]) -> Iterator[Want]:
    """From the value of VARIABLE, as an access log has it."""
    unescaped = re.sub(rb"\\x([0-9A-F]{2})", lambda escape: bytes([int(escape[1], 16)]), logged)
    for number, kind, path in re.findall(rf"\t(\d+) ({_TESTED}|{_SERVED}) ([^\t]+)", os.fsdecode(unescaped)):
        if int(number) < len(blocks):
            yield Want(blocks[int(number)], path, kind == _TESTED)
