"""Moves the logs and folders that ModSecurity's own rules name into our prefix.

Without this, a conf would not boot for a user who may not write the real logs.
"""

from __future__ import annotations

import glob
import os
import re
from pathlib import Path

from proberlib.conf.paths import WHY, new_folder
from proberlib.conf.syntax import read_text, write_text
from proberlib.conf.tree import Conf
from proberlib.errors import UsageError

_FILES = ("secauditlog", "secauditlog2", "secdebuglog")
_FOLDERS = ("secauditlogstoragedir", "sectmpdir", "secdatadir", "secuploaddir")
_NAMES = "|".join(["include", *_FILES, *_FOLDERS])
# Several directives may share a line. Comments and quoted text are matched too, so that words in them are passed over.
_DIRECTIVE = re.compile(
    rf'(?<!\S)(?:#[^\n]*|"(?:\\.|[^"\\])*"|(?P<name>{_NAMES})[ \t]+(?P<path>"[^"\n]*"|\S+))', re.IGNORECASE | re.DOTALL
)
_MAX_INCLUDE_DEPTH = 8


def move_paths(conf: Conf, prefix: Path) -> None:
    for directive in conf.walk("modsecurity_rules"):
        directive.replace(_moved_rules(directive.first, Path.cwd(), prefix, 0), why=WHY)
    for directive in conf.walk("modsecurity_rules_file"):
        directive.replace(str(_moved_file(Path(directive.first), prefix, 0)), why=WHY)


def _moved_file(path: Path, prefix: Path, depth: int) -> Path:
    """Return the file itself if it needs no change. Rules name data files beside them, so a copy has links to those."""
    if not path.is_file():
        return path
    if depth > _MAX_INCLUDE_DEPTH:
        raise UsageError(f"{path}: ModSecurity's includes go round in a circle")
    text = read_text(path)
    moved = _moved_rules(text, path.absolute().parent, prefix, depth)
    if moved == text:
        return path
    folder = new_folder(prefix)
    write_text(folder / path.name, moved)
    for neighbour in path.absolute().parent.iterdir():
        if neighbour.name != path.name:
            (folder / neighbour.name).symlink_to(neighbour)
    return folder / path.name


def _moved_rules(text: str, folder: Path, prefix: Path, depth: int) -> str:
    def moved(match: re.Match[str]) -> str:
        name = match["name"]
        if name is None:
            return match[0]
        if name.lower() in _FILES:
            return f"{name} {new_folder(prefix) / 'log'}"
        if name.lower() in _FOLDERS:
            return f"{name} {new_folder(prefix)}"
        pattern = match["path"].strip('"')
        found = _included_files(pattern, folder)
        copies = [_moved_file(path, prefix, depth + 1) for path in found]
        # A relative pattern is always spelled out, since it might find nothing from the folder of a copy.
        if not found or (copies == found and os.path.isabs(pattern)):
            return match[0]
        return "\n".join(f"Include {path}" for path in copies)

    return _DIRECTIVE.sub(moved, text)


def _included_files(pattern: str, folder: Path) -> list[Path]:
    """ModSecurity looks in the working directory first, and then beside the file that has the Include."""
    for start in Path.cwd(), folder:
        if names := glob.glob(pattern, root_dir=start):
            return [start / name for name in sorted(names)]
    return []
