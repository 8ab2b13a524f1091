"""Symbols of an ELF file. nginx exports its globals for modules, so even a stripped binary has them."""

from __future__ import annotations

import os
from functools import lru_cache

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile
from elftools.elf.hash import ELFHashSection, GNUHashSection
from elftools.elf.sections import SymbolTableSection


def _first_address(elf: ELFFile) -> int:
    """Where the file expects its lowest mapping: 0 unless it is an executable with a fixed address."""
    return int(min(segment["p_vaddr"] - segment["p_offset"] for segment in elf.iter_segments("PT_LOAD")))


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
        first = _first_address(elf)
        symbols = {name: table.get_symbol(name) for name in names}
        return {name: s["st_value"] - first for name, s in symbols.items() if s and s["st_shndx"] != "SHN_UNDEF"}


def function_at(path: str, offset: int) -> str | None:
    """The function that starts at `offset`. A static one has no name in a stripped file."""
    try:
        return _functions(path, _version(path)).get(offset)
    except (OSError, ELFError):
        return None


@lru_cache(maxsize=16)
def _functions(path: str, _: object) -> dict[int, str]:
    with open(path, "rb") as file:
        elf = ELFFile(file)
        table = elf.get_section_by_name(".symtab") or elf.get_section_by_name(".dynsym")
        if not isinstance(table, SymbolTableSection):
            return {}
        first = _first_address(elf)
        return {s["st_value"] - first: s.name for s in table.iter_symbols() if s["st_info"]["type"] == "STT_FUNC"}
