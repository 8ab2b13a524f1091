"""Points a directive at a copy of its folder, so that a module can write there without changing the user's files."""

from __future__ import annotations

import os
import shutil
from collections import deque
from collections.abc import Collection, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path

from proberlib.conf.paths import give_to_workers, new_folder
from proberlib.conf.tree import Conf, Directive

WHY = "folders that a module changes replaced with throwaway copies"
# A copy is made at each boot. What does not fit is linked, and so stays read-only.
_MOST_ENTRIES = 500
_MOST_BYTES = 8 << 20
_MOST_LISTED = 2000


def folder_of(directive: Directive, prefix: Path) -> Path | None:
    """The real folder that holds all that its first argument can name. None if it is unknown or within the prefix."""
    start = _fixed_start(directive, prefix)
    folder = Path(os.path.realpath(prefix / start))
    if not start or folder.is_relative_to(prefix.resolve()):
        return None
    return folder


def use_copies(conf: Conf, prefix: Path, folders: Mapping[Directive, Path], opened: Collection[Path]) -> None:
    """Directives that share a folder also share its copy. Within it, the `opened` folders stay the real ones."""
    copies = {folder: _copy(folder, prefix, conf, opened) for folder in set(folders.values())}
    for directive, folder in folders.items():
        rest = directive.first.removeprefix(_fixed_start(directive, prefix).rstrip("/"))
        directive.replace(f"{copies[folder]}{rest}", *directive.arguments[1:], why=WHY)


def _fixed_start(directive: Directive, prefix: Path) -> str:
    """The start of its path, up to the last folder that no variable has a part in."""
    before_variables, has_variable, _ = directive.first.partition("$")
    if has_variable or os.path.isfile(prefix / directive.first):
        return before_variables.rpartition("/")[0]
    return directive.first


def _copy(folder: Path, prefix: Path, conf: Conf, opened: Collection[Path]) -> Path:
    """The files nearest the top come first. A folder that is missing here gives an empty copy."""
    # A request may remove the copy itself, so the workers can also write in the folder around it.
    around = new_folder(prefix)
    waiting, entries, size = deque([(folder, around / "files")]), 0, 0
    while waiting:
        original, copy = waiting.popleft()
        copy.mkdir()
        give_to_workers(copy, conf)
        for entry in _listed(original):
            entries += 1
            has_room = entries <= _MOST_ENTRIES and Path(entry) not in opened
            # What we cannot read, nginx could not read either.
            with suppress(OSError):
                if has_room and entry.is_dir(follow_symlinks=False):
                    waiting.append((Path(entry), copy / entry.name))
                elif has_room and entry.is_file(follow_symlinks=False) and size + entry.stat().st_size <= _MOST_BYTES:
                    size += entry.stat().st_size
                    shutil.copy2(entry, copy / entry.name)
                    give_to_workers(copy / entry.name, conf)
                else:
                    (copy / entry.name).symlink_to(entry)
    return around / "files"


def _listed(folder: Path) -> list[os.DirEntry[str]]:
    """Of a huge folder, only the first entries are even linked."""
    with suppress(OSError), os.scandir(folder) as entries:
        return list(islice(entries, _MOST_LISTED))
    return []
