"""Repeats runs while every core is busy."""

import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import psutil

from proberlib.process.supervisor import Supervisor

T = TypeVar("T")
CORES = len(os.sched_getaffinity(0))


def count_under_load(attempt: Callable[[T], str | None], cases: Sequence[T], *, spinners: int) -> tuple[int, str]:
    """Two attempts a core at a time. One that went wrong returns its output. Gives the successes and the load."""
    with Supervisor() as supervisor, ThreadPoolExecutor(2 * CORES) as pool:
        for _ in range(spinners):
            supervisor.start(["sh", "-c", "while :; do :; done"], phase="load")
        psutil.cpu_percent()
        good = 0
        for case, problem in zip(cases, pool.map(attempt, cases), strict=True):
            good += problem is None
            if problem is not None:
                print(f"{case}:\n{problem}", file=sys.stderr, flush=True)
        return good, f"cores {psutil.cpu_percent():.0f}% busy"
