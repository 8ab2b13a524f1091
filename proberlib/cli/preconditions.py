"""What a command needs of this machine before it boots nginx, which would only fail with an unrelated message."""

from __future__ import annotations

import os
import resource
import sys
import tempfile
from collections.abc import Callable

from proberlib.errors import ProberError
from proberlib.settings import Settings
from proberlib.text import format_size, printable

_LEAST_FREE_BYTES = 1 << 20
# With fewer, a run can fail halfway through, and the failure would look like the server's.
_LEAST_DESCRIPTORS = 64


def run_checked(program: str, command: Callable[[], int]) -> int:
    """Refuse to start where the command cannot work. If it then fails, say whether the temporary folder may be why."""
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if descriptors < _LEAST_DESCRIPTORS:
        raise ProberError(f"only {descriptors} files may be open at once; raise the limit with `ulimit -n 1024`")
    folder = Settings.from_environment().environment.get("TMPDIR") or tempfile.gettempdir()
    if lack := _lack_of_room(folder):
        raise ProberError(_with_cure(folder, lack))
    status = None
    try:
        status = command()
    finally:
        if status != 0 and (lack := _lack_of_room(folder)):
            print(f"{program}: note: {_with_cure(folder, lack)}", file=sys.stderr)
        elif status != 0 and "$" in folder:
            print(f"{program}: note: {_with_cure(folder, 'has a $, which nginx reads as a variable')}", file=sys.stderr)
    return status


def _with_cure(folder: str, problem: str) -> str:
    return f"the temporary folder {printable(folder)} {problem}; set TMPDIR to another folder"


def _lack_of_room(folder: str) -> str | None:
    """On a full disk nginx could not log a crash, so a run there might pass by mistake."""
    if not os.path.isdir(folder):
        return "does not exist"
    if not os.access(folder, os.W_OK | os.X_OK):
        return "cannot be written to"
    disk = os.statvfs(folder)
    free = disk.f_frsize * (disk.f_bfree if os.geteuid() == 0 else disk.f_bavail)
    # A file system with no limit gives a total of 0.
    if disk.f_blocks and free < _LEAST_FREE_BYTES:
        return f"has only {format_size(free)} free"
    if disk.f_files and not disk.f_ffree:
        return "has no free inodes"
    return None
