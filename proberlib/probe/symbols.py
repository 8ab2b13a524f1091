"""Symbols of an ELF file. nginx exports its globals for modules, so even a stripped binary has them."""

from __future__ import annotations

import os
import struct
from bisect import bisect_right
from collections.abc import Callable
from functools import lru_cache
from operator import itemgetter
from typing import TypeVar

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile
from elftools.elf.hash import ELFHashSection, GNUHashSection
from elftools.elf.sections import SymbolTableSection

T = TypeVar("T")

_VARIABLE, _FUNCTION = 1, 2


def first_address(elf: ELFFile) -> int:
    """Where the file expects its lowest mapping: 0 unless it is an executable with a fixed address."""
    lowest = int(min(segment["p_vaddr"] for segment in elf.iter_segments("PT_LOAD")))
    return lowest - lowest % os.sysconf("SC_PAGE_SIZE")


def cached_per_build(read: Callable[[str], T]) -> Callable[[str], T]:
    """Cache what `read` makes of a file, until that file is rebuilt."""
    cached = lru_cache(maxsize=64)(lambda path, _version: read(path))
    return lambda path: cached(path, _version(path))


def _version(path: str) -> tuple[int, int, int]:
    stat = os.stat(path)
    return stat.st_dev, stat.st_ino, stat.st_mtime_ns


_exports: dict[tuple[object, ...], dict[str, int]] = {}


def exported(path: str, names: tuple[str, ...]) -> dict[str, int]:
    """The distance of each exported name from the file's lowest mapping. Absent names are left out."""
    key = (_version(path), names)
    if key not in _exports:
        try:
            _exports[key] = _look_up(path, names)
        except ELFError:
            _exports[key] = {}
    return _exports[key]


def _look_up(path: str, names: tuple[str, ...]) -> dict[str, int]:
    with open(path, "rb") as file:
        elf = ELFFile(file)
        table = elf.get_section_by_name(".gnu.hash") or elf.get_section_by_name(".hash")
        if elf.elfclass != 64 or not isinstance(table, GNUHashSection | ELFHashSection):
            return {}
        first = first_address(elf)
        symbols = {name: table.get_symbol(name) for name in names}
        return {name: s["st_value"] - first for name, s in symbols.items() if s and s["st_shndx"] != "SHN_UNDEF"}


def function_at(path: str, offset: int) -> str | None:
    """The function whose code holds `offset`. A static one has no name in a stripped file."""
    return _name_at(path, _FUNCTION, offset)


def variable_at(path: str, offset: int) -> str | None:
    """The global or static variable that holds `offset`."""
    return _name_at(path, _VARIABLE, offset)


def _name_at(path: str, kind: int, offset: int) -> str | None:
    try:
        of_kind = _symbols(path)[kind]
    except (OSError, ELFError):
        return None
    index = bisect_right(of_kind, offset, key=itemgetter(0)) - 1
    if index < 0:
        return None
    _, end, name = of_kind[index]
    return name.decode(errors="replace") if offset < end else None


@cached_per_build
def _symbols(path: str) -> dict[int, list[tuple[int, int, bytes]]]:
    """By kind, the start, end and name of each, in order.

    They are read in bulk, since pyelftools takes a second over a large table.
    """
    found: dict[int, list[tuple[int, int, bytes]]] = {_VARIABLE: [], _FUNCTION: []}
    with open(path, "rb") as file:
        elf = ELFFile(file)
        table = elf.get_section_by_name(".symtab") or elf.get_section_by_name(".dynsym")
        if elf.elfclass != 64 or not isinstance(table, SymbolTableSection):
            return found
        first, names = first_address(elf), table.stringtable.data()
        for name, info, _, section, value, size in struct.iter_unpack("IBBHQQ", table.data()):
            if info & 0xF in found and section:
                start = value - first
                found[info & 0xF].append((start, start + max(size, 1), names[name : names.index(b"\0", name)]))
    for of_kind in found.values():
        # Of several names for one thing, the shortest is the one that callers write. It must sort last.
        of_kind.sort(key=lambda symbol: (symbol[0], -len(symbol[2])))
    return found
