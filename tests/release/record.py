"""Writes `recorded/`. Run it only in a checkout of the release, as README.md shows."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import proberlib
from tests import support
from tests.release import observe


def surface(folder):
    return {
        "names": proberlib.__all__,
        "parameters": {name: observe.parameters(function) for name, function in observe.callables().items()},
        "flags": {command: observe.flags(command) for command in observe.COMMANDS},
        "lib.sh": observe.shell_functions(folder),
    }


if __name__ == "__main__":
    os.environ["PROBER_NGINX"] = str(support.NGINX)
    for name, produce in {"surface.json": surface, **observe.DOCUMENTS}.items():
        with tempfile.TemporaryDirectory() as folder:
            (observe.RECORDED / name).write_text(json.dumps(produce(Path(folder)), indent=1) + "\n")
    subprocess.run(["git", "archive", "-o", observe.RECORDED / "scenarios.tar.gz", "593c134", "scenarios"], check=True)
