"""Takes the checksums of a large heap's windows on several cores, before the walk asks for them.

Most of a reading is the kernel's copying. Where a window starts is known only once the one before it has been walked,
so the windows that are read ahead are those of the process's last reading. A wrong guess costs only time.
"""

from __future__ import annotations

import os
from collections.abc import Sequence

from xxhash import xxh3_64_intdigest

from proberlib.probe import checkpoints
from proberlib.probe.memory import Memory
from proberlib.probe.spans import Span

# Fewer are read in less time than the threads would save.
_FEWEST_WINDOWS = 128
_MOST_THREADS = 4
_MOST_PROCESSES = 256

_last_windows: dict[int, Sequence[Span]] = {}


def expect(pid: int, windows: Sequence[Span]) -> None:
    """These are likely to be read again in the next reading of that process."""
    if len(_last_windows) >= _MOST_PROCESSES:
        _last_windows.clear()
    _last_windows[pid] = windows if len(windows) >= _FEWEST_WINDOWS else ()


def checksums(memory: Memory) -> dict[Span, int]:
    """Of the expected windows, as they are now. Empty if it would not pay."""
    windows = _last_windows.get(memory.pid)
    # A caller that keeps control at the checkpoints, as a watch does, has promised to take little of one core.
    if not windows or checkpoints.are_in_use():
        return {}
    threads = min(len(os.sched_getaffinity(0)), _MOST_THREADS)
    if threads == 1:
        return {}
    from concurrent.futures import ThreadPoolExecutor

    def of_part(number: int) -> dict[Span, int]:
        return {span: xxh3_64_intdigest(memory.read_up_to(span.start, span.size)) for span in windows[number::threads]}

    found: dict[Span, int] = {}
    with ThreadPoolExecutor(threads) as pool:
        for part in pool.map(of_part, range(threads)):
            found.update(part)
    return found
