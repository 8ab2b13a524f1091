"""Notes the folders in which the confinement makes a write fail.

The mounts and Landlock refuse a write without a word to us. Code that cannot open its file often skips the rest of its
work in silence, and the bug with it. So the referee looks at each write before the kernel does, and only takes note.
"""

from __future__ import annotations

import os

from proberlib.process.sandbox.call import AT_FDCWD, StoppedCall, as_int
from proberlib.process.sandbox.plan import Plan, is_within

# For each call, which argument is the path that it writes to. In a call named "...at", the one before is its folder.
_OPENING = {"open": 0, "openat": 1, "creat": 0}
_MAKING = {"mkdir": 0, "mkdirat": 1, "link": 1, "linkat": 3, "symlink": 1, "symlinkat": 2}
_MOVING = {"rename": 1, "renameat": 3, "renameat2": 3}
_REMOVING = {"unlink": 0, "unlinkat": 1, "rmdir": 0}
WRITE_CALLS = _OPENING | _MAKING | _MOVING | _REMOVING

_MOST_NOTED = 20


class Refusals:
    """Appends each folder once to the plan's file, with a NUL after it."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._noted: set[bytes] = set()

    def look_at(self, call: StoppedCall) -> None:
        try:
            folder = self._refusing_folder(call)
            if folder and folder not in self._noted and len(self._noted) < _MOST_NOTED:
                self._noted.add(folder)
                with open(self._plan.refusals, "ab") as file:
                    file.write(folder + b"\0")
        except (OSError, ValueError, OverflowError):
            # The path cannot be read, so the kernel will fail the call for that reason.
            return

    def _refusing_folder(self, call: StoppedCall) -> bytes | None:
        index = WRITE_CALLS[call.name]
        given = call.text(call.arguments[index])
        start = AT_FDCWD
        if call.name.endswith(("at", "at2")) and call.name != "creat":
            start = as_int(call.arguments[index - 1])
        path = call.resolved(start, given)
        if _is_no_file(given) or _is_no_file(path) or is_within(path, [*self._plan.own, *self._plan.opened]):
            return None
        changed = _what_changes(call, path)
        # A write that would also fail without the confinement is not our doing.
        if changed is None or not os.access(changed, os.W_OK) or self._is_taken_by_a_layer(call.pid, changed):
            return None
        return changed if os.path.isdir(changed) else os.path.dirname(changed)

    def _is_taken_by_a_layer(self, pid: int, path: bytes) -> bool:
        layers = [folder for folder in self._plan.layers if is_within(path, [folder])]
        # A folder whose file system could not take its layer has stayed read-only.
        if not layers or os.statvfs(b"/proc/%d/root%s" % (pid, max(layers))).f_flag & os.ST_RDONLY:
            return False
        if os.geteuid() == 0:
            return True
        # A layer first copies the file and the folders above it, which an ordinary user can do only with their own.
        while path not in layers:
            status = os.stat(path)
            if (status.st_uid, status.st_gid) != (os.geteuid(), os.getegid()):
                return False
            path = os.path.dirname(path)
        return True


def _is_no_file(path: bytes) -> bool:
    """Such as /dev/stderr. No flag opens a device or a setting of the kernel, so there would be no cure to name."""
    return is_within(path, [b"/dev", b"/proc", b"/sys"]) and not is_within(path, [b"/dev/shm"])


def _what_changes(call: StoppedCall, path: bytes) -> bytes | None:
    """The file, or the folder that gains or loses it. None if the call must fail because of what is there."""
    exists = os.path.lexists(path)
    if call.name in _OPENING and exists:
        return path
    if call.name in ("open", "openat") and not call.arguments[WRITE_CALLS[call.name] + 1] & os.O_CREAT:
        return None
    if (call.name in _MAKING and exists) or (call.name in _REMOVING and not exists):
        return None
    return os.path.dirname(path)
