"""The source line of an instruction, and the inlined functions that it is part of."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from proberlib.probe import symbols
from proberlib.probe.elf import open_elf
from proberlib.trace.dwarf import BAD_DWARF, dwarf_of
from proberlib.trace.dwarf_entries import Attribute, DwarfEntry, DwarfUnit, Tag
from proberlib.trace.dwarf_index import UnitIndex
from proberlib.trace.dwarf_line_table import line_table_of

_WITH_CODE = frozenset({Tag.FUNCTION, Tag.INLINED_FUNCTION, Tag.LEXICAL_BLOCK})
_SCOPES = _WITH_CODE | {Tag.NAMESPACE, Tag.CLASS, Tag.STRUCTURE, Tag.UNION, Tag.ENUMERATION, Tag.MODULE}


class Line(NamedTuple):
    function: str | None
    file: str | None
    line: int | None
    source: str | None
    line_in_function: int | None = None
    symbol: str | None = None
    """The function's mangled name, if it has one."""


def lines_at(path: str, offset: int) -> list[Line]:
    """Innermost first: each inlined function, then the one that holds them. Empty without DWARF."""
    try:
        return _dwarf(path).lines_at(offset)
    except BAD_DWARF:
        return []


class _Dwarf:
    def __init__(self, path: str) -> None:
        with open_elf(path) as elf:
            self._first = elf.first_address
        self._info = dwarf_of(path)
        self._index = UnitIndex(self._info.sections["aranges"])
        self._units: dict[DwarfUnit, _Unit] = {}

    def lines_at(self, offset: int) -> list[Line]:
        address = offset + self._first
        unit = self._unit_with(address)
        if unit is None:
            return []
        if unit not in self._units:
            self._units[unit] = _Unit(unit)
        return self._units[unit].lines_at(address)

    def _unit_with(self, address: int) -> DwarfUnit | None:
        if (start := self._index.unit_start(address)) is not None:
            return self._info.unit_at(start)
        # clang writes no index.
        return next((unit for unit in self._info.units if unit.top.covers(address)), None)


_dwarf = symbols.cached_per_build(_Dwarf)


def _name(entry: DwarfEntry, attribute: Attribute) -> str | None:
    name = entry.holder_of(attribute).text(attribute)
    return None if name is None else name.decode(errors="replace")


def _functions_within(entry: DwarfEntry) -> Iterator[DwarfEntry]:
    for child in entry.children(_SCOPES):
        if child.tag == Tag.FUNCTION and child.ranges:
            yield child
        yield from _functions_within(child)


def _enclosing(entries: Iterable[DwarfEntry], address: int) -> Iterator[DwarfEntry]:
    """The functions that hold the address, outermost first."""
    for entry in entries:
        if entry.covers(address):
            if entry.tag != Tag.LEXICAL_BLOCK:
                yield entry
            yield from _enclosing(entry.children(_WITH_CODE), address)
            return


class _Unit:
    """One compiled source file."""

    def __init__(self, unit: DwarfUnit) -> None:
        self._unit = unit

    @cached_property
    def _functions(self) -> list[DwarfEntry]:
        return list(self._unit.top.children([Tag.FUNCTION]))

    @cached_property
    def _nested(self) -> list[DwarfEntry]:
        """The functions within namespaces, classes and other functions. To find them, the whole unit must be read."""
        return list(_functions_within(self._unit.top))

    def lines_at(self, address: int) -> list[Line]:
        sequences = line_table_of(self._unit).sequences
        rows = next((sequence.rows for sequence in sequences if address in sequence.addresses), None)
        if rows is None:
            return []
        row = rows[bisect_right(rows, address, key=lambda row: row.address) - 1]
        file: int | None = row.file
        line: int | None = row.line
        lines = []
        enclosing = list(_enclosing(self._functions, address)) or list(_enclosing(self._nested, address))
        for entry in reversed(enclosing):
            declared = entry.holder_of(Attribute.DECLARED_LINE).number(Attribute.DECLARED_LINE)
            within = line - declared if line and declared else None
            found = self._line(_name(entry, Attribute.NAME), file, line)
            lines.append(found._replace(line_in_function=within, symbol=_name(entry, Attribute.LINKAGE_NAME)))
            file, line = entry.number(Attribute.CALL_FILE), entry.number(Attribute.CALL_LINE)
        return lines or [self._line(None, file, line)]

    def _line(self, function: str | None, file: int | None, line: int | None) -> Line:
        if file is None:
            return Line(function, None, None, None)
        name, source = line_table_of(self._unit).files[file]
        return Line(function, name, line or None, source)
