"""Splits the output of `nginx -T` into the files that it was made of."""

from __future__ import annotations

import os
import re
from pathlib import Path

_HEADING = re.compile(r"# configuration file (\.{0,2}/.+|\S+):[ \t]*")
# These go to stderr, so they may stand anywhere.
_NO_PART_OF_A_FILE = re.compile(r"(nginx|angie): (the configuration file |configuration file |\[\w+\] ).*")
_IS_TESTED = re.compile(r"^(nginx|angie): (the )?configuration file .*", re.MULTILINE)
_DIRECTIVE = re.compile(r"\s*\w+(\s[^#]*)?[;{]\s*(#.*)?")


def files_in(text: str, folder: Path) -> dict[Path, str]:
    """The main file comes first. Empty if the text is no dump. `folder` is the start of any relative path."""
    files: dict[str, list[str]] = {}
    lines: list[str] | None = None
    for line in text.split("\n"):
        heading = _HEADING.fullmatch(line)
        # nginx prints each name once. A file that was itself cut from a dump may still have its heading.
        if heading and heading[1] not in files:
            lines = files[heading[1]] = []
        elif _NO_PART_OF_A_FILE.fullmatch(line):
            continue
        elif lines is not None and line.startswith("```"):
            # The rest belongs to the bug report that it was pasted into.
            break
        elif lines is not None:
            lines.append(line)
        elif _DIRECTIVE.fullmatch(line):
            return {}
    # A prompt may follow the last file.
    while lines and not set(lines[-1]) & set(";{}"):
        lines.pop()
    is_doubtful = len(files) == 1 and not _IS_TESTED.search(text)
    if is_doubtful and ("/" not in next(iter(files)) or re.search(r"^[^#\n]*\binclude\s", text, re.MULTILINE)):
        # It is a mere comment, or the main file alone, cut from a dump, whose includes are on the disk.
        return {}
    return {Path(os.path.normpath(folder / name)): "\n".join(lines) for name, lines in files.items()}


def is_of_a_failed_test(text: str) -> bool:
    """nginx prints no file of a conf that it rejects."""
    return any(line[0].endswith("test failed") for line in _IS_TESTED.finditer(text))
