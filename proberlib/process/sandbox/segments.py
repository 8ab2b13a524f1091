"""System V shared memory for a command that has no IPC namespace. ModSecurity, for one, cannot start without it.

The referee makes each segment itself and keeps the keys, so the command never sees a segment of the machine.
"""

from __future__ import annotations

import errno

from proberlib.process.sandbox.libc import call

_PRIVATE, _CREATE, _EXCLUSIVE, _REMOVE = 0, 0o1000, 0o2000, 0


class Segments:
    def __init__(self) -> None:
        self.identities: set[int] = set()
        self._by_key: dict[int, int] = {}

    def get(self, key: int, size: int, flags: int) -> int:
        """As shmget(2). Raises OSError."""
        if key != _PRIVATE and key in self._by_key:
            if flags & _CREATE and flags & _EXCLUSIVE:
                raise OSError(errno.EEXIST, "")
            return self._by_key[key]
        if key != _PRIVATE and not flags & _CREATE:
            raise OSError(errno.ENOENT, "")
        identity = call("shmget", _PRIVATE, size, flags)
        # Linux keeps a removed segment usable while it is attached, so this one lasts exactly as long as we do.
        try:
            call("shmat", identity, None, 0)
        finally:
            call("shmctl", identity, _REMOVE, None)
        self.identities.add(identity)
        self._by_key[key] = identity
        return identity
