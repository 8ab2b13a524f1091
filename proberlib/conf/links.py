"""Follows links and patterns in a tree of files whose absolute paths do not mean what they mean on this machine."""

from __future__ import annotations

import glob
import os
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

_MOST_LINKS = 40
_TOP = Path("/")


def followed(path: Path, root: Path = _TOP, lead: Callable[[Path], Path] = Path) -> Path:
    """The real path as a process sees it whose root is `root`. `lead` says where an absolute link is to go."""
    done, pending, links = _TOP, deque(path.parts[1:]), 0
    while pending:
        name = pending.popleft()
        if name == "..":
            done = done.parent
        elif links < _MOST_LINKS and os.path.islink(link := under(root, done / name)):
            links += 1
            target = link.readlink()
            if target.is_absolute():
                done, target = _TOP, lead(target).relative_to(_TOP)
            pending.extendleft(reversed(target.parts))
        else:
            done /= name
    return done


def under(root: Path, path: Path) -> Path:
    return root / str(path).lstrip("/")


def matching(
    start: Path, pattern: Path, names_in: Callable[[Path], Iterable[str]], exists: Callable[[Path], bool]
) -> list[Path]:
    """As nginx expands the pattern of an include, and in its order. A relative one starts at the folder `start`."""
    found = [start]
    for part in pattern.parts:
        if glob.has_magic(part):
            found = [folder / name for folder in found for name in names_in(folder) if _is_like(name, part)]
        else:
            found = [folder / part for folder in found]
    return sorted(filter(exists, found), key=os.fsencode)


def _is_like(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) and (pattern.startswith(".") or not name.startswith("."))


def listed(folder: Path) -> list[str]:
    with suppress(OSError):
        return os.listdir(folder)
    return []
