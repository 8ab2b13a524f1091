"""A runaway is stopped early, a bounded run costs little, and nothing outlives one."""

import itertools
import statistics
import subprocess
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from proberlib import run_bounded
from proberlib.process.limits import Limits
from proberlib.process.supervisor import Supervisor
from tests.process.trees import LEFTOVERS, MIB, allocator, allocators, bash, existing, recorded

from .figure import Figure
from .timing import seconds

LIMIT = 256 * MIB
MIXED_RUNS = 200


def _time_to_stop() -> Figure:
    runs = []
    times = [seconds(lambda: runs.append(run_bounded(allocator(), max_memory=LIMIT, timeout=60))) for _ in range(7)]
    stopped = all(run.out_of_memory or "MemoryError" in run.stderr for run in runs)
    return Figure(
        "an allocator under 256M and a 60 s timeout ends after",
        f"{statistics.median(times):.2f} s, at worst {max(times):.2f} s ({runs[0].memory.mechanism})",
        "under 1 s",
        stopped and max(times) < 1,
    )


def _overshoot(what: str, argv: list[str]) -> Figure:
    runs = [run_bounded(argv, max_memory=LIMIT, memory_mechanism="watchdog", timeout=60) for _ in range(7)]
    over = [run.memory.peak / LIMIT - 1 for run in runs]
    return Figure(
        f"watchdog overshoot of 256M, {what}",
        f"{statistics.median(over):.1%}, at worst {max(over):.1%}",
        "at most 25%",
        all(run.out_of_memory for run in runs) and max(over) <= 0.25,
    )


def _overhead() -> Figure:
    # In pairs, so that the machine's load weighs on both alike.
    pairs = [(seconds(lambda: run_bounded(["true"])), seconds(lambda: subprocess.run(["true"]))) for _ in range(40)]
    added = statistics.median(ours - plain for ours, plain in pairs)
    return Figure(
        '`run_bounded(["true"])` adds to `subprocess.run`', f"{added * 1000:.0f} ms", "at most 50 ms", added <= 0.05
    )


def _left_by(script: str, ending: str) -> tuple[int, int]:
    """How many pids the run recorded, and how many of them outlived it."""
    with tempfile.TemporaryDirectory() as folder:
        with Supervisor(Limits(timeout=0.5 if ending == "timeout" else 60, grace=0.1)) as supervisor:
            job = supervisor.start(bash(script + "; sleep 60" * (ending != "exit")), phase="bench", cwd=folder)
            if ending == "abort":
                recorded(folder)
                supervisor.abort()
            job.wait()
        pids = recorded(folder)
        return len(pids), len(existing(pids))


def _survivors() -> Figure:
    cases = itertools.product((script for script, _ in LEFTOVERS.values()), ("exit", "timeout", "abort"))
    with ThreadPoolExecutor(3) as pool:
        counts = list(pool.map(lambda case: _left_by(*case), itertools.islice(itertools.cycle(cases), MIXED_RUNS)))
    started, survived = map(sum, zip(*counts, strict=True))
    return Figure(f"survivors of {MIXED_RUNS} mixed runs, 3 at a time", f"{survived} of {started}", "0", not survived)


def figures() -> Iterator[Figure]:
    yield _time_to_stop()
    yield _overshoot("one allocator", allocator())
    yield _overshoot("eight allocators", allocators(8, 120))
    yield _overhead()
    yield _survivors()
