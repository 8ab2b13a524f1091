"""Waiting for a master's old cycle to be gone."""

from __future__ import annotations

import os

from proberlib.errors import CheckFailed, ProberError, UsageError
from proberlib.probe import procfs
from proberlib.waiting import wait_until

# A master starts one cycle's processes together, and the next cycle's at least 100 ms later.
_SAME_CYCLE_SECONDS = 0.05


class CannotObserve(ProberError):
    """/proc does not show the master's children."""


def require_pid(pid: int) -> None:
    # kill() takes 0 and negative numbers for whole groups, and 1 is init.
    if not 2 <= pid < 2**31:
        raise UsageError(f"refusing pid {pid}: it must be 2 or more")


def wait_drained(master: int, workers: int, timeout: float) -> None:
    """Wait until `master` is idle with exactly `workers` children, none retiring. Cache helpers may be left out."""
    require_pid(master)
    obstacle: str | None = None

    def drained() -> bool:
        nonlocal obstacle
        obstacle = _obstacle(master, workers)
        return obstacle is None

    try:
        if not wait_until(drained, timeout):
            raise CheckFailed(f"not drained after {timeout:g} s: {obstacle}")
    except (procfs.Gone, PermissionError):
        if _is_hidden(master):
            raise CannotObserve(f"/proc does not show process {master}") from None
        raise CheckFailed(f"the master (pid {master}) is not running") from None


def _is_hidden(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return not os.access(f"/proc/{pid}/status", os.R_OK)


def _obstacle(master: int, workers: int) -> str | None:
    before = procfs.status(master)
    if not before.awaits_signals:
        return "the master is busy or has a signal pending"
    children = procfs.children(master)
    try:
        started = {pid: procfs.start_time(pid) for pid in children}
        # Read the states first. An old worker changes its title before it sleeps again, so the title read after is new.
        states = {pid: procfs.status(pid).state for pid in children}
        roles = {pid: procfs.role_by_title(pid) for pid in children}
    except procfs.Gone:
        return "a child is just exiting"

    for pid in children:
        if roles[pid] == "retiring":
            return f"worker {pid} is still shutting down"
    helpers = list(roles.values()).count("helper")
    if not len(children) - helpers <= workers <= len(children):
        of_which = f", {helpers} of them cache helpers" if helpers else ""
        return f"the master has {len(children)} children{of_which}, want {workers}"
    for pid in children:
        if states[pid] != "S" and started[pid] < max(started.values()) - _SAME_CYCLE_SECONDS:
            return f"process {pid} may not have read its order to quit yet"
    if procfs.status(master) != before:
        return "the master is busy"
    return None
