"""How many freed blocks glibc's malloc may keep for a thread. They look live to a walk of the heap.

Its fast bins do not count, since they empty at every large malloc, which each request makes.
"""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import NamedTuple

from proberlib.probe.allocators import glibc
from proberlib.probe.memory import Memory

_SIZES = range(32, 32 + 16 * 64, 16)
_BANNER = re.compile(rb"GNU C Library .* version (\d+)\.(\d+)")
_TUNABLE = re.compile(r"glibc\.malloc\.tcache_count=(\d+)")


class CachedChunks(NamedTuple):
    blocks: int
    bytes: int


def most_cached(memory: Memory) -> CachedChunks:
    library = b""
    if memory.glibc and os.path.isfile(path := memory.path_to(memory.glibc)):
        library = Path(path).read_bytes()
    return most_cached_by(library, glibc.tunables_of(memory))


def most_cached_by(library: bytes, tunables: str) -> CachedChunks:
    """From the bytes of libc's file, and the value of GLIBC_TUNABLES. A libc of unknown age counts as a new one."""
    of_each_size = 16
    if (banner := _BANNER.search(library)) and (int(banner[1]), int(banner[2])) < (2, 43):
        of_each_size = 7
    # A lower count leaves the margin as it is, since that also covers what a worker sets up late.
    of_each_size = max([of_each_size, *map(int, _TUNABLE.findall(tunables))])
    return CachedChunks(of_each_size * len(_SIZES), of_each_size * sum(_SIZES))
