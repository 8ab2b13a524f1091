"""Our temporary folders. The caller deletes them, or the supervisor if the caller was killed."""

from __future__ import annotations

import os
import shutil
import struct
from contextlib import suppress

_ACL_VERSION, _NO_ID = 2, 0xFFFFFFFF
_OWNER, _NAMED_USER, _GROUP, _MASK, _OTHERS = 1, 2, 4, 0x10, 0x20


def let_enter(folder: os.PathLike[str], uid: int, gid: int) -> None:
    """Let one more user pass through a private folder. On a file system without ACLs, that takes its whole group."""
    entries = [
        (_OWNER, 7, _NO_ID),
        (_NAMED_USER, 1, uid),
        (_GROUP, 0, _NO_ID),
        (_MASK, 1, _NO_ID),
        (_OTHERS, 0, _NO_ID),
    ]
    acl = struct.pack("<I", _ACL_VERSION) + b"".join(struct.pack("<HHI", *entry) for entry in entries)
    try:
        os.setxattr(folder, "system.posix_acl_access", acl)
    except OSError:
        os.chown(folder, -1, gid)
        os.chmod(folder, 0o710)


def remove_folder(folder: str) -> None:
    """Scenarios lock folders to make nginx fail, and only root could delete those without unlocking them."""
    # `os.walk` would follow a link that has taken the folder's place.
    if os.path.islink(folder):
        return
    _unlock(folder)
    for parent, names, _ in os.walk(folder):
        for name in names:
            _unlock(os.path.join(parent, name))
    shutil.rmtree(folder, ignore_errors=True)


def _unlock(folder: str) -> None:
    with suppress(OSError):
        if not os.path.islink(folder):
            os.chmod(folder, 0o700)
