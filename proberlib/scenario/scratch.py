"""A scenario's temporary folders, which are deleted even if the runner is killed."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

from proberlib.server.prefix import remove_prefix

# Its input ends when we do, however that happens.
_JANITOR = """
import sys
folders = sys.stdin.buffer.read().split(b"\\0")[:-1]
import shutil
for folder in folders:
    shutil.rmtree(folder, ignore_errors=True)
"""


class Scratch:
    def __enter__(self) -> Scratch:
        self._folders: list[Path] = []
        listens, self._tell = os.pipe()
        with open(listens, "rb") as stdin:
            command = [sys.executable, "-I", "-S", "-c", _JANITOR]
            self._janitor = subprocess.Popen(command, stdin=stdin, cwd="/", start_new_session=True)
        return self

    def adopt(self, folder: str | Path) -> Path:
        self._folders.append(Path(folder).absolute())
        os.write(self._tell, os.fsencode(self._folders[-1]) + b"\0")
        return self._folders[-1]

    def __exit__(self, *_: object) -> None:
        for folder in self._folders:
            remove_prefix(folder)
        self._janitor.kill()
        self._janitor.wait()
        os.close(self._tell)
