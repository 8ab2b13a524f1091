"""Links the user's files into our prefix, so that a relative path such as `root site;` still leads to them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from proberlib.conf import named_files
from proberlib.conf.links import listed
from proberlib.conf.paths import MOVED
from proberlib.conf.tree import Conf

_OURS = (MOVED, "included", "nginx.conf")
_MOST_LISTED = 1000


def link(conf: Conf, prefix: Path, *, is_real: bool) -> None:
    """nginx starts some relative paths at its prefix, and others at the folder of the conf. Each gets the links."""
    own_prefix = [conf.prefix] if conf.prefix else []
    paths = named_files.relative_paths(conf)
    names = {path.partition("/")[0] for path in paths}
    # Our own conf/ stands in the way of the user's.
    in_conf = {path.split("/")[1] for path in paths if path.startswith("conf/")}
    if is_real:
        names.add("html")
    if is_real and named_files.runs_code(conf):
        names.update(_visible_in(conf.prefix or conf.folder))
        in_conf.update(_visible_in(conf.folder))
    _link_each(names, prefix, [*own_prefix, *conf.folders])
    _link_each(in_conf, prefix / "conf", [*(folder / "conf" for folder in own_prefix), *conf.folders])
    _link_each(names, prefix / "conf", [*conf.folders, *own_prefix])


def _visible_in(folder: Path) -> list[str]:
    return sorted(name for name in listed(folder) if not name.startswith("."))[:_MOST_LISTED]


def _link_each(names: Iterable[str], ours: Path, folders: Sequence[Path]) -> None:
    for name in names:
        if name in _OURS or name.endswith(("_temp", ".sock")) or os.path.lexists(ours / name):
            continue
        if found := next(filter(os.path.exists, (folder / name for folder in folders)), None):
            (ours / name).symlink_to(found)
