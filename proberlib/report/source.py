"""Finds the source file that a frame names, which may have moved since it was compiled."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path

from proberlib.errors import UsageError
from proberlib.text import read_up_to
from proberlib.trace.stack import Frame

_AROUND = 4
_MAX_SOURCE_BYTES = 16 << 20


def find_source(frame: Frame) -> Path | None:
    """Under the current folder by the longest end of its path, as after a build elsewhere, or where it was built."""
    if frame.object_kind == "script":
        # It was read from there just now, or else it stands in no file.
        return Path(frame.source) if frame.source else None
    built = Path(os.path.normpath(frame.source or frame.file or "."))
    if built.is_relative_to(Path.cwd()) and os.path.isfile(built):
        return built
    ends = [Path(*built.parts[start:]) for start in range(built.is_absolute(), len(built.parts))]
    # A bare file name is too weak a likeness to beat the file that was really compiled.
    return next((path for path in (*ends[:-1], built, *ends[-1:]) if os.path.isfile(path)), None)


def lines_of(path: Path) -> list[str]:
    """The last is what follows the last line end. Empty if the file cannot be read."""
    with suppress(UsageError):
        if os.path.isfile(path):
            return re.split(r"\r\n?|\n", read_up_to(path, _MAX_SOURCE_BYTES).decode(errors="replace"))
    return []


def source_lines(frame: Frame) -> list[str]:
    """Those of the frame's file, as a page shows them. Empty if it is not there."""
    path = find_source(frame)
    if not path:
        return []
    lines = lines_of(path)
    if lines[-1:] == [""]:
        lines.pop()
    return [line.expandtabs() for line in lines]


def excerpt(frame: Frame) -> list[tuple[int, str]]:
    """The numbered lines around the frame's own. Empty if the file is not there, or is too short to be the one."""
    if not frame.line:
        return []
    lines = source_lines(frame)
    shown = range(max(1, frame.line - _AROUND), min(len(lines), frame.line + _AROUND) + 1)
    return [(number, lines[number - 1]) for number in shown if frame.line in shown]
