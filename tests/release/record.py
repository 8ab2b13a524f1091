"""Writes `recorded/`. Run it only in a checkout of the release, as README.md shows."""

import json
import os
import re
import sys
import tempfile
from pathlib import Path

from tests import support
from tests.release import observe


def documented(names):
    pages = [support.ROOT / "README.md", *(support.ROOT / "docs").glob("*.md")]
    words = {word for page in pages for word in re.findall(r"[\w-]+", page.read_text())}
    return [name for name in names if name in words]


def surface(folder):
    return {
        "flags": {command: documented(observe.flags(command)) for command in observe.COMMANDS},
        "lib.sh": documented(observe.shell_functions(folder)),
    }


def with_short_series(node):
    return {**node, "points": node["points"][:1]} if "points" in node else node


def as_text(document):
    """Without the folders of the machine that recorded it, and with one point of each series."""
    text = json.dumps(json.loads(json.dumps(document), object_hook=with_short_series), indent=1) + "\n"
    for folder in sys.prefix, support.DEBS.resolve(), support.ROOT:
        text = text.replace(str(folder), "/release")
    return text


if __name__ == "__main__":
    os.environ["PROBER_NGINX"] = str(support.NGINX)
    for name, produce in {"surface.json": surface, **observe.DOCUMENTS}.items():
        with tempfile.TemporaryDirectory() as folder:
            (observe.RECORDED / name).write_text(as_text(produce(Path(folder))))
