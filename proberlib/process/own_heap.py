"""Tunes malloc in this process. The programs that it starts are not affected."""

from __future__ import annotations

import ctypes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# The most that glibc allows for the second of those.
_LARGEST_REUSED_BLOCK = 32 << 20


def reuse_freed_memory() -> None:
    """Each reading of a large heap takes and frees the same large arrays.

    glibc would hand them back to the kernel each time, and the page faults would be a fifth of the reading's time.
    """
    # Only glibc has this.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_REUSED_BLOCK)
        mallopt(_M_TRIM_THRESHOLD, 4 * _LARGEST_REUSED_BLOCK)
