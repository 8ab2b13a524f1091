"""Shares a watch's CPU time among its jobs, so that a worker of any size costs the same.

A job is one piece of reading, such as the walk of one worker's heap. It never takes longer than its allowance: at each
read of memory it passes a checkpoint, and is given up there once the allowance is spent. Its next attempt is then
allowed three times as much.

A quick job runs at every look. A slow one must first save up its allowance, from an income that all slow jobs share
equally, and so runs the more seldom the more it costs. While it runs, the looks go on from within its checkpoints.
That needs no thread, which could not be stopped, and no other process, which Yama would keep from reading.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable

from proberlib.probe.checkpoints import at_each_checkpoint

# In seconds of CPU. No job is allowed less, and one that needs no more is quick.
QUICK = 0.02
_AFTER_A_FAILURE, _AFTER_A_SUCCESS = 3, 1.5
# Asking for our CPU time is a system call, which would cost as much as the read beside it.
_BETWEEN_CHECKS = 0.001


class _Spent(Exception):
    pass


class TimedJob:
    def __init__(self, work: Callable[[], object]) -> None:
        self.work = work
        self.allowance = QUICK
        self.savings = 0.0
        self.cost = 0.0
        """Of its last attempt. If that was given up, the whole job costs more."""
        self.was_given_up = False

    @property
    def is_quick(self) -> bool:
        return self.allowance <= QUICK

    @property
    def has_saved_enough(self) -> bool:
        return self.savings >= self.allowance

    def run(self, meanwhile: Callable[[], object] | None = None) -> None:
        """`meanwhile` is called about every millisecond. The time that it takes is not the job's."""
        # A slow job pays in advance, so that it goes on saving while it runs, which on a crowded machine is for long.
        advance = 0 if self.is_quick else self.allowance
        self.savings -= advance
        is_done, self.cost = attempt(self.work, self.allowance, meanwhile)
        self.was_given_up = not is_done
        if advance:
            self.savings += advance - self.cost
        if is_done:
            self.allowance = max(QUICK, _AFTER_A_SUCCESS * self.cost)
        else:
            self.allowance *= _AFTER_A_FAILURE


def attempt(
    work: Callable[[], object], allowance: float, meanwhile: Callable[[], object] | None = None
) -> tuple[bool, float]:
    """Whether the work was done within that many seconds of CPU, and how many it took."""
    began, next_check = time.thread_time(), 0.0

    def check() -> None:
        nonlocal began, next_check
        if time.monotonic() < next_check:
            return
        paused_at = time.thread_time()
        if paused_at - began > allowance:
            raise _Spent
        if meanwhile:
            with at_each_checkpoint(None):
                meanwhile()
            began += time.thread_time() - paused_at
        next_check = time.monotonic() + _BETWEEN_CHECKS

    try:
        with at_each_checkpoint(check):
            work()
    except _Spent:
        return False, time.thread_time() - began
    return True, time.thread_time() - began


def share_out(income: float, jobs: Iterable[TimedJob]) -> float:
    """Give each job an equal part, but no more than it lacks. Returns what is left over."""
    by_need = sorted(jobs, key=lambda job: job.allowance - job.savings)
    for done, job in enumerate(by_need):
        part = income / (len(by_need) - done)
        if part >= job.allowance - job.savings:
            income -= job.allowance - job.savings
            job.savings = job.allowance
        else:
            income -= part
            job.savings += part
    return income
