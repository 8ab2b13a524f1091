"""What can be wrong with the folder in which servers run. nginx itself would only fail with an unrelated message."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Callable

from proberlib.errors import ProberError
from proberlib.settings import Settings
from proberlib.text import format_size, printable

_LEAST_FREE_BYTES = 1 << 20


def run_with_room(program: str, command: Callable[[], int]) -> int:
    """Refuse a full folder, in which nginx could not log a crash. After a failure, say if the folder may be why."""
    named = Settings.from_environment().environment.get("TMPDIR", "")
    folder = named if os.path.isdir(named) else tempfile.gettempdir()
    if problem := _lack_of_room(folder):
        raise ProberError(problem)
    status = None
    try:
        status = command()
    finally:
        if status != 0 and (problem := _lack_of_room(folder) or _unusable_name(folder)):
            print(f"{program}: note: {problem}", file=sys.stderr)
    return status


def _lack_of_room(folder: str) -> str | None:
    try:
        disk = os.statvfs(folder)
    except OSError:
        return None
    free = disk.f_frsize * (disk.f_bfree if os.geteuid() == 0 else disk.f_bavail)
    # A file system with no limit gives a total of 0.
    if disk.f_blocks and free < _LEAST_FREE_BYTES:
        lack = f"only {format_size(free)} free"
    elif disk.f_files and not disk.f_ffree:
        lack = "no free inodes"
    else:
        return None
    return f"the temporary folder {printable(folder)} has {lack}; make room there, or set TMPDIR to another folder"


def _unusable_name(folder: str) -> str | None:
    if "$" not in folder:
        return None
    return f"nginx reads the $ in {printable(folder)} as a variable; set TMPDIR to a folder without one"
