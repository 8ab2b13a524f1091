"""Takes the checksums of a large heap's windows on several cores, before the walk asks for them.

Most of a reading is the kernel's copying. Where a window starts is known only once the one before it has been walked,
so the windows that are read ahead are those of the process's last reading. In its first reading, each core walks a
part of the heap from what looks like a chunk. A wrong guess costs only time.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import TypeVar

from xxhash import xxh3_64_intdigest

from proberlib.probe import checkpoints
from proberlib.probe.memory import Memory
from proberlib.probe.spans import Span

# Fewer are read in less time than the threads would save.
_FEWEST_WINDOWS = 128
_FEWEST_BYTES = 32 << 20
_MOST_THREADS = 4
_MOST_PROCESSES = 256

T = TypeVar("T")

_last_windows: dict[int, Sequence[Span]] = {}


def expect(pid: int, windows: Sequence[Span]) -> None:
    """These are likely to be read again in the next reading of that process."""
    if len(_last_windows) >= _MOST_PROCESSES:
        _last_windows.clear()
    _last_windows[pid] = windows if len(windows) >= _FEWEST_WINDOWS else ()


def has_read(pid: int) -> bool:
    return pid in _last_windows


def checksums(memory: Memory) -> dict[Span, int]:
    """Of the expected windows, as they are now. Empty if it would not pay."""
    windows = _last_windows.get(memory.pid)
    if not windows or _threads() == 1:
        return {}
    return checksums_of(memory, windows)


def checksums_of(memory: Memory, windows: Sequence[Span]) -> dict[Span, int]:
    def of_some(spans: Sequence[Span]) -> dict[Span, int]:
        return {span: xxh3_64_intdigest(memory.read_up_to(span.start, span.size)) for span in spans}

    if (threads := _threads()) == 1:
        return of_some(windows)
    return _gathered(of_some, [windows[number::threads] for number in range(threads)])


def in_parts(rest: Span, walk: Callable[[Span], dict[Span, int]]) -> dict[Span, int]:
    """The checksums that `walk` gives for equal parts of the rest of a heap. Empty if it would not pay."""
    if rest.size < _FEWEST_BYTES or (threads := _threads()) == 1:
        return {}
    borders = [rest.start + rest.size * number // threads for number in range(threads + 1)]
    return _gathered(walk, [Span(start, end) for start, end in pairwise(borders)])


def _threads() -> int:
    # A caller that keeps control at the checkpoints, as a watch does, has promised to take little of one core.
    if checkpoints.are_in_use():
        return 1
    return min(len(os.sched_getaffinity(0)), _MOST_THREADS)


def _gathered(work: Callable[[T], dict[Span, int]], parts: Sequence[T]) -> dict[Span, int]:
    from concurrent.futures import ThreadPoolExecutor

    found: dict[Span, int] = {}
    with ThreadPoolExecutor(len(parts)) as pool:
        for some in pool.map(work, parts):
            found.update(some)
    return found
