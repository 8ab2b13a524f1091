"""Signalling nginx and waiting for the workers that follow."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress

from proberlib.errors import CheckFailed
from proberlib.probe import procfs
from proberlib.probe.document import PROBE_URI
from proberlib.probe.snapshot import NoSnapshot
from proberlib.server.drain import require_pid
from proberlib.server.error_log import LogCursor
from proberlib.server.target import Target
from proberlib.waiting import stop_if_abandoned, wait_until

RELOAD_SECONDS = 10
# An old worker needs one turn of its event loop to stop accepting. One that is stuck must not hold us up.
_HANDOVER_SECONDS = 1.0


class StillRetiring(CheckFailed):
    """An old worker has not exited."""


class NoMaster(CheckFailed):
    """With `master_process off` there is no master to start new workers."""

    def __init__(self) -> None:
        super().__init__("with `master_process off`, nginx starts no new worker on a reload")


def signal_until_answered(target: Target, signum: int, pid: int, timeout: float) -> int:
    """Signal `pid`, and return the pid of the first worker to answer that was born after the signal."""

    def through_probe() -> int | None:
        with suppress(NoSnapshot):
            return target.probe.ask()[1].pid
        return None

    def from_outside() -> int | None:
        with suppress(OSError):
            if target.get(PROBE_URI).raw:
                return _newest_worker(target)
        return None

    require_pid(pid)
    if signum == signal.SIGHUP and target.outside and pid == target.master() == _newest_worker(target):
        raise NoMaster
    try:
        first, answering = target.probe.ask()[1].pid, through_probe
    except NoSnapshot as error:
        # A conf with no probe location still answers, and our own server's workers can be seen.
        if not (target.outside and (seen := from_outside())):
            raise CheckFailed(f"no worker answers, so the signal was not sent: {error}") from None
        first, answering = seen, from_outside
    return _signal_and_wait(target, signum, pid, first, answering, timeout)


def reload(
    target: Target,
    *,
    drain: bool,
    retire_seconds: int = RELOAD_SECONDS,
    meanwhile: Callable[[], AbstractContextManager[object]] = nullcontext,
    await_master: Callable[[], object] = lambda: None,
) -> None:
    """Sends no request, so that a leak per request is not charged to the reload.

    `meanwhile` is entered before the signal, and left once the new workers have taken over. `await_master` is
    called just after the signal, and the time limit for a new worker starts when it returns.
    """
    master, timeout = target.master(), RELOAD_SECONDS * target.scale
    snapshot = target.snapshot(["pid"])
    if any(worker.pid == master for worker in snapshot.workers):
        raise NoMaster
    old = [process.pid for process in snapshot.processes if process.pid != master]
    with meanwhile():
        _signal_and_wait(target, signal.SIGHUP, master, master, lambda: _newest_worker(target), timeout, await_master)
    patience = retire_seconds * target.scale
    if drain and not wait_until(lambda: have_exited(master, old), patience):
        left = ", ".join(str(pid) for pid in old if procfs.is_alive(pid))
        raise StillRetiring(f"old worker {left} was still shutting down {patience} s after the reload")


def have_exited(master: int, workers: list[int]) -> bool:
    """Whether they are gone, and the master has taken note."""
    try:
        return not set(workers).intersection(procfs.children(master)) and procfs.status(master).awaits_signals
    except procfs.Gone:
        raise CheckFailed(f"the master (pid {master}) is not running") from None


def _newest_worker(target: Target) -> int | None:
    with suppress(NoSnapshot, procfs.Gone):
        return max((worker.pid for worker in target.snapshot(["pid"]).workers), key=procfs.start_time, default=None)
    return None


def _signal_and_wait(
    target: Target,
    signum: int,
    pid: int,
    first: int,
    answering: Callable[[], int | None],
    timeout: float,
    after_signal: Callable[[], object] = lambda: None,
) -> int:
    elders = {first, *(int(name) for name in os.listdir("/proc") if name.isdigit())}
    if signum == signal.SIGHUP:
        target.before_reload()
    log = LogCursor(target.log_path(pid))
    # To get this far can take seconds, and a driver that has given up is by now at its next step.
    stop_if_abandoned()
    try:
        os.kill(pid, signum)
    except OSError as error:
        raise CheckFailed(f"cannot signal pid {pid}: {error.strerror}") from None
    after_signal()
    deadline = time.monotonic() + timeout

    def newcomer() -> int | None:
        if signum == signal.SIGHUP and _was_rejected(pid, elders, log):
            raise CheckFailed(f"nginx rejected the reload: {log.first(level='emerg')}")
        answered = answering()
        return None if answered in elders else answered

    worker = wait_until(newcomer, timeout)
    if not worker:
        message = f"no new worker answered within {timeout:g} s"
        if refusal := log.first(level="emerg"):
            message += f": {refusal}"
        raise CheckFailed(message)
    if signum == signal.SIGHUP:
        # For 100 ms old and new workers both accept, and the caller's next request must not reach an old one.
        patience = min(deadline - time.monotonic(), _HANDOVER_SECONDS * target.scale)
        wait_until(lambda: _handed_over(pid, elders), patience)
    return worker


def _was_rejected(master: int, elders: set[int], log: LogCursor) -> bool:
    try:
        return (
            bool(log.first(level="emerg"))
            and procfs.status(master).awaits_signals
            and elders >= {*procfs.children(master)}
        )
    except (procfs.Gone, PermissionError):
        return False


def _handed_over(master: int, elders: set[int]) -> bool:
    try:
        if not procfs.status(master).awaits_signals:
            return False
        old = elders.intersection(procfs.children(master))
    except (procfs.Gone, PermissionError):
        return True
    return not any(map(_may_accept, old))


def _may_accept(pid: int) -> bool:
    with suppress(procfs.Gone):
        role = procfs.role_by_title(pid)
        # A worker changes its title just before it closes its listeners, and sleeps only after.
        return role == "worker" or (role in ("retiring", None) and procfs.status(pid).state != "S")
    return False
