"""The lines of TAP. Whatever prints TAP words it here, so that no name or message can pass for a result."""

from __future__ import annotations

import re
from typing import TextIO

from proberlib.text import one_line, printable


def emit(*lines: str, file: TextIO | None = None) -> None:
    """Flushed at once, since a driver and its helpers share one stdout."""
    print(*(f"{line}\n" for line in lines), sep="", end="", file=file, flush=True)


def plan(count: int) -> str:
    return f"1..{count}"


def skip_all(reason: str) -> list[str]:
    headline, _, details = reason.partition("\n")
    return [f"{plan(0)} # SKIP {one_line(headline)}", *comments(details)]


def bail_out(reason: str) -> list[str]:
    headline, _, details = reason.partition("\n")
    return [f"Bail out! {one_line(headline)}", *comments(details)]


def comments(*texts: str, indent: int = 0) -> list[str]:
    return [f"# {' ' * indent}{one_line(line)}" for text in texts for line in text.splitlines()]


def result(
    passed: bool, number: int, name: str, *, skip: str | None = None, todo: str | None = None, verbatim: bool = False
) -> str:
    """A test line. Drivers grep for a rule case's name, so `verbatim` leaves it as written wherever that is safe."""
    clean = _without_controls if verbatim else one_line
    name = clean(name)
    directive = ""
    if skip is not None:
        directive = f" # SKIP {clean(skip)}".rstrip()
    elif todo is not None:
        directive = f" # TODO {clean(todo)}".rstrip()
    # A reader takes the first unescaped "#" for the directive, so a name such as "a # TODO" would excuse its failure.
    if not verbatim or (directive and "#" in name) or re.search(r"(?i)#\s*(skip|todo)", name):
        name = name.replace("\\", "\\\\").replace("#", "\\#")
    return f"{'ok' if passed else 'not ok'} {number} - {name}{directive}"


def nested(line: str) -> str:
    """A line of a child's output. Its bail-out becomes a comment, since prove would stop the whole batch at it."""
    return "    " + re.sub(r"^(\s*)(?=Bail out!)", r"\1# ", line)


def _without_controls(text: str) -> str:
    return re.sub(r"[\x00-\x08\x0a-\x1f\x7f]", lambda control: printable(control[0]), text)
