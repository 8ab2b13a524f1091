"""Copies of the files that a conf names, which a hunt may touch to make a module read them again."""

from __future__ import annotations

import os
import re
import shutil
import time
from pathlib import Path

from proberlib.conf.paths import new_folder
from proberlib.conf.tree import Conf, Directive

_TOUCHED = ".touched"
_MOST_TOUCHED, _LARGEST_TOUCHED = 8, 128 << 20
_REREADS, _PERIOD = re.compile(r"\w*(reload|refresh)\w*"), re.compile(r"[1-9]\d*[smhd]?")
# These files are read only as the conf is loaded, are written by nginx, or lead to others beside them.
_NOT_TOUCHED = re.compile(
    r"include|load_module|pid|alias|root|\w*_log|\w*ssl_\w+|modsecurity\w*|js_\w+|perl\w*|xslt\w+"
)


def copy_named_files(conf: Conf, prefix: Path) -> None:
    """Point the conf at copies of the files that it names, so that those can be touched and the user's are not."""
    copies: dict[str, Path] = {}
    for directive in conf.walk():
        for name in _named_files(directive):
            if name not in copies and len(copies) < _MOST_TOUCHED:
                copies[name] = _copy_among_links(Path(name), prefix)
        words = [str(copies.get(word, word)) for word in directive.arguments]
        if not _NOT_TOUCHED.fullmatch(directive.name):
            directive.replace(*words, why="files replaced with copies that can be touched")
    if copies:
        for directive in periods_of_rereading(conf):
            directive.replace("1s", why="a file that is touched is read again within a second")
    (prefix / _TOUCHED).write_bytes(b"".join(bytes(copy) + b"\0" for copy in copies.values()))


def periods_of_rereading(conf: Conf) -> list[Directive]:
    """Those that, by their name, say how often a module looks whether its file has changed."""
    in_tables = [line for table in conf.walk("geoip2") for line in table.children()]
    named = [directive for directive in (*conf.walk(), *in_tables) if _REREADS.fullmatch(directive.name)]
    return [directive for directive in named if _PERIOD.fullmatch(" ".join(directive.arguments))]


def _named_files(directive: Directive) -> list[str]:
    if _NOT_TOUCHED.fullmatch(directive.name) or directive.name == "location":
        return []
    files = [word for word in directive.arguments if word.startswith("/") and os.path.isfile(word)]
    return [name for name in files if os.access(name, os.R_OK) and 0 < os.path.getsize(name) <= _LARGEST_TOUCHED]


def _copy_among_links(file: Path, prefix: Path) -> Path:
    """A module may look for other files beside it."""
    folder = new_folder(prefix)
    if os.access(file.parent, os.R_OK):
        for neighbour in set(file.parent.iterdir()) - {file}:
            (folder / neighbour.name).symlink_to(neighbour)
    return Path(shutil.copy2(file, folder))


def files_to_touch(prefix: Path) -> list[Path]:
    listing = prefix / _TOUCHED
    names = os.fsdecode(listing.read_bytes()).split("\0")[:-1] if listing.exists() else []
    return [Path(name) for name in names]


def touch_files(prefix: Path) -> None:
    """A module compares a file's time, in whole seconds, with its last one or with the time when it read the file."""
    for file in files_to_touch(prefix):
        status = file.lstat()
        os.utime(file, (status.st_atime, max(status.st_mtime, time.time()) + 1), follow_symlinks=False)
