"""Moves the paths that packaged modules write and that no nginx directive names."""

from __future__ import annotations

import glob
import os
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from proberlib.conf.paths import MOVED, WHY
from proberlib.conf.syntax import read_text, write_text
from proberlib.conf.tree import Conf
from proberlib.errors import UsageError

_MODSECURITY_FILES = ("secauditlog", "secauditlog2", "secdebuglog")
_MODSECURITY_FOLDERS = ("secauditlogstoragedir", "sectmpdir", "secdatadir", "secuploaddir")
_MAX_INCLUDE_DEPTH = 8


def move_built_in_paths(conf: Conf, prefix: Path, configured: Mapping[str, str]) -> None:
    """nchan has nginx's built-in folder for bodies compiled in, and as root hands it to the workers' user.

    No directive prevents that, so such a module is loaded from a copy that has a relative path of the same length.
    """
    if conf.children("rtmp_auto_push") and not conf.children("rtmp_socket_dir"):
        conf.add("rtmp_socket_dir", str(_new_folder(prefix)), why=WHY)
    built_in = os.fsencode(configured.get("http-client-body-temp-path", ""))
    for directive in conf.children("load_module") if built_in.startswith(b"/") else ():
        module = prefix / directive.first
        # A module that cannot be read is nginx's to report.
        with suppress(OSError):
            if module.is_file() and built_in + b"\0" in (code := module.read_bytes()):
                copy = _new_folder(prefix) / module.name
                copy.write_bytes(code.replace(built_in + b"\0", built_in.replace(b"/", b"_") + b"\0"))
                directive.replace(str(copy), why=WHY)


def move_modsecurity_paths(conf: Conf, prefix: Path) -> None:
    for directive in conf.walk("modsecurity_rules", "modsecurity_rules_file"):
        if directive.name == "modsecurity_rules":
            directive.replace(_moved_rules(directive.first, Path(), prefix, 0), why=WHY)
        else:
            directive.replace(str(_moved_rules_file(Path(directive.first), prefix, 0)), why=WHY)


def _moved_rules_file(path: Path, prefix: Path, depth: int) -> Path:
    """The file itself if it needs no change. Rules name data files beside them, so a copy has links to those."""
    if not path.is_file():
        return path
    if depth > _MAX_INCLUDE_DEPTH:
        raise UsageError(f"{path}: ModSecurity's includes go round in a circle")
    text = read_text(path)
    if (moved := _moved_rules(text, path.parent, prefix, depth)) == text:
        return path
    folder = _new_folder(prefix)
    write_text(folder / path.name, moved)
    for neighbour in path.absolute().parent.iterdir():
        if neighbour.name != path.name:
            (folder / neighbour.name).symlink_to(neighbour)
    return folder / path.name


def _moved_rules(text: str, folder: Path, prefix: Path, depth: int) -> str:
    lines = text.split("\n")
    for number, line in enumerate(lines):
        name, *rest = line.split(None, 1) or [""]
        if name.lower() in _MODSECURITY_FILES + _MODSECURITY_FOLDERS:
            moved = _new_folder(prefix) / ("log" if name.lower() in _MODSECURITY_FILES else "")
            lines[number] = f"{name} {moved}"
        elif name.lower() == "include" and rest:
            found = [Path(each) for each in sorted(glob.glob(str(folder.absolute() / rest[0].strip().strip('"'))))]
            if (files := [_moved_rules_file(path, prefix, depth + 1) for path in found]) != found:
                lines[number] = "\n".join(f"Include {path}" for path in files)
    return "\n".join(lines)


def _new_folder(prefix: Path) -> Path:
    """Workers may run as another user, and nobody else can learn its name."""
    (prefix / MOVED).mkdir(exist_ok=True)
    (prefix / MOVED).chmod(0o711)
    folder = Path(tempfile.mkdtemp(dir=prefix / MOVED))
    folder.chmod(0o733)
    return folder
