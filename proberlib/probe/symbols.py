"""Symbols of an ELF file. nginx exports its globals for modules, so even a stripped binary has them."""

from __future__ import annotations

import os
from bisect import bisect_right
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from operator import itemgetter
from typing import TypeVar

from proberlib.probe.elf import BadElf, open_elf

T = TypeVar("T")

_VARIABLE, _FUNCTION = 1, 2


def cached_per_build(read: Callable[[str], T]) -> Callable[[str], T]:
    """Cache what `read` makes of a file, until that file is rebuilt."""
    cached = lru_cache(maxsize=64)(lambda path, _version: read(path))
    return lambda path: cached(path, _version(path))


def _version(path: str) -> tuple[int, int, int]:
    stat = os.stat(path)
    return stat.st_dev, stat.st_ino, stat.st_mtime_ns


_exports: dict[tuple[int, int, int], dict[str, int]] = {}


def exported(path: str, names: tuple[str, ...]) -> dict[str, int]:
    """The distance of each exported name from the file's lowest mapping. Absent names are left out."""
    # One file has many paths, such as the `exe` of each process.
    version = _version(path)
    if version not in _exports:
        _exports[version] = _all_exported(path)
    offsets = _exports[version]
    return {name: offsets[name] for name in names if name in offsets}


def _all_exported(path: str) -> dict[str, int]:
    offsets: dict[str, int] = {}
    with suppress(BadElf), open_elf(path) as elf:
        first = elf.first_address
        for name, address, _ in elf.defined_symbols(".dynsym"):
            offsets.setdefault(name, address - first)
    return offsets


def function_at(path: str, offset: int) -> str | None:
    """The function whose code holds `offset`. A static one has no name in a stripped file."""
    return _name_at(path, _FUNCTION, offset)


def variable_at(path: str, offset: int) -> str | None:
    """The global or static variable that holds `offset`."""
    return _name_at(path, _VARIABLE, offset)


def _name_at(path: str, kind: int, offset: int) -> str | None:
    try:
        of_kind = _SYMBOLS[kind](path)
    except OSError:
        return None
    index = bisect_right(of_kind, offset, key=itemgetter(0)) - 1
    if index < 0:
        return None
    _, end, name = of_kind[index]
    return name if offset < end else None


def _symbols(path: str, kind: int) -> list[tuple[int, int, str]]:
    """The start, end and name of each of that kind, in order."""
    with open_elf(path) as elf:
        first = elf.first_address
        defined = elf.defined_symbols(".symtab" if ".symtab" in elf.sections else ".dynsym", kind)
        found = [(address - first, address - first + max(size, 1), name) for name, address, size in defined]
    # Of several names for one thing, the shortest is the one that callers write. It must sort last.
    return sorted(found, key=lambda symbol: (symbol[0], -len(symbol[2])))


_SYMBOLS = {kind: cached_per_build(partial(_symbols, kind=kind)) for kind in (_VARIABLE, _FUNCTION)}
