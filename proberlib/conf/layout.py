"""Where the files that a real conf names are on this machine.

A conf is often not where it was written to be: it lies in a repository, or was copied from /etc/nginx. Its absolute
paths then name files that are missing here or, worse, are this machine's own. So each one is looked for in this order:

1. Under a *home*, which is a folder that the conf's own folder is a copy of. A folder is a home once the conf names
   something in it that the copy has too, and it is one of nginx's usual folders or holds a conf of the same name.
   Nothing under a home is then taken from this machine, except nginx's stock files, such as mime.types.
2. Where it says.
3. By the end of its path, beside the conf. That is how `root /usr/share/nginx/html` finds a repository's html/.
"""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from proberlib.conf.links import followed, listed, matching, under
from proberlib.conf.origin import ConfOrigin
from proberlib.conf.syntax import read_text

_USUAL_HOMES = (
    *("/etc/nginx", "/etc/angie", "/etc/openresty", "/usr/local/etc/nginx", "/opt/homebrew/etc/nginx"),
    *("/usr/local/nginx/conf", "/usr/local/openresty/nginx/conf"),
)
_CONF_FOLDER = re.compile(r"conf(ig)?|etc")
_FOLDER_OF_PARTS = re.compile(r"sites?([-_]\w+)?|\w+-(available|enabled)|\w+\.d|vhosts?|servers|templates")
STOCK_FILES = re.compile(
    r"mime\.types|(fastcgi|scgi|uwsgi|proxy)_params|fastcgi\.conf|koi-(utf|win)|win-utf|fastcgi-php\.conf|snakeoil\.conf"
)


def prefix_around(folder: Path) -> Path | None:
    """In nginx's usual layout, conf/ lies in the prefix, beside html/ and lua/."""
    if _CONF_FOLDER.fullmatch(folder.name) and folder.parent.name:
        return folder.parent
    return None


class _Lead(NamedTuple):
    """A place to look. Only `rest` may be a pattern, whatever characters the name of `start` has."""

    start: Path
    rest: Path


