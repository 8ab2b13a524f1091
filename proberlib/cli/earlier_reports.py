"""Empties the reports of an earlier run, before a mistake in the command line can end this one and leave them."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from proberlib.errors import UsageError
from proberlib.report.files import is_earlier_report, withdraw_reports
from proberlib.scenario.output import DEFAULT_OUTPUT, OUTCOMES, is_in_use
from proberlib.settings import Settings

_FLAGS = {
    "hunt": ("json", "html", "junit", "sarif", "lcov"),
    "watch": ("json", "html"),
    "run": ("junit", "output"),
    "bound": ("output",),
}


def withdraw(command: str, words: Sequence[str]) -> None:
    """`words` follow the command's name. They need not be valid: only the flags that name reports are looked at."""
    if command not in _FLAGS:
        return
    if command == "bound":
        words = _before_the_command(words)
    if "-h" in words or "--help" in words:
        return
    given = _given(command, words)
    if command in ("hunt", "watch"):
        withdraw_reports({name: Path(path) for name, path in given.items() if path})
        return

    # These two also take their paths from variables and setup.cfg. The command itself reports a bad one.
    settings = Settings.resolve(given)
    with suppress(UsageError):
        if command == "run" and settings.junit:
            withdraw_reports({"junit": settings.junit})
    with suppress(UsageError):
        if command == "run" or settings.output:
            _withdraw_outcomes(settings.output or DEFAULT_OUTPUT)


def _given(command: str, words: Sequence[str]) -> dict[str, str | None]:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in _FLAGS[command]:
        parser.add_argument(f"--{name}", nargs="?")
    return vars(parser.parse_known_args(words)[0])


def _before_the_command(words: Sequence[str]) -> Sequence[str]:
    """The flags of the command that `bound` runs are not ours. Each of its own flags but -v takes a value."""
    index = 0
    while index < len(words) and words[index].startswith("-") and words[index] != "--":
        takes_next = words[index] not in ("-v", "--verbose") and "=" not in words[index]
        index += 2 if takes_next else 1
    return words[:index]


def _withdraw_outcomes(folder: Path) -> None:
    # If another run is using the folder, the file is that run's.
    if is_earlier_report(folder / OUTCOMES, "outcomes") and not is_in_use(folder):
        with suppress(OSError):
            (folder / OUTCOMES).unlink()
