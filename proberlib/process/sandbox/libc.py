"""The calls that Python's `os` lacks. Each raises OSError."""

from __future__ import annotations

import ctypes
import os
import struct

_LIBC = ctypes.CDLL(None, use_errno=True)
_CAPABILITY_VERSION = 0x20080522


def call(function: str, *arguments: int | bytes | None, name: str = "") -> int:
    words = [ctypes.c_long(word) if isinstance(word, int) else word for word in arguments]
    # The result is read as an `int`, so of an address only the lower half is seen. That is never -1.
    result: int = getattr(_LIBC, function)(*words)
    if result == -1:
        raise OSError(ctypes.get_errno(), f"{name or function}: {os.strerror(ctypes.get_errno())}")
    return result


def address_of(data: bytes) -> int:
    return ctypes.cast(ctypes.c_char_p(data), ctypes.c_void_p).value or 0


def keep_capabilities(wanted: int) -> None:
    """Give up every capability whose bit is not set in `wanted`. Only the first 32 can be kept."""
    with open("/proc/self/status", "rb") as status:
        kept = int(status.read().partition(b"CapPrm:")[2].split()[0], 16) & wanted
    call("capset", struct.pack("Ii", _CAPABILITY_VERSION, 0), struct.pack("6I", kept, kept, 0, 0, 0, 0))
