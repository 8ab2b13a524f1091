"""Brings the timers of a server's workers forward, so that nobody has to wait for them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress

from proberlib.hunting.operations.base import DoesNotApply
from proberlib.probe import procfs
from proberlib.probe.memory import Unreadable
from proberlib.trace.timers import TimerTree


class WorkerTimers:
    """Raises DoesNotApply if they cannot be moved."""

    def __init__(self, workers: Sequence[int], timeout: float) -> None:
        self._timeout = timeout
        with ExitStack() as opened:
            try:
                self._trees = [opened.enter_context(closing(TimerTree(pid))) for pid in workers]
            except (PermissionError, Unreadable) as error:
                raise DoesNotApply(f"the workers' timers cannot be moved: {error}") from None
            self._opened = opened.pop_all()

    def run_all(self) -> int:
        """Return how many were pending."""
        return self._run(TimerTree.run_all)

    def run_next(self) -> int:
        """Only the one that is due first in each worker. Return how many were pending."""
        return self._run(TimerTree.run_next)

    def _run(self, run: Callable[[TimerTree, float], int]) -> int:
        pending = 0
        for tree in self._trees:
            # The trial learns of a dead worker from the log.
            with suppress(procfs.Gone):
                pending += run(tree, self._timeout)
        return pending

    def close(self) -> None:
        self._opened.close()
