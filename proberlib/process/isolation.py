"""Cuts this process, and all that it starts from now on, off from every network and every socket of the machine.

The whole process moves, so that its clients and fake upstreams share one loopback with nginx. No privilege is needed
where the kernel lets users make namespaces.
"""

from __future__ import annotations

import ctypes
import fcntl
import os
import socket
import stat
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

_NEW_MOUNTS, _NEW_USERS, _NEW_NETWORK = 0x20000, 0x10000000, 0x40000000
_MS_RDONLY, _MS_REMOUNT, _MS_BIND, _MS_REC, _MS_PRIVATE = 1, 0x20, 0x1000, 0x4000, 0x40000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_CAPABILITY_VERSION = 0x20080522


@cache
def isolate(*read_only: Path, writable: tuple[Path, ...] = ()) -> str | None:
    """None once it is done, which cannot be undone. Otherwise the reason why not, and nothing has changed.

    Call this before any thread is started or any socket is opened. Nothing can be written in the folders `read_only`,
    except under `writable`.
    """
    if len(os.listdir("/proc/self/task")) > 1:
        return "this process already has threads"
    # Some systems allow the first step and refuse a later one, so a child tries them all first.
    reason = _in_child(lambda: _enter(read_only, writable))
    if not reason:
        _enter(read_only, writable)
    return reason or None


def _enter(read_only: Sequence[Path], writable: Sequence[Path]) -> None:
    sockets = _named_sockets()
    try:
        _call("unshare", _NEW_NETWORK | _NEW_MOUNTS)
    except PermissionError:
        _enter_user_namespace()
        _call("unshare", _NEW_NETWORK | _NEW_MOUNTS)
    with socket.socket() as sock:
        fcntl.ioctl(sock, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    _hide(sockets)
    _protect(read_only, writable)
    if os.geteuid() != 0:
        # With the new namespace came capabilities, which would let us read files that nginx cannot.
        _call("capset", struct.pack("Ii", _CAPABILITY_VERSION, 0), bytes(24))


def _enter_user_namespace() -> None:
    """Every user keeps its id. Root maps them all, so that workers can run as another, and that takes an outsider."""
    uid, gid, process = os.geteuid(), os.getegid(), Path(f"/proc/{os.getpid()}")
    if uid != 0:
        _call("unshare", _NEW_USERS)
        for name, text in ("setgroups", "deny"), ("uid_map", f"{uid} {uid} 1"), ("gid_map", f"{gid} {gid} 1"):
            (process / name).write_text(text)
        return

    def map_all() -> None:
        for name in "uid_map", "gid_map":
            ranges = map(str.split, Path("/proc/self", name).read_text().splitlines())
            (process / name).write_text("".join(f"{first} {first} {count}\n" for first, _, count in ranges))

    if reason := _in_child(map_all, after=lambda: _call("unshare", _NEW_USERS)):
        raise OSError(reason)


def _named_sockets() -> set[bytes]:
    rows = [line.split(None, 7) for line in Path("/proc/net/unix").read_bytes().splitlines()]
    return {row[7] for row in rows if len(row) == 8 and row[7].startswith(b"/")}


def _hide(sockets: set[bytes]) -> None:
    """A unix socket with a path is reached through the file system, whatever the network."""
    # Without this, our mounts would show in the rest of the system.
    _call("mount", None, b"/", None, ctypes.c_ulong(_MS_REC | _MS_PRIVATE), None)
    for path in sockets:
        # One that we cannot see, we cannot connect to either.
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            if stat.S_ISSOCK(os.stat(path).st_mode):
                _call("mount", os.fsencode(os.devnull), path, None, ctypes.c_ulong(_MS_BIND), None)


def _protect(read_only: Sequence[Path], writable: Sequence[Path]) -> None:
    """A mount within a read-only one stays writable, so each of `writable` becomes one first."""
    for path in map(os.fsencode, [*writable, *read_only]):
        _call("mount", path, path, None, ctypes.c_ulong(_MS_BIND | _MS_REC), None)
    for path in map(os.fsencode, read_only):
        # In a user namespace, these cannot be dropped.
        kept = os.statvfs(path).f_flag & (os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)
        _call("mount", None, path, None, ctypes.c_ulong(_MS_REMOUNT | _MS_BIND | _MS_RDONLY | kept), None)


def _call(function: str, *arguments: object) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")


def _in_child(action: Callable[[], None], after: Callable[[], None] = lambda: None) -> str:
    """Run `action` in a child, once `after` has run here. Return its error, or "" if it had none."""
    ours, theirs = socket.socketpair()
    if (child := os.fork()) == 0:
        try:
            ours.close()
            if theirs.recv(1):
                action()
            os._exit(0)
        except OSError as error:
            theirs.sendall((error.strerror or str(error)).encode())
        finally:
            os._exit(1)
    theirs.close()
    try:
        with ours:
            after()
            ours.sendall(b"!")
            said = ours.recv(1000).decode()
    finally:
        _, status = os.waitpid(child, 0)
    return said or ("the attempt was killed" if status else "")
