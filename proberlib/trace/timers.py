"""Makes the timers of workers come due now, by taking one amount off every key in each one's timer tree.

All the workers are stopped and continued together. On a busy machine, each wait for a worker lasts until it is given a
core, and these waits then overlap.
"""

from __future__ import annotations

import os
import signal
import struct
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial

from proberlib.probe import procfs
from proberlib.probe.memory import Memory, Unreadable
from proberlib.probe.readers.timers import timer_nodes
from proberlib.waiting import wait_until

_POLL_SECONDS = 0.0001

ChooseKey = Callable[[list[int]], int]
"""From the times at which a worker's timers are due, the one up to which they are to run."""


class TimerTree:
    """The timers of a worker that we started. Raises PermissionError or Unreadable if its memory cannot be changed.

    Its methods raise procfs.Gone.
    """

    def __init__(self, pid: int) -> None:
        self.pid = pid
        with ExitStack() as opened:
            self._memory = opened.enter_context(closing(Memory(pid)))
            self._writer = opened.enter_context(open(f"/proc/{pid}/mem", "r+b", buffering=0))
            self._now = self._memory.nginx["ngx_current_msec"]
            self._opened = opened.pop_all()

    def is_surely_empty(self) -> bool:
        """A worker that has just woken may be changing its tree."""
        with suppress(Unreadable):
            return not timer_nodes(self._memory) and procfs.are_at_rest([self.pid])
        return False

    def bring_forward(self, choose: ChooseKey) -> int:
        """Return how many timers are pending. The worker must be stopped between two events."""
        keys = {node: self._memory.word(node) for node in timer_nodes(self._memory)}
        # The same amount for all keeps the order of the tree.
        amount = max(0, choose(list(keys.values()) or [0]) - self._memory.word(self._now))
        for node, key in keys.items():
            os.pwrite(self._writer.fileno(), struct.pack("Q", (key - amount) % 2**64), node)
        return len(keys)

    def close(self) -> None:
        self._opened.close()


def run_timers(trees: Sequence[TimerTree], choose: ChooseKey, timeout: float) -> int:
    """Return how many timers were pending, once the workers have run them. Raises TimeoutError.

    A worker that has died is passed over, since the trial learns of it from the log.
    """
    _await_rest(trees, timeout)
    to_do = []
    for tree in trees:
        with suppress(procfs.Gone):
            if not tree.is_surely_empty():
                to_do.append(tree)
    pending = 0

    def have_all_run() -> bool:
        nonlocal pending
        stopped = list(to_do)
        try:
            _signal(stopped, signal.SIGSTOP)
            for tree in stopped:
                try:
                    if not _stops_between_events(tree.pid, timeout):
                        continue
                    pending += tree.bring_forward(choose)
                except procfs.Gone:
                    pass
                to_do.remove(tree)
        finally:
            # This ends a worker's wait, and it then runs what is due. One that was stopped at work may hold a lock
            # that the others need, so all go on before any is waited for.
            _signal(stopped, signal.SIGCONT)
        _await_rest(stopped, timeout)
        return not to_do

    if not wait_until(have_all_run, timeout, _POLL_SECONDS):
        raise TimeoutError(f"worker {to_do[0].pid} could not be stopped between two events")
    return pending


def _stops_between_events(pid: int, timeout: float) -> bool:
    return wait_until(lambda: procfs.state_of(pid) in b"Tt", timeout, _POLL_SECONDS) and procfs.is_in_event_wait(pid)


def _await_rest(trees: Sequence[TimerTree], timeout: float) -> None:
    for tree in trees:
        with suppress(procfs.Gone):
            if not wait_until(partial(procfs.are_at_rest, [tree.pid]), timeout, _POLL_SECONDS):
                raise TimeoutError(f"worker {tree.pid} does not return to its event loop")


def _signal(trees: Sequence[TimerTree], signum: int) -> None:
    for tree in trees:
        with suppress(ProcessLookupError):
            os.kill(tree.pid, signum)
