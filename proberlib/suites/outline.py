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
from proberlib.verdict.doubts import Doubt, DoubtKind
from proberlib.verdict.observations import BlockRun

MAX_FILE_BYTES = 16 << 20
_DATA = re.compile(r"__(DATA|END)__\b")
_FILE_AND_LINE = re.compile(r"(.*\.t):([0-9]{1,9})", re.DOTALL)


class Heading(NamedTuple):
    """A block as it is written. With an `obstacle`, it stands for a whole file that has none to offer."""

    file: str
    line: int
    name: str
    text: str = ""
    obstacle: Doubt | None = None

    @property
    def place(self) -> str:
        """As the command line takes it."""
        return f"{self.file}:{self.line}"

    @property
    def argument(self) -> str:
        """Its place as a word for the shell."""
        return shlex.quote(f"./{self.place}" if self.file.startswith("-") else self.place)

    def without_a_hunt(self, obstacle: Doubt, seconds: float = 0.0) -> BlockRun:
        return BlockRun(self.file, self.line, self.name, obstacle=obstacle, seconds=seconds)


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
    return not heading.obstacle and fnmatchcase(heading.name, f"*{pattern.replace('[', '[[]')}*")


def _named_by(argument: str) -> list[Heading]:
    path = file_of(argument)
    if os.path.isdir(path):
        if not (files := list(_files_under(path))):
            raise UsageError(f"{path} holds no .t files")
        return [heading for file in files for heading in read_headings(file)]
    if not os.path.exists(path):
        raise UsageError(f"there is no file {path}")
    headings = read_headings(os.path.normpath(path))
    if path == argument or headings[0].obstacle:
        return headings
    line = int(argument.rpartition(":")[2])
    if not (around := [one for one in headings if one.line <= line <= one.line + one.text.count("\n")]):
        raise UsageError(f"line {line} of {path} is in no block; the first starts at line {headings[0].line}")
    return around


def holds_blocks(folder: str) -> bool:
    """A file that cannot be read counts, so that the user learns of it."""
    firsts = (read_headings(file)[0] for file in _files_under(folder))
    return any(not first.obstacle or first.obstacle.kind is DoubtKind.BROKEN for first in firsts)


def _files_under(folder: str) -> Iterator[str]:
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "servroot")))
        wanted = (name for name in sorted(files) if name.endswith(".t") and not name.startswith("."))
        yield from (os.path.normpath(os.path.join(parent, name)) for name in wanted)


def read_headings(file: str) -> list[Heading]:
    """Never empty."""
    try:
        if headings := _headings(file):
            return headings
        # A folder of tests may also hold plain Perl ones.
        obstacle = Doubt(DoubtKind.SKIPPED, "it has no Test::Nginx blocks, which start with `===` after `__DATA__`")
    except UsageError as error:
        obstacle = Doubt(DoubtKind.BROKEN, str(error))
    return [Heading(file, 1, os.path.basename(file), obstacle=obstacle)]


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
        return []
    return [
        Heading(file, start + 1, lines[start][3:].strip(), "\n".join(lines[start:end]))
        for start, end in zip(starts, [*starts[1:], len(lines)], strict=True)
    ]
