"""Gives this process a view of the files in which only the plan's folders can be changed."""

from __future__ import annotations

import os
import struct
from contextlib import suppress

from proberlib.process.sandbox import namespaces
from proberlib.process.sandbox.libc import call
from proberlib.process.sandbox.plan import HARMLESS_DEVICES, Plan

_OPEN_TREE, _MOVE_MOUNT, _MOUNT_SETATTR = 428, 429, 442
_AT_FDCWD, _AT_EMPTY_PATH, _AT_RECURSIVE = -100, 0x1000, 0x8000
_CLONE, _FROM_DESCRIPTOR = 1, 4
_READ_ONLY, _NO_DEVICES = 1, 4
_MS_REC, _MS_PRIVATE = 0x4000, 0x40000
# What is written to the layers is held in memory.
_LAYERS_SIZE = b"size=1g"


def restrict(plan: Plan) -> list[bytes]:
    """Return the folders that got a layer. One whose file system cannot take it stays read-only."""
    namespaces.enter(namespaces.MOUNTS | namespaces.IPC)
    # Without this, our mounts would show in the rest of the system.
    call("mount", None, b"/", None, _MS_REC | _MS_PRIVATE, None)
    # A copy of a mount keeps the rights that it had when it was copied.
    writable = {folder: _copy_of(folder) for folder in sorted({*plan.own, *plan.opened})}
    # The sockets belong to other programs, which may remove them at any moment.
    special = {}
    for path in (*HARMLESS_DEVICES, *plan.kept_sockets):
        with suppress(FileNotFoundError):
            special[path] = _copy_of(path)
    # A read-only mount does not stop writes to a device.
    _set_attributes(_AT_FDCWD, b"/", _AT_RECURSIVE, _READ_ONLY | _NO_DEVICES)
    layered = _add_layers(plan)
    for path, copy in writable.items():
        _attach(copy, path)
    for path, copy in special.items():
        with suppress(FileNotFoundError):
            _set_attributes(copy, b"", _AT_EMPTY_PATH, _READ_ONLY)
            _attach(copy, path)
    _enter_working_directory_again()
    return layered


def _copy_of(path: bytes) -> int:
    return call("syscall", _OPEN_TREE, _AT_FDCWD, path, _CLONE | _AT_RECURSIVE | os.O_CLOEXEC, name="open_tree")


def _attach(copy: int, path: bytes) -> None:
    call("syscall", _MOVE_MOUNT, copy, b"", _AT_FDCWD, path, _FROM_DESCRIPTOR, name="move_mount")


def _set_attributes(start: int, path: bytes, flags: int, attributes: int) -> None:
    request = struct.pack("4Q", attributes, 0, 0, 0)
    call("syscall", _MOUNT_SETATTR, start, path, flags, request, len(request), name="mount_setattr")


def _add_layers(plan: Plan) -> list[bytes]:
    # The store lies on one of our own folders, where the copy of that folder's mount will hide it.
    call("mount", b"tmpfs", plan.own[0], b"tmpfs", 0, _LAYERS_SIZE)
    store = b"/proc/self/fd/%d" % os.open(plan.own[0], os.O_PATH)
    # All are opened first, so that a layer within another lies on the real folder.
    real = {}
    for folder in sorted(plan.layers):
        with suppress(FileNotFoundError, NotADirectoryError):
            real[folder] = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    layered = []
    for folder, descriptor in real.items():
        upper, work = b"%s/%d" % (store, descriptor), b"%s/%d-work" % (store, descriptor)
        os.mkdir(upper)
        os.mkdir(work)
        status = os.stat(descriptor)
        options = b"lowerdir=/proc/self/fd/%d,upperdir=%s,workdir=%s,userxattr" % (descriptor, upper, work)
        try:
            os.chmod(upper, status.st_mode)
            if os.geteuid() == 0:
                os.chown(upper, status.st_uid, status.st_gid)
            call("mount", b"overlay", folder, b"overlay", _NO_DEVICES, options)
        except OSError:
            continue
        layered.append(folder)
    return layered


def _enter_working_directory_again() -> None:
    """It may now lie beneath a new mount. One that cannot be reached by its path stays read-only."""
    try:
        os.chdir(os.getcwdb())
    except OSError:
        return
