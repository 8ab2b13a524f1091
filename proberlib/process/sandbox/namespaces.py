"""Enters new namespaces, by way of a user namespace if we lack the privilege."""

from __future__ import annotations

import os

from proberlib.process.light import socket
from proberlib.process.sandbox.libc import call

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

MOUNTS, IPC, NETWORK = 0x20000, 0x8000000, 0x40000000
_USERS = 0x10000000


def enter(kinds: int) -> None:
    try:
        call("unshare", kinds)
    except PermissionError:
        _enter_user_namespace()
        call("unshare", kinds)


def _enter_user_namespace() -> None:
    """Every user keeps its id. Root maps them all, so that workers can run as another, and that takes an outsider."""
    uid, gid, pid = os.geteuid(), os.getegid(), os.getpid()

    def write(name: str, text: str) -> None:
        with open(f"/proc/{pid}/{name}", "wb") as file:
            file.write(text.encode())

    def map_all() -> None:
        for name in "uid_map", "gid_map":
            with open(f"/proc/self/{name}", "rb") as file:
                ranges = [line.decode().split() for line in file]
            write(name, "".join(f"{first} {first} {count}\n" for first, _, count in ranges))

    if uid != 0:
        call("unshare", _USERS)
        write("setgroups", "deny")
        write("uid_map", f"{uid} {uid} 1")
        write("gid_map", f"{gid} {gid} 1")
    elif reason := in_child(map_all, after=lambda _: call("unshare", _USERS)):
        raise OSError(reason)


def in_child(action: Callable[[], object], after: Callable[[int], object] = int) -> str:
    """Run `action` in a child, once `after` has run here with the child's pid. Return its error, or "" for none."""
    ours, theirs = socket.socketpair()
    if (child := os.fork()) == 0:
        try:
            ours.close()
            if theirs.recv(1):
                action()
            os._exit(0)
        except OSError as error:
            os.write(theirs.fileno(), (error.strerror or str(error)).encode())
        finally:
            os._exit(1)
    theirs.close()
    try:
        after(child)
        ours.sendall(b"!")
        said = ours.recv(1000).decode()
    finally:
        ours.close()
        _, status = os.waitpid(child, 0)
    if status and not said:
        return "the attempt was killed"
    return said
