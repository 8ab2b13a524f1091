"""The source line of an instruction, and the inlined functions that it is part of."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

from elftools.elf.elffile import ELFFile

from proberlib.probe import symbols
from proberlib.trace.dwarf import BAD_DWARF, dwarf_of, inherited, ranges_of, source_of, value_of

_FUNCTIONS = ("DW_TAG_subprogram", "DW_TAG_inlined_subroutine")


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
    except (OSError, *BAD_DWARF):
        return []


class _Dwarf:
    def __init__(self, path: str) -> None:
        self._units: dict[int, _Unit] = {}
        with open(path, "rb") as file:
            self._first = symbols.first_address(ELFFile(file))
        self._info = dwarf_of(path)
        self._index = self._info and self._info.get_aranges()

    def lines_at(self, offset: int) -> list[Line]:
        unit = self._unit_at(offset + self._first) if self._info else None
        if unit is None:
            return []
        if unit.cu_offset not in self._units:
            self._units[unit.cu_offset] = _Unit(unit)
        return self._units[unit.cu_offset].lines_at(offset + self._first)

    def _unit_at(self, address: int) -> Any:
        if self._index and self._index.entries and (offset := self._index.cu_offset_at_addr(address)) is not None:
            return self._info.get_CU_at(offset)
        # clang writes no index.
        return next((unit for unit in self._info.iter_CUs() if _covers(unit.get_top_DIE(), address)), None)


_dwarf = symbols.cached_per_build(_Dwarf)


def _covers(entry: Any, address: int) -> bool:
    return any(address in span for span in ranges_of(entry))


def _name(entry: Any, attribute: str) -> str | None:
    name = inherited(entry, attribute)
    return name.decode(errors="replace") if isinstance(name, bytes) else None


def _functions_within(entry: Any) -> Iterator[Any]:
    for child in entry.iter_children():
        if child.tag == "DW_TAG_subprogram" and any(ranges_of(child)):
            yield child
        yield from _functions_within(child)


class _Unit:
    """One compiled source file."""

    def __init__(self, unit: Any) -> None:
        self._unit = unit
        program = unit.dwarfinfo.line_program_for_CU(unit)
        self._states = [entry.state for entry in program.get_entries() if entry.state]
        self._functions = [entry for entry in unit.get_top_DIE().iter_children() if entry.tag == "DW_TAG_subprogram"]

    @cached_property
    def _nested(self) -> list[Any]:
        """The functions within namespaces, classes and other functions. To find them, the whole unit must be read."""
        return list(_functions_within(self._unit.get_top_DIE()))

    def lines_at(self, address: int) -> list[Line]:
        pairs = zip(self._states, self._states[1:], strict=False)
        state = next((a for a, b in pairs if a.address <= address < b.address and not a.end_sequence), None)
        if state is None:
            return []
        lines = []
        file, line = state.file, state.line
        enclosing = list(self._enclosing(self._functions, address)) or list(self._enclosing(self._nested, address))
        for entry in reversed(enclosing):
            declared = inherited(entry, "DW_AT_decl_line")
            within = line - declared if line and declared else None
            found = self._line(_name(entry, "DW_AT_name"), file, line)
            lines.append(found._replace(line_in_function=within, symbol=_name(entry, "DW_AT_linkage_name")))
            file, line = value_of(entry, "DW_AT_call_file"), value_of(entry, "DW_AT_call_line")
        return lines or [self._line(None, file, line)]

    def _enclosing(self, entries: Any, address: int) -> Iterator[Any]:
        for entry in entries:
            if entry.tag in (*_FUNCTIONS, "DW_TAG_lexical_block") and _covers(entry, address):
                if entry.tag in _FUNCTIONS:
                    yield entry
                yield from self._enclosing(entry.iter_children(), address)
                return

    def _line(self, function: str | None, file: int | None, line: int | None) -> Line:
        if file is None:
            return Line(function, None, None, None)
        name, source = source_of(self._unit, file)
        return Line(function, name, line or None, source)
