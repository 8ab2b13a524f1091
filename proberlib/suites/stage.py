"""A copy of the user's project for its tests to run in, so that what they write does not reach the original."""

from __future__ import annotations

import os
import shutil
from collections import deque
from contextlib import suppress
from pathlib import Path

# Past these, the rest is linked. A checkout may hold a whole build of nginx.
_MAX_FILE_BYTES = 4 << 20
_MAX_BYTES = 32 << 20
_MAX_ENTRIES = 4000
_SERVER_ROOT = Path("t", "servroot")
_ROOT = Path("/")


def project_of(file: Path) -> Path:
    """The folder that a test runs from: the one that holds its `t`, or else the one that we run from."""
    for folder in file.parents:
        if folder.name == "t":
            return folder.parent
    return Path.cwd() if file.is_relative_to(Path.cwd()) and Path.cwd() != _ROOT else file.parent


class Stage:
    def __init__(self, project: Path, folder: Path) -> None:
        """`folder` is empty, and the caller deletes it."""
        self.root = folder / (project.name or "root")
        self.server_root = self.root / _SERVER_ROOT
        """Where a test expects nginx's prefix. It is a link to that of the latest server, which lies beside it."""
        self._project = project
        _copy(project, self.root, avoid=folder.parent)
        # Suites reach for checkouts beside their own, such as ../lua-resty-core.
        with suppress(OSError):
            for neighbour in list(project.parent.iterdir())[:_MAX_ENTRIES]:
                if neighbour.name != self.root.name and neighbour.is_dir():
                    (folder / neighbour.name).symlink_to(neighbour)
        if self.server_root.parent.is_symlink() or self.server_root.parent.is_file():
            self.server_root = folder / ".servroot"
        self.server_root.parent.mkdir(exist_ok=True)

    def path_of(self, file: Path) -> Path:
        return file.relative_to(self._project)

    def holds(self, path: Path) -> bool:
        return path.is_relative_to(self.root.parent)

    def clear_server_root(self) -> None:
        """A program may write there while no server exists."""
        empty = self.root.parent / ".no-server"
        shutil.rmtree(empty, ignore_errors=True)
        (empty / "html").mkdir(parents=True, exist_ok=True)
        self.serve_from(empty)

    def serve_from(self, prefix: Path) -> None:
        # The program may have put a folder of its own in place of our link.
        if self.server_root.is_dir() and not self.server_root.is_symlink():
            shutil.rmtree(self.server_root)
        self.server_root.unlink(missing_ok=True)
        self.server_root.symlink_to(prefix)
        self.scratch.mkdir(exist_ok=True)

    @property
    def scratch(self) -> Path:
        """Takes the place of /tmp for the files that a program and its server share."""
        return self.server_root / "tmp"


def _copy(project: Path, copy: Path, avoid: Path) -> None:
    """All of `t` comes first, then the rest by depth."""
    entries, size = 0, 0
    copy.mkdir()
    waiting = deque(_listed(project))
    while waiting:
        path = waiting.popleft()
        inner = path.relative_to(project)
        if inner == _SERVER_ROOT or path == avoid:
            continue
        entries += 1
        has_room = entries <= _MAX_ENTRIES and size <= _MAX_BYTES and (project != _ROOT or inner.parts[0] == "t")
        # What we cannot read, the test cannot read either.
        with suppress(OSError):
            if path.is_symlink() and inner != Path("t"):
                (copy / inner).symlink_to(_destination(path, project, copy))
            elif path.is_dir() and has_room and path.name != ".git":
                (copy / inner).mkdir()
                (waiting.extendleft if inner.parts[0] == "t" else waiting.extend)(_listed(path))
            elif path.is_file() and has_room and path.stat().st_size <= _MAX_FILE_BYTES:
                size += path.stat().st_size
                shutil.copy2(path, copy / inner)
            else:
                (copy / inner).symlink_to(path)


def _listed(folder: Path) -> list[Path]:
    return sorted(folder.iterdir(), key=lambda path: (path.name != "t", path.name))


def _destination(link: Path, project: Path, copy: Path) -> Path:
    real, real_project = Path(os.path.realpath(link)), os.path.realpath(project)
    return copy / real.relative_to(real_project) if real.is_relative_to(real_project) else real
