"""A line of a file as a code host wants it: by its path in the repository, with a fingerprint to track it by."""

from __future__ import annotations

import os
import struct
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from proberlib.report.source import lines_of

# GitHub's fingerprint of a line is a polynomial hash of the next so many characters, other than blanks and tabs.
_HASHED, _FACTOR = 100, 37
_END_OF_FILE = "\uffff"


class AlertLine(NamedTuple):
    path: Path
    number: int = 1

    @property
    def in_repository(self) -> Path | None:
        """Its path from the top of the repository that we run in, or else of its own, or else from our folder."""
        if not os.path.isfile(self.path):
            return None
        # A code host shows nothing for a path that leads through a link.
        path = self.path.resolve()
        for top in (_top_of(Path.cwd()), _top_of(path), Path.cwd()):
            if top and path.is_relative_to(top):
                return path.relative_to(top)
        return None

    def physical_location(self) -> dict[str, object]:
        path = self.in_repository or self.path
        uri = path.as_uri() if path.is_absolute() else quote(os.fsencode(path))
        text = "".join(lines_of(self.path)[self.number - 1 : self.number])
        start = len(text) - len(text.lstrip()) if text.strip() else 0
        end = len(_code_units(text.rstrip()))
        region = {"startLine": self.number, "startColumn": start + 1, "endLine": self.number, "endColumn": end + 1}
        return {"artifactLocation": {"uri": uri}, "region": region}

    def fingerprint(self) -> str | None:
        """The value that GitHub's own upload action computes, which warns of any other. None without the file."""
        lines = [line.replace(" ", "").replace("\t", "") for line in lines_of(self.path)]
        if self.number > len(lines):
            return None
        lines[-1] += _END_OF_FILE
        own = _from_line(lines, self.number - 1)
        value = 0
        for unit in own:
            value = (value * _FACTOR + unit) % 2**64
        namesakes = [index for index in range(self.number) if lines[index][:1] == lines[self.number - 1][:1]]
        return f"{value:x}:{sum(_from_line(lines, index) == own for index in namesakes)}"


def _top_of(path: Path) -> Path | None:
    return next((folder for folder in (path, *path.parents) if os.path.exists(folder / ".git")), None)


def _code_units(text: str) -> tuple[int, ...]:
    """SARIF counts columns, and GitHub hashes text, in UTF-16."""
    data = text.encode("utf-16-le")
    return struct.unpack(f"<{len(data) // 2}H", data)


def _from_line(lines: list[str], index: int) -> tuple[int, ...]:
    text = "\n".join(lines[index : index + _HASHED + 1])[:_HASHED]
    return _code_units(text.ljust(_HASHED, "\0"))[:_HASHED]
