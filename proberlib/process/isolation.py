"""Moves this process, and all that it starts from now on, into a network of its own.

The whole process moves, so that its clients and fake upstreams share one loopback with nginx. No privilege is needed
where the kernel lets users make namespaces.
"""

from __future__ import annotations

import fcntl
import os
import socket
import struct
from functools import cache

from proberlib.process.sandbox import namespaces
from proberlib.process.sandbox.libc import keep_capabilities
from proberlib.waiting import wait_until

_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_THREAD_EXIT_SECONDS = 2


@cache
def isolate() -> str | None:
    """None once it is done, which cannot be undone. Otherwise the reason why not, and nothing has changed.

    Call this before any thread is started or any socket is opened.
    """
    # A thread that has done its work, such as a timer that `sh` has cancelled, may not have left yet.
    if not wait_until(lambda: len(os.listdir("/proc/self/task")) == 1, _THREAD_EXIT_SECONDS):
        return "this process already has threads"
    if reason := why_not_isolate():
        return reason
    _enter()
    return None


def why_not_isolate() -> str:
    """Empty if it can be done. Some systems allow the first step and refuse a later one, so a child tries them all."""
    return namespaces.in_child(_enter)


def _enter() -> None:
    namespaces.enter(namespaces.NETWORK)
    with socket.socket() as sock:
        fcntl.ioctl(sock, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    if os.geteuid() != 0:
        # With the new namespace came capabilities, which would let us read files that nginx cannot.
        keep_capabilities(0)
