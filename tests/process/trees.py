"""Process trees that are hard to sweep, and allocators. All of them end by themselves sooner or later."""

import shlex
import sys
from pathlib import Path

from proberlib.waiting import wait_until

MIB = 1 << 20

# Each runs under bash in a folder of its own, and has added its pids to ./pids by the time it exits.
_PREAMBLE = "ready() { until [ -s pids ]; do :; done; }; "
_SLEEPER = "sh -c 'echo $$ >>pids; exec sleep 60'"
_DEAF = "trap '' TERM; "
# name: (script, the signal that ends what it leaves)
LEFTOVERS = {
    "background child": ("sleep 60 & echo $! >>pids", "SIGTERM"),
    "child that ignores SIGTERM": (_DEAF + "sleep 60 & echo $! >>pids", "SIGKILL"),
    "grandchild that ignores SIGTERM": (f"( ({_DEAF}exec {_SLEEPER}) & wait ) & ready", "SIGKILL"),
    "stopped child": (f"{_SLEEPER} & ready; kill -STOP $!", "SIGTERM"),
    "setsid": (f"setsid {_SLEEPER} & ready", "SIGTERM"),
    "double fork": (f"( ({_SLEEPER} &) & ); ready", "SIGTERM"),
    "setsid env -i": (f"(setsid env -i {_SLEEPER} &); ready", "SIGTERM"),
    "grandchild that holds stdout": (f"( {_SLEEPER} 3>&1 & wait ) & ready", "SIGTERM"),
    "parent that keeps forking": (
        _DEAF + "(for _ in {1..2000}; do sleep 60 & echo $! >>pids; sleep 0.005; done) & ready",
        "SIGKILL",
    ),
}


def bash(script):
    return ["bash", "-c", _PREAMBLE + script]


def python(code):
    return [sys.executable, "-I", "-S", "-c", code]


def allocator(mib=1024, hold_s=0):
    return python(f"import time; kept = [b'x' * {MIB} for _ in range({mib})]; time.sleep({hold_s})")


def allocators(count, mib):
    """A shell that exits 0 whatever becomes of them."""
    return bash(f"{shlex.join(allocator(mib, hold_s=30))} & " * count + "wait")


def recorded(folder):
    """The pids in the folder's file, once there are any."""
    file = Path(folder, "pids")
    pids = wait_until(lambda: file.exists() and [int(word) for word in file.read_text().split()], 60)
    assert pids, "the command recorded no pid"
    return pids


def existing(pids):
    """Zombies count: a driver's `kill -0` cannot tell them from the living."""
    return [pid for pid in map(int, pids) if Path(f"/proc/{pid}").exists()]


def all_end(pids, seconds=30):
    return wait_until(lambda: not existing(pids), seconds)
