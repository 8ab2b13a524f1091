"""Where each program, library and module keeps its global and static variables, and what they are called."""

from __future__ import annotations

import os
import re
import struct
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from proberlib.probe import symbols
from proberlib.probe.memory import PAGE_SIZE, Memory
from proberlib.probe.spans import Span
from proberlib.trace import cxx_names
from proberlib.trace.dwarf import debug_file

_ELF_HEADER = struct.Struct("<4s28xQ16xH")  # its mark, and the place and count of the segments
_SEGMENT = struct.Struct("<II8xQ16xQ8x")  # type, flags, address, size
_LOADED, _WRITABLE = 1, 2


class Variables(NamedTuple):
    path: str
    span: Span


def file_name(path: str) -> str:
    return os.path.basename(path).removesuffix(" (deleted)")


# Several steps of one account ask for them.
@lru_cache(maxsize=1)
def static_variables(memory: Memory) -> Sequence[Variables]:
    """Each file's own headers tell their end. The kernel may have joined their mapping with the next one."""
    found = []
    for path in {mapping.path for mapping in memory.mappings if mapping.permissions == "rw-p"}:
        if path in memory.file_starts and not path.startswith("/dev/"):
            found += [Variables(path, span) for span in _writable_segments(memory, memory.file_starts[path])]
    return sorted(found)


def _writable_segments(memory: Memory, start: int) -> list[Span]:
    head = memory.read_up_to(start, PAGE_SIZE).ljust(PAGE_SIZE, b"\0")
    mark, offset, count = _ELF_HEADER.unpack_from(head)
    if mark != b"\x7fELF" or offset + count * _SEGMENT.size > PAGE_SIZE:
        return []
    segments = [one for one in _SEGMENT.iter_unpack(head[offset : offset + count * _SEGMENT.size]) if one[0] == _LOADED]
    spans = []
    for _, flags, address, size in segments:
        if flags & _WRITABLE:
            first = start + address - segments[0][2] // PAGE_SIZE * PAGE_SIZE
            spans.append(Span(first - first % PAGE_SIZE, first + size + -(first + size) % PAGE_SIZE))
    return spans


def variables_in_words(memory: Memory, path: str, addresses: Sequence[int]) -> Iterator[str]:
    """Such as "foo_cache in ngx_http_foo_module.so". A stripped file keeps no names of its static variables."""
    if not addresses:
        return
    binary, start = memory.executable
    file = binary if start == memory.file_starts[path] else memory.path_to(path)
    with_names = debug_file(file) if memory.is_same_build(path, file) else None
    for address in addresses:
        name = symbols.variable_at(with_names, address - memory.file_starts[path]) if with_names else None
        if name:
            # The compiler numbers the static variables of functions, and the linker adds versions.
            yield f"{cxx_names.readable(re.sub(r'[.@].*', '', name))} in {file_name(path)}"
        else:
            yield f"a static variable in {file_name(path)}"
