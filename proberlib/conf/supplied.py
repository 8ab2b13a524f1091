"""Files that a conf's roots lack, without which a request would not get to the code behind a `try_files`.

The user's folders are never written. A `root` or `alias` is pointed at a *view* in the prefix, which begins as one
link to the real folder. To add a file, each link on the way to it is replaced with a folder of our own that links to
all that the real one holds. So the server sees the user's files and ours together.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from proberlib.conf import hazards
from proberlib.conf.page import page_for
from proberlib.conf.paths import new_folder
from proberlib.conf.tree import Conf, Directive

_WHY = "roots that lack a requested file given a view with it"
# A view is made at each boot.
_MOST_LINKS = 5000


class SuppliedFile(NamedTuple):
    root: str
    """The start of a `root` or `alias` as it is written, up to the first folder that a variable has a part in."""
    name: str
    """Relative to that. It is `.` for an alias that names a file."""


class Views:
    """Those of one server. With `only`, no other root gets one."""

    def __init__(self, conf: Conf, prefix: Path, only: set[str] | None = None) -> None:
        self._prefix = prefix
        self.real_roots: dict[Directive, str] = {}
        """What each directive said before it was pointed at a view."""
        self._tops: dict[str, Path] = {}
        self._roots: dict[Path, str] = {}
        """The same the other way round."""
        self._made_for: dict[SuppliedFile, Path] = {}
        """The topmost path that did not exist before the file was added."""
        # DAV changes its root, so the confinement gives that a layer or a copy of its own.
        of_dav = set(hazards.dav_roots(conf))
        if None not in of_dav and (only is None or "html" in only):
            conf.default("root", "html", why=_WHY)
        for directive in conf.walk("root", "alias"):
            root = _fixed_start(directive)
            if directive.context[0] == "http" and directive not in of_dav and (only is None or root in only):
                self.real_roots[directive] = directive.first
                rest = directive.first.removeprefix(root)
                if rest and not rest.startswith("/"):
                    rest = f"/{rest}"
                directive.replace(f"{self._top(root)}{rest}", why=_WHY)
        for directive in conf.walk("disable_symlinks"):
            directive.replace("off", why=_WHY)

    def _top(self, root: str) -> Path:
        if root not in self._tops:
            self._tops[root] = new_folder(self._prefix) / "files"
            self._tops[root].symlink_to(self._real(root))
            self._roots[self._tops[root]] = root
        return self._tops[root]

    def _real(self, root: str) -> Path:
        return self._prefix / (root or "/")

    def file_at(self, path: str) -> SuppliedFile | None:
        """For a path that the server has looked at. None if it lies in no view."""
        normal = Path(os.path.normpath(path))
        for top in normal, *normal.parents:
            if top in self._roots:
                return SuppliedFile(self._roots[top], str(normal.relative_to(top)))
        return None

    def is_absent(self, root: str) -> bool:
        return not os.access(self._real(root), os.R_OK)

    def add(self, file: SuppliedFile) -> bool:
        """False if something of that name is there already, or is in the way."""
        top = self._tops.get(file.root)
        if top is None or os.path.exists(top / file.name):
            return False
        path = top / file.name
        made: list[Path] = []
        with suppress(OSError, ValueError):
            for folder in reversed(path.parents):
                if folder.is_relative_to(top) and not _make_ours(folder, made):
                    return False
            path.unlink(missing_ok=True)
            with path.open("xb") as opened:
                opened.write(page_for(path.suffix or Path(file.root).suffix))
            path.chmod(0o644)
            self._made_for[file] = [*made, path][0]
            return True
        return False

    def take_back(self, file: SuppliedFile) -> None:
        """Only for the file that was added last."""
        made = self._made_for.pop(file)
        if made.is_dir():
            shutil.rmtree(made)
        else:
            made.unlink()


def supply(conf: Conf, prefix: Path, files: Sequence[SuppliedFile]) -> None:
    views = Views(conf, prefix, {file.root for file in files})
    for file in files:
        views.add(file)


def _fixed_start(directive: Directive) -> str:
    start, has_variable, _ = directive.first.partition("$")
    if has_variable:
        start = start.rpartition("/")[0]
    if not start and not directive.first.startswith(("/", "$")):
        return "./"
    return start.rstrip("/")


def _make_ours(folder: Path, made: list[Path]) -> bool:
    """See that it is a folder in the view itself, and no link. Its parent must be one already."""
    if folder.is_dir() and not folder.is_symlink():
        return True
    if folder.exists() and not folder.is_dir():
        return False
    real, names = folder.resolve(), []
    if folder.exists():
        with suppress(PermissionError), os.scandir(real) as entries:
            names = [entry.name for entry in islice(entries, _MOST_LINKS + 1)]
    else:
        made.append(folder)
    if len(names) > _MOST_LINKS:
        return False
    folder.unlink(missing_ok=True)
    folder.mkdir()
    folder.chmod(0o755)
    for name in names:
        (folder / name).symlink_to(real / name)
    return True
