"""Finds an nginx that somebody else started, and takes snapshots of it."""

from __future__ import annotations

import os
from pathlib import Path

from proberlib.errors import ProberError, UsageError
from proberlib.probe import procfs
from proberlib.probe.link import RunnerLink
from proberlib.probe.outside import SETTLE_SECONDS, OutsideReader, is_nginx, master_of
from proberlib.probe.sections import denial
from proberlib.probe.snapshot import Snapshot
from proberlib.settings import Settings
from proberlib.text import read_up_to

Pid = int | str | os.PathLike[str]


def pid_from(given: Pid) -> int:
    """A number, or the path of a pid file."""
    text = str(given)
    if not text.lstrip("-").isdecimal():
        if not os.path.exists(text):
            raise UsageError(f"PID must be a whole number or a pid file, not {text!r}")
        text = read_up_to(Path(text), 1 << 20).decode(errors="replace").strip()
        if not text.isdecimal():
            raise UsageError(f"{given} holds no pid; is nginx running?")
    # Inside its own container, nginx may be process 1.
    lowest = 1 if text == "1" and procfs.role_by_title(1) else 2
    if len(text) > 10 or not lowest <= int(text) < 2**31:
        raise UsageError(
            f"refusing pid {text[:40]}: it must be 2 or more, and for a container the one that the host sees"
        )
    return int(text)


def find_master(pid: int) -> int:
    try:
        if not is_nginx(pid):
            raise ProberError(f"process {pid} is not an nginx")
        return master_of(pid)
    except procfs.Gone:
        raise ProberError(f"there is no process {pid}") from None
    except PermissionError:
        raise ProberError(denial(pid)) from None


def snapshot(pid: Pid) -> Snapshot:
    """Every gauge of a running nginx, which is not disturbed. `pid` is the master's, a worker's, or a pid file."""
    number = pid_from(pid)
    master, settings = find_master(number), Settings.from_environment()
    # Inside a driver the runner reads for us: it may under Yama, and it has counted the reloads.
    source = RunnerLink.of(settings) or OutsideReader(lambda: master, SETTLE_SECONDS * settings.scale)
    return source.snapshot(worker=number)
