"""Makes a worker's timers come due now, by taking one amount off every key in its timer tree."""

from __future__ import annotations

import os
import signal
import struct
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

from proberlib.probe import procfs
from proberlib.probe.memory import Memory, Unreadable
from proberlib.probe.readers.timers import timer_nodes
from proberlib.waiting import wait_until

_POLL_SECONDS = 0.0001


class TimerTree:
    """The timers of a worker that we started. Raises PermissionError or Unreadable if its memory cannot be changed."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        with ExitStack() as opened:
            self._memory = opened.enter_context(closing(Memory(pid)))
            self._writer = opened.enter_context(open(f"/proc/{pid}/mem", "r+b", buffering=0))
            self._now = self._memory.nginx["ngx_current_msec"]
            self._opened = opened.pop_all()

    def run_all(self, timeout: float) -> int:
        """Return how many timers were pending, once the worker has run them. Raises TimeoutError and procfs.Gone."""
        return self._run_up_to(max, timeout)

    def run_next(self, timeout: float) -> int:
        """As `run_all`, but time moves on only as far as the first timer."""
        return self._run_up_to(min, timeout)

    def _run_up_to(self, choose: Callable[[list[int]], int], timeout: float) -> int:
        self._await_rest(timeout)
        # A worker with no timer need not be stopped. One that has just woken may be changing its tree.
        with suppress(Unreadable):
            if not timer_nodes(self._memory) and procfs.are_at_rest([self._pid]):
                return 0
        with self._held_between_events(timeout):
            keys = {node: self._memory.word(node) for node in timer_nodes(self._memory)}
            # The same amount for all keeps the order of the tree.
            amount = max(0, choose(list(keys.values()) or [0]) - self._memory.word(self._now))
            for node, key in keys.items():
                os.pwrite(self._writer.fileno(), struct.pack("Q", (key - amount) % 2**64), node)
        self._await_rest(timeout)
        return len(keys)

    @contextmanager
    def _held_between_events(self, timeout: float) -> Iterator[None]:
        """Stop the worker, so that it cannot change the tree. SIGCONT ends its wait, and it then runs what is due."""

        def is_held() -> bool:
            self._await_rest(timeout)
            self._signal(signal.SIGSTOP)
            stopped = wait_until(lambda: procfs.status(self._pid).state in "Tt", timeout, _POLL_SECONDS)
            if stopped and procfs.is_in_event_wait(self._pid):
                return True
            self._signal(signal.SIGCONT)
            return False

        if not wait_until(is_held, timeout, _POLL_SECONDS):
            raise TimeoutError(f"worker {self._pid} could not be stopped between two events")
        try:
            yield
        finally:
            self._signal(signal.SIGCONT)

    def _await_rest(self, timeout: float) -> None:
        if not wait_until(lambda: procfs.are_at_rest([self._pid]), timeout, _POLL_SECONDS):
            raise TimeoutError(f"worker {self._pid} does not return to its event loop")

    def _signal(self, signum: int) -> None:
        try:
            os.kill(self._pid, signum)
        except ProcessLookupError:
            raise procfs.Gone(self._pid) from None

    def close(self) -> None:
        self._opened.close()
