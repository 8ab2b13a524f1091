"""What this process was started with, for handing on to a command unchanged."""

from __future__ import annotations

import os
import signal
from contextlib import suppress
from pathlib import Path


def environment() -> dict[str, str]:
    """os.environ, less the LC_CTYPE that Python sets for itself in the C locale."""
    variables = dict(os.environ)
    variables.pop("LC_CTYPE", None)
    for entry in os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0"):
        name, _, value = entry.partition("=")
        if name == "LC_CTYPE":
            variables[name] = value
    return variables


def descriptors() -> list[int]:
    """Those that an exec would keep, such as a shell's `<(...)` or make's job server."""
    found = []
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        # One of them was the listing's own.
        with suppress(OSError):
            if os.get_inheritable(descriptor):
                found.append(descriptor)
    return found


def on_terminal() -> bool:
    """Whether we have a controlling terminal and heed its signals, which nohup and a script's `&` do not."""
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return signal.SIG_IGN not in (signal.getsignal(signal.SIGHUP), signal.getsignal(signal.SIGINT))
