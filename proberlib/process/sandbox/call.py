"""A system call at which the seccomp filter has stopped, and the memory that its arguments point at."""

from __future__ import annotations

import os

AT_FDCWD = -100
_MAX_PATH = 4096


class StoppedCall:
    def __init__(self, pid: int, name: str, arguments: list[int]) -> None:
        self.pid = pid
        self.name = name
        self.arguments = arguments

    def read(self, start: int, size: int) -> bytes:
        memory = os.open(f"/proc/{self.pid}/mem", os.O_RDONLY)
        try:
            return os.pread(memory, size, start)
        finally:
            os.close(memory)

    def text(self, start: int) -> bytes:
        return self.read(start, _MAX_PATH).partition(b"\0")[0]

    def resolved(self, folder: int, path: bytes) -> bytes:
        """The real path that the caller means. `folder` is the descriptor at which a relative one starts."""
        process = b"/proc/%d/" % self.pid
        start = b"cwd" if folder == AT_FDCWD else b"fd/%d" % folder
        if path.startswith(b"/proc/self/"):
            path = process + path.removeprefix(b"/proc/self/")
        return os.path.realpath(os.path.join(process, start, path))


def as_int(register: int) -> int:
    """A C `int` fills only the lower half of its register."""
    return (register + (1 << 31)) % (1 << 32) - (1 << 31)
