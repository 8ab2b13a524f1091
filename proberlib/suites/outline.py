"""Finds the blocks that the user names, without running any Perl."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from proberlib.errors import UsageError
from proberlib.text import read_up_to

MAX_FILE_BYTES = 16 << 20
_DATA = re.compile(r"__(DATA|END)__\b")
_FILE_AND_LINE = re.compile(r"(.*\.t):([0-9]{1,9})", re.DOTALL)


class Heading(NamedTuple):
    """A block as it is written. With a `fault`, it stands for a whole file that has none to offer."""

    file: str
    line: int
    name: str
    text: str = ""
    fault: str | None = None

    @property
    def place(self) -> str:
        """As the command line takes it."""
        return f"{self.file}:{self.line}"

    @property
    def argument(self) -> str:
        """Its place as a word for the shell."""
        return shlex.quote("./" * self.file.startswith("-") + self.place)


def names_tests(argument: str) -> bool:
    return argument.endswith(".t") or bool(_FILE_AND_LINE.fullmatch(argument)) or os.path.isdir(argument)


def file_of(argument: str) -> str:
    return match[1] if (match := _FILE_AND_LINE.fullmatch(argument)) else argument


def select(arguments: Sequence[str], patterns: Sequence[str] = ()) -> list[Heading]:
    """Each argument is a folder, a file or FILE:LINE. A block's name must hold one of the patterns, if any."""
    found = {(os.path.realpath(one.file), one.line): one for argument in arguments for one in _named_by(argument)}
    for pattern in patterns:
        if not any(_matches(heading, pattern) for heading in found.values()):
            raise UsageError(f"no block has {pattern!r} in its name")
    return [one for one in found.values() if not patterns or any(_matches(one, pattern) for pattern in patterns)]


def _matches(heading: Heading, pattern: str) -> bool:
    return not heading.fault and fnmatchcase(heading.name, f"*{pattern.replace('[', '[[]')}*")


def _named_by(argument: str) -> list[Heading]:
    path = file_of(argument)
    if os.path.isdir(path):
        if not (files := list(_files_under(path))):
            raise UsageError(f"{path} holds no .t files")
        return [heading for file in files for heading in read_headings(file)]
    if not os.path.exists(path):
        raise UsageError(f"there is no file {path}")
    headings = read_headings(os.path.normpath(path))
    if path == argument or headings[0].fault:
        return headings
    line = int(argument.rpartition(":")[2])
    if not (around := [one for one in headings if one.line <= line <= one.line + one.text.count("\n")]):
        raise UsageError(f"line {line} of {path} is in no block; the first starts at line {headings[0].line}")
    return around


def _files_under(folder: str) -> Iterator[str]:
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "servroot")))
        wanted = (name for name in sorted(files) if name.endswith(".t") and not name.startswith("."))
        yield from (os.path.normpath(os.path.join(parent, name)) for name in wanted)


def read_headings(file: str) -> list[Heading]:
    """Never empty."""
    try:
        return _headings(file)
    except UsageError as error:
        return [Heading(file, 1, os.path.basename(file), fault=str(error))]


def _headings(file: str) -> list[Heading]:
    if not os.path.isfile(file):
        raise UsageError(f"{file} is not a regular file")
    text = read_up_to(Path(file), MAX_FILE_BYTES).decode(errors="replace")
    lines = text.split("\n")
    data = next((index for index, line in enumerate(lines) if _DATA.match(line)), len(lines))
    starts = [index for index in range(data, len(lines)) if lines[index].startswith("===")]
    if not starts:
        if "\0" in text or "\r===" in text:
            raise UsageError("Perl cannot read it; save it as UTF-8, with LF or CRLF line ends")
        raise UsageError("it has no Test::Nginx blocks, which start with `===` after `__DATA__`")
    return [
        Heading(file, start + 1, lines[start][3:].strip(), "\n".join(lines[start:end]))
        for start, end in zip(starts, [*starts[1:], len(lines)], strict=True)
    ]