class Layout:
    def __init__(self, conf_file: Path, origin: ConfOrigin, installed: Path, built_in_prefix: Path | None) -> None:
        """`installed` is the folder of the conf that came with this nginx."""
        self._origin = origin
        self._installed = installed
        self._file = Path(os.path.abspath(conf_file))
        self._usual_homes = [installed, *map(Path, _USUAL_HOMES)]
        self.homes: dict[Path, Path] = {}
        """For each home, its copy."""
        self.dangling: dict[Path, None] = {}
        """The links that an include matched, and that lead nowhere."""
        self._found: dict[str, list[Path]] = {}
        """A thousand sites may include the same file."""

        self.folders = [self._file.parent]
        """Where a relative include may start."""
        if _FOLDER_OF_PARTS.fullmatch(self._file.parent.name) and not origin.was_loaded:
            self.folders.append(self._file.parent.parent)
        self.prefix = origin.prefix or prefix_around(self.folders[-1])
        """Where other relative paths start, if that is known."""
        is_installed = any(map(self._file.is_relative_to, _USUAL_HOMES))
        if is_installed and not self.prefix:
            self.prefix = built_in_prefix
        self.is_in_place = is_installed or origin.was_loaded

        self._bases: list[Path] = []
        """The folders that may hold what the conf names elsewhere."""
        if origin.saved_in:
            # What was saved with a dump comes before this machine's files.
            self.folders = [origin.saved_in, *filter(None, [self.prefix]), *self.folders]
            self.prefix = None
            self._bases.append(origin.saved_in)
        elif not self.is_in_place:
            tops = [self.prefix, prefix_around(self._file.parent.parent)]
            self._bases += [*self.folders, *filter(None, tops)]
        if origin.root:
            self.folders = [under(origin.root, folder) for folder in self.folders]
            self.prefix = self.prefix and under(origin.root, self.prefix)

    def text_of(self, path: Path) -> str:
        if self._origin.texts:
            return self._origin.texts[path]
        return read_text(path)

    def is_own(self, path: Path) -> bool:
        """Whether that file came with the conf, or lies where the conf is in use."""
        return not self._bases or any(map(path.is_relative_to, self._bases))

    def start_again(self) -> None:
        self._found, self.dangling = {}, {}

    def included_by(self, pattern: str) -> list[Path]:
        if pattern not in self._found:
            self._found[pattern] = self._find(pattern)
        return self._found[pattern]

    def _find(self, pattern: str) -> list[Path]:
        if self._origin.texts:
            return self._in_texts(Path(os.path.normpath(Path(glob.escape(str(self._file.parent)), pattern))))
        return next(filter(None, map(self._on_disk, self._leads(pattern))), [])

    def has_folder_of(self, pattern: str) -> bool:
        return any(os.path.isdir(start / _before_wildcards(rest)) for start, rest in self._leads(pattern))

    def _in_texts(self, pattern: Path) -> list[Path]:
        if not glob.has_magic(str(pattern)):
            return [pattern] if pattern in self._origin.texts else []
        alike = [path for path in self._origin.texts if len(path.parts) == len(pattern.parts)]
        return sorted((path for path in alike if path.match(str(pattern))), key=os.fsencode)

    def _leads(self, written: str) -> Iterator[_Lead]:
        pattern = Path(written)
        yield from self._leads_for(pattern)
        if self._origin.was_loaded:
            return
        # nginx's container image makes conf.d/NAME out of templates/NAME.template.
        for template in dict.fromkeys([written, written.replace("conf.d/", "templates/")]):
            yield from self._leads_for(Path(f"{template}.template"))
        if not glob.has_magic(written) and (STOCK_FILES.fullmatch(pattern.name) or not self.homes):
            names = [pattern.relative_to(home) for home in self._usual_homes if pattern.is_relative_to(home)]
            yield from (_Lead(self._installed, name) for name in (pattern, *names) if not name.is_absolute())

    def _leads_for(self, pattern: Path) -> Iterator[_Lead]:
        if not pattern.is_absolute():
            yield from (_Lead(folder, pattern) for folder in self.folders)
        elif moved := self._in_a_home(pattern):
            yield moved
        elif _is_absent(_before_wildcards(pattern)):
            yield from self._by_its_end(pattern)
        else:
            yield _Lead(Path("/"), pattern)

    def _on_disk(self, lead: _Lead) -> list[Path]:
        def names_in(folder: Path) -> list[str]:
            return listed(self._real(folder))

        def is_there(path: Path) -> bool:
            """If we may not look, we try to read it, so that the user hears why."""
            unfollowed = self._real(path.parent) / path.name
            return os.path.islink(unfollowed) or not _is_absent(unfollowed)

        found = []
        for path in matching(lead.start, lead.rest, names_in, is_there):
            real = self._real(path)
            if _is_absent(real):
                self.dangling[path] = None
            elif str(real) == os.path.realpath(path):
                found.append(path)
            else:
                found.append(real)
        return found

    def _real(self, path: Path) -> Path:
        """A copy's links, such as those in sites-enabled, still name the original."""

        def lead(target: Path) -> Path:
            return self.place_of(target, is_surely_a_file=True)

        if any(map(path.is_relative_to, self._bases)):
            return followed(path, lead=lead)
        return Path(os.path.realpath(path))

    def place_of(self, path: Path, *, is_surely_a_file: bool) -> Path:
        """For an absolute path. One that may as well be a URI is changed only if a file of the conf's own is there."""
        if root := self._origin.root:
            is_copied = len(path.parts) > 2 and os.path.lexists(under(root, path))
            return under(root, path) if is_surely_a_file or is_copied else path
        lead = self._in_a_home(path)
        may_be_saved = self._origin.saved_in is not None and not path.is_relative_to(self._origin.saved_in)
        if not lead and is_surely_a_file and (may_be_saved or _is_absent(path)):
            lead = next(self._by_its_end(path), None)
        return lead.start / lead.rest if lead else path

    def _in_a_home(self, path: Path) -> _Lead | None:
        if any(map(path.is_relative_to, self._bases)):
            return None
        self.learn_from(path)
        for home, copy in self.homes.items():
            if path.is_relative_to(home):
                return _Lead(copy, path.relative_to(home))
        # With /backup/etc/nginx, the rest of /backup may be a copy as well.
        for home, copy in self.homes.items():
            while home.name and home.name == copy.name:
                home, copy = home.parent, copy.parent
                if len(path.parts) > 2 and path.is_relative_to(home):
                    rest = path.relative_to(home)
                    if os.path.lexists(copy / _before_wildcards(rest)):
                        return _Lead(copy, rest)
        return None

    def learn_from(self, named: Path) -> None:
        """Notes the home that this path or pattern gives away, if any."""
        if self.is_in_place or not named.is_absolute() or any(map(named.is_relative_to, [*self._bases, *self.homes])):
            return
        path = _before_wildcards(named)
        for base in self._bases:
            for home in path.parents:
                if not home.name or home in self.homes or not os.path.lexists(base / path.relative_to(home)):
                    continue
                is_usual = home in self._usual_homes and base in self.folders
                if is_usual or _is_another_file(home / self._file.relative_to(base), self._file):
                    self.homes[home] = base

    def _by_its_end(self, path: Path) -> Iterator[_Lead]:
        """The longest end first. Of a pattern, it must hold a folder: `*.conf` alone would match anything."""
        fixed = _before_wildcards(path)
        for start in range(1, len(fixed.parts)):
            for base in self._bases:
                there = base.joinpath(*fixed.parts[start:])
                if os.path.exists(there) and there != self._file and there != base / "nginx.conf":
                    yield _Lead(base, Path(*path.parts[start:]))


def _before_wildcards(pattern: Path) -> Path:
    while glob.has_magic(str(pattern)):
        pattern = pattern.parent
    return pattern


def _is_absent(path: Path) -> bool:
    """A file in a folder that we may not enter is not absent."""
    try:
        path.stat()
    except OSError as error:
        return not isinstance(error, PermissionError)
    return False


def _is_another_file(path: Path, ours: Path) -> bool:
    return os.path.isfile(path) and not os.path.samefile(path, ours)
