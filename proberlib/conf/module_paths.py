"""Moves the paths that are compiled into packaged modules, and that no directive of the conf names."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from proberlib.conf.paths import WHY, new_folder
from proberlib.conf.tree import Conf


def move_built_in_paths(conf: Conf, prefix: Path, configured: Mapping[str, str]) -> None:
    """nchan has nginx's built-in folder for bodies compiled in, and does not start unless it can create that folder.

    No directive changes that, so such a module is loaded from a copy that has a relative path of the same length.
    """
    if conf.children("rtmp_auto_push") and not conf.children("rtmp_socket_dir"):
        conf.add("rtmp_socket_dir", str(new_folder(prefix)), why=WHY)
    built_in = os.fsencode(configured.get("http-client-body-temp-path", "")) + b"\0"
    if not built_in.startswith(b"/"):
        return
    for directive in conf.children("load_module"):
        module = prefix / directive.first
        # If a module cannot be read, nginx reports it.
        with suppress(OSError):
            if module.is_file() and built_in in (code := module.read_bytes()):
                copy = new_folder(prefix) / module.name
                copy.write_bytes(code.replace(built_in, built_in.replace(b"/", b"_")))
                directive.replace(str(copy), why=WHY)
