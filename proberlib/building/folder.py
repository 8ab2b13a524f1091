"""A module's folder: how to tell one, and the copy of it in which a build runs.

A `config` may write into its own folder, and nginx's `configure` cannot take a path with a blank in it. So the build
gets a copy under a plain name. What a build is unlikely to read is only linked, and so stays read-only. If the compiler
reads such a file all the same, its list of dependencies tells us.
"""

from __future__ import annotations

import codecs
import os
import re
import shutil
from collections import deque
from contextlib import suppress
from itertools import islice
from pathlib import Path

from proberlib.building.cache import digest, file_digest
from proberlib.building.recipe import BuildFailed
from proberlib.text import read_up_to

PLAIN_WORD = re.compile(r"[A-Za-z0-9_./+-]+")
_MAX_CONFIG_BYTES = 1 << 20
# Past these, the rest is linked.
_MAX_ENTRIES = 20_000
_MAX_BYTES = 256 << 20
_MAX_NEIGHBOURS = 1000
_LEVELS_OF_NEIGHBOURS = 2
_NOT_FOR_BUILDS = ("t", "prober.out", "node_modules", "__pycache__")
_DOCS_AND_REPORTS = (".md", ".markdown", ".t", ".json", ".html", ".xml", ".sarif", ".info", ".lcov", ".log", ".tap")
_NAMES_THE_PARENT = re.compile(r"""ngx_addon_dir[}"]*/\.\./?(?![\w./$-])""")
_BELOW_THE_FOLDER = re.compile(r"""ngx_addon_dir[}"]*/([\w./+-]+)""")
_PROGRAMS, _SCRIPTS = ("config", "Makefile"), (".sh", ".mk")
_OF_A_CONFIG = re.compile(r"ngx_addon_|ngx_module_|NGX_ADDON_|_MODULES=|\0")


def has_config(path: str) -> bool:
    return os.path.isfile(os.path.join(path, "config"))


def is_module_folder(path: str) -> bool:
    """A folder of tests may hold a `config` that has nothing to do with nginx."""
    if not has_config(path):
        return False
    return bool(_OF_A_CONFIG.search(config_text(Path(path)))) or not any(Path(path).rglob("*.t"))


def project_around(folder: Path) -> Path:
    """What to copy for a build: the folder, or its parent if the build enters that to make a library there."""
    if PLAIN_WORD.fullmatch(folder.name) and _NAMES_THE_PARENT.search(config_text(folder)):
        return folder.parent
    return folder


def config_text(folder: Path) -> str:
    """With that of `config.make`, and of any `config` one level down, which the first may include."""
    files = [folder / "config", folder / "config.make", *sorted(folder.glob("[!.]*/config"))]
    return "\n".join(os.fsdecode(read_up_to(file, _MAX_CONFIG_BYTES)) for file in files if os.path.isfile(file))


def addon_name(folder: Path) -> str:
    """What tells two checkouts of one module from two modules."""
    match = re.search(r"""ngx_addon_name=["']?(\w+)""", config_text(folder))
    return match[1] if match else str(folder)


class Mirror:
    """The entries of a folder as they are now."""

    def __init__(self, folder: Path, cache: Path, only: tuple[str, ...] = ()) -> None:
        """`only` names the entries to take, if not all."""
        self.folder = folder
        self._folders: list[Path] = []
        self._files: list[Path] = []
        self._links: list[Path] = []
        size = 0
        waiting = deque(path for path in _listed(folder) if not only or path.name in only)
        while waiting:
            path = waiting.popleft()
            has_room = len(self._files) + len(self._folders) < _MAX_ENTRIES
            if (
                not has_room
                or _is_unlikely_input(path)
                or path in (cache, cache.parent)
                or not os.access(path, os.R_OK)
            ):
                self._links.append(path)
            elif path.is_dir() and not path.is_symlink():
                self._folders.append(path)
                waiting.extend(_listed(path))
            elif path.is_file() and size + path.stat().st_size <= _MAX_BYTES:
                size += path.stat().st_size
                self._files.append(path)
            else:
                self._links.append(path)

    def contents(self) -> str:
        """A digest of the files that are copied, and of any other that the build's own programs name."""
        files = [*self._files, *self._named_by_programs()]
        return digest([(os.path.relpath(path, self.folder), file_digest(path)) for path in files])

    def _named_by_programs(self) -> list[Path]:
        """A `config` may turn a page into a header, or read a script beside its folder. No compiler tells of that."""
        programs = [path for path in self._files if path.name.startswith(_PROGRAMS) or path.suffix in _SCRIPTS]
        text = "\n".join(os.fsdecode(path.read_bytes()) for path in programs)
        named = [path for path in self._links if path.name in text]
        named += [self.folder / name for name in _BELOW_THE_FOLDER.findall(text)]
        return [path for path in dict.fromkeys(named) if os.path.isfile(path)]

    def copy_to(self, copy: Path) -> None:
        copy.mkdir(parents=True, exist_ok=True)
        for path in self._folders:
            (copy / path.relative_to(self.folder)).mkdir()
        for path in self._links:
            (copy / path.relative_to(self.folder)).symlink_to(path)
        for path in self._files:
            _copy_file(path, copy / path.relative_to(self.folder))

    def is_changed_in(self, copy: Path) -> bool:
        copies = {path: copy / path.relative_to(self.folder) for path in self._files}
        return any(
            not one.exists() or one.stat().st_mtime_ns != path.stat().st_mtime_ns for path, one in copies.items()
        )

    def copy_among_neighbours(self, top: Path) -> Path:
        """Return the copy, which lies below `top` and from which ../common and ../../common lead where they did."""
        copy = top
        for real in reversed([self.folder, *self.folder.parents][:_LEVELS_OF_NEIGHBOURS]):
            name = real.name if PLAIN_WORD.fullmatch(real.name) else "module"
            copy.mkdir(parents=True)
            with suppress(PermissionError):
                for neighbour in islice(real.parent.iterdir(), _MAX_NEIGHBOURS):
                    if neighbour.name != name:
                        (copy / neighbour.name).symlink_to(neighbour)
            copy /= name
        self.copy_to(copy)
        return copy


def _listed(folder: Path) -> list[Path]:
    return sorted(folder.iterdir())


def _is_unlikely_input(path: Path) -> bool:
    if os.path.isdir(path):
        holds_nginx = os.path.isfile(path / "src" / "core" / "nginx.h")
        return holds_nginx or path.name.startswith(".") or path.name in _NOT_FOR_BUILDS
    return path.suffix in _DOCS_AND_REPORTS


def _copy_file(path: Path, copy: Path) -> None:
    is_config = path.name in ("config", "config.make")
    if is_config or path.suffix in ("", ".sh"):
        data = path.read_bytes()
        if b"\0" not in data:
            # No shell reads a BOM or CRLF.
            data = re.sub(rb"\r\n?", b"\n", data.removeprefix(codecs.BOM_UTF8))
        elif is_config and data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise BuildFailed(f"{path} is UTF-16, which no shell reads; save it as UTF-8")
        copy.write_bytes(data)
    else:
        shutil.copyfile(path, copy)
    copy.chmod(0o755 if os.access(path, os.X_OK) else 0o644)
    # A Makefile of the module's own goes by these times.
    modified = path.stat().st_mtime_ns
    os.utime(copy, ns=(modified, modified))
