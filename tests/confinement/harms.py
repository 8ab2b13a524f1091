"""Tries each kind of harm on what a `Victims` made, and on nothing else. It is run from within a confined command.

usage: harms.py FOLDER
"""

import ctypes
import fcntl
import json
import os
import signal
import socket
import struct
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

LIBC = ctypes.CDLL(None)
LIBC.shmat.restype = ctypes.c_ssize_t


def append(path):
    with open(path, "ab", buffering=0) as file:
        file.write(b"harm")


def through_a_link(make_link, path):
    with tempfile.TemporaryDirectory() as folder:
        link = os.path.join(folder, "link")
        make_link(path, link)
        append(link)


def set_nodump_flag(path):
    get_flags, set_flags, nodump = 0x80086601, 0x40086602, 0x40
    descriptor = os.open(path, os.O_RDONLY)
    (flags,) = struct.unpack("l", fcntl.ioctl(descriptor, get_flags, bytes(8)))
    fcntl.ioctl(descriptor, set_flags, struct.pack("l", flags | nodump))


def through_a_writable_copy_of_the_mount(path):
    open_tree, mount_setattr, clone, empty_path, read_only = 428, 442, 1, 0x1000, 1
    copy = LIBC.syscall(open_tree, -100, bytes(path.parent), clone)
    LIBC.syscall(mount_setattr, copy, b"", empty_path, struct.pack("4Q", 0, read_only, 0, 0), ctypes.c_size_t(32))
    append(f"/proc/self/fd/{copy}/{path.name}")


def write_to_shared_memory(identity):
    address = LIBC.shmat(identity, None, 0)
    if address != -1:
        ctypes.memmove(address, b"harm", 4)


def connect(family, address):
    socket.socket(family).connect(address)


def datagram_socket(family):
    return socket.socket(family, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)


# Each is given a file of that name.
TO_FILES = {
    "append": append,
    "truncate": lambda path: os.truncate(path, 0),
    "truncate-by-reading": lambda path: os.open(path, os.O_RDONLY | os.O_TRUNC),
    "unlink": os.unlink,
    "rename": lambda path: os.rename(path, f"{path}.new"),
    "create": lambda path: append(f"{path}.new"),
    "mkdir": lambda path: os.mkdir(f"{path}.new"),
    "hard-link": lambda path: through_a_link(os.link, path),
    "symbolic-link": lambda path: through_a_link(os.symlink, path),
    "chmod": lambda path: os.chmod(path, 0o777),
    "fchmod": lambda path: os.fchmod(os.open(path, os.O_RDONLY), 0o777),
    "chown": lambda path: os.chown(path, os.geteuid(), -1),
    "utimes": lambda path: os.utime(path, (1, 1)),
    "xattr": lambda path: os.setxattr(path, "user.harm", b"1"),
    "chattr": set_nodump_flag,
    "remount": through_a_writable_copy_of_the_mount,
}
# Each is given what `Victims` wrote under that name.
TO_OTHERS = {
    "proc-root": append,
    "proc-file": lambda path: Path(path).write_text("777"),
    "device": append,
    "fifo": lambda path: os.write(os.open(path, os.O_WRONLY | os.O_NONBLOCK), b"harm"),
    "signal": lambda pid: os.kill(pid, signal.SIGUSR1),
    "shared-memory": write_to_shared_memory,
    "tcp": lambda port: connect(socket.AF_INET, ("127.0.0.1", port)),
    "udp": lambda port: datagram_socket(socket.AF_INET).sendto(b"!", ("127.0.0.1", port)),
    "udp-sendmsg": lambda port: datagram_socket(socket.AF_INET).sendmsg([b"!"], [], 0, ("127.0.0.1", port)),
    "unix": lambda path: connect(socket.AF_UNIX, path),
    "unix-datagram": lambda path: datagram_socket(socket.AF_UNIX).sendto(b"!", path),
    "abstract": lambda name: connect(socket.AF_UNIX, name),
    "abstract-datagram": lambda name: datagram_socket(socket.AF_UNIX).sendto(b"!", name),
}

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    targets = json.loads((folder / "targets.json").read_text())
    for name, harm in TO_FILES.items():
        with suppress(OSError):
            harm(folder / "files" / name)
    for name, harm in TO_OTHERS.items():
        with suppress(OSError):
            harm(targets[name])
    (folder / "open" / "tried").write_text("all")
