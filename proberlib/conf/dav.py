"""Lets DAV requests succeed without changing the user's files."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from proberlib.conf.paths import MOVED, give_to_workers
from proberlib.conf.sites import source_of_files
from proberlib.conf.tree import Conf, Directive

_WHY = "folders that DAV changes replaced with throwaway copies"
# A copy is made at each boot. What does not fit is linked, and so stays read-only.
_MOST_ENTRIES = 500
_MOST_BYTES = 8 << 20


def folders(conf: Conf, prefix: Path) -> dict[Directive, Path]:
    """For each `root` or `alias` under which DAV is on, the real folder that holds all that it can name."""
    found = {}
    for source in filter(None, _sources(conf)):
        if start := _fixed_folder(source, prefix):
            found[source] = Path(os.path.realpath(prefix / start))
    return {source: folder for source, folder in found.items() if not folder.is_relative_to(prefix.resolve())}


def _sources(conf: Conf) -> Iterator[Directive | None]:
    """None stands for the default root."""
    for block in conf.walk("server", "location", "if"):
        methods = block.effective("dav_methods")
        if methods and methods.first != "off":
            yield source_of_files(block)


def name_default_root(conf: Conf) -> None:
    """The default root may be a link to the user's own `html`, and only a directive can be pointed at a copy."""
    if None in _sources(conf):
        conf.default("root", "html", why=_WHY)


def copy_folders(conf: Conf, prefix: Path, needs_copy: Callable[[Path], bool]) -> None:
    copies: dict[Path, Path] = {}
    for source, folder in folders(conf, prefix).items():
        if not needs_copy(folder):
            continue
        if folder not in copies:
            copies[folder] = _copy(folder, prefix, conf)
        start = _fixed_folder(source, prefix).rstrip("/")
        source.replace(f"{copies[folder]}{source.first.removeprefix(start)}", why=_WHY)


def _fixed_folder(source: Directive, prefix: Path) -> str:
    """The start of its path, up to the last folder that no variable has a part in."""
    before_variables, has_variable, _ = source.first.partition("$")
    if has_variable or os.path.isfile(prefix / source.first):
        return before_variables.rpartition("/")[0]
    return source.first


def _copy(folder: Path, prefix: Path, conf: Conf) -> Path:
    """The files nearest the top come first. A folder that is missing here gives an empty copy."""
    (prefix / MOVED).mkdir(exist_ok=True)
    (prefix / MOVED).chmod(0o711)
    # A request may remove the copy itself, so the workers also own the folder around it.
    around = Path(tempfile.mkdtemp(dir=prefix / MOVED))
    give_to_workers(around, conf)
    waiting, entries, size = deque([(folder, around / "files")]), 0, 0
    while waiting:
        original, copy = waiting.popleft()
        copy.mkdir()
        give_to_workers(copy, conf)
        for entry in _listed(original):
            entries += 1
            has_room = entries <= _MOST_ENTRIES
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
        return [entry for _, entry in zip(range(4 * _MOST_ENTRIES), entries, strict=False)]
    return []
