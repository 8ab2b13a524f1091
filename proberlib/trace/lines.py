"""Source lines and inlined functions, from an object's own DWARF or from its separate debug file."""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from elftools.common.exceptions import DWARFError, ELFError
from elftools.dwarf.ranges import BaseAddressEntry
from elftools.elf.elffile import ELFFile

from proberlib.probe import symbols

DEBUG_ROOT = Path("/usr/lib/debug")
_FUNCTIONS = ("DW_TAG_subprogram", "DW_TAG_inlined_subroutine")
# pyelftools raises all of these on DWARF that is damaged, or newer than it knows.
_BAD_DWARF = (DWARFError, ELFError, LookupError, ValueError, AssertionError, NotImplementedError, zlib.error)


class Line(NamedTuple):
    function: str | None
    file: str | None
    line: int | None
    source: str | None
    line_in_function: int | None = None


def _section(elf: ELFFile, name: str) -> bytes:
    section = elf.get_section_by_name(name)
    return section.data() if section else b""


@symbols.cached_per_build
def _debug_file(path: str) -> str:
    with open(path, "rb") as file:
        elf = ELFFile(file)
        if elf.get_section_by_name(".debug_info"):
            return path
        build_id = _section(elf, ".note.gnu.build-id")[16:].hex()
        linked = _section(elf, ".gnu_debuglink")
    if build_id and (by_id := DEBUG_ROOT / ".build-id" / build_id[:2] / f"{build_id[2:]}.debug").is_file():
        return str(by_id)
    folder = Path(path).parent
    name = os.fsdecode(linked.partition(b"\0")[0])
    for candidate in (folder / name, folder / ".debug" / name, DEBUG_ROOT / folder.relative_to("/") / name):
        # A debug file left from an earlier build would name the wrong lines.
        if candidate.is_file() and zlib.crc32(candidate.read_bytes()).to_bytes(4, "little") == linked[-4:]:
            return str(candidate)
    return path


def debug_file(path: str) -> str:
    """The file with the object's DWARF and its full symbol table. Failing any other, the object itself."""
    try:
        return _debug_file(path)
    except (OSError, ELFError):
        return path


def has_lines(path: str) -> bool:
    with open(debug_file(path), "rb") as file:
        return ELFFile(file).get_section_by_name(".debug_info") is not None


def lines_at(path: str, offset: int) -> list[Line]:
    """Innermost first: each inlined function, then the one that holds them. Empty without DWARF."""
    try:
        return _dwarf(path).lines_at(offset)
    except (OSError, *_BAD_DWARF):
        return []


class _Dwarf:
    def __init__(self, path: str) -> None:
        self._units: dict[int, _Unit] = {}
        with open(path, "rb") as file:
            self._first = symbols.first_address(ELFFile(file))
        with open(debug_file(path), "rb") as file:
            elf = ELFFile(file)
            has_dwarf = elf.get_section_by_name(".debug_info")
            self._info: Any = has_dwarf and elf.get_dwarf_info(relocate_dwarf_sections=False, follow_links=False)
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


def _value(entry: Any, name: str, default: Any = None) -> Any:
    return entry.attributes[name].value if name in entry.attributes else default


def _ranges(entry: Any) -> Iterator[range]:
    low = _value(entry, "DW_AT_low_pc")
    high = entry.attributes.get("DW_AT_high_pc")
    if low is not None and high:
        yield range(low, high.value if high.form.startswith("DW_FORM_addr") else low + high.value)
    elif (offset := _value(entry, "DW_AT_ranges")) is not None:
        base = _value(entry.cu.get_top_DIE(), "DW_AT_low_pc", 0)
        for span in entry.dwarfinfo.range_lists().get_range_list_at_offset(offset, entry.cu):
            if isinstance(span, BaseAddressEntry):
                base = span.base_address
            else:
                start = 0 if span.is_absolute else base
                yield range(start + span.begin_offset, start + span.end_offset)


def _covers(entry: Any, address: int) -> bool:
    return any(address in span for span in _ranges(entry))


def _inherited(entry: Any, attribute: str) -> Any:
    """An inlined copy of a function leaves its name and its place to the original."""
    if (value := _value(entry, attribute)) is not None:
        return value
    for reference in ("DW_AT_abstract_origin", "DW_AT_specification"):
        if reference in entry.attributes and entry.attributes[reference].form.startswith("DW_FORM_ref"):
            return _inherited(entry.get_DIE_from_attribute(reference), attribute)
    return None


def _name(entry: Any) -> str | None:
    name = _inherited(entry, "DW_AT_name")
    return name.decode(errors="replace") if isinstance(name, bytes) else None


class _Unit:
    """One compiled source file."""

    def __init__(self, unit: Any) -> None:
        self._top = unit.get_top_DIE()
        self._program = unit.dwarfinfo.line_program_for_CU(unit)
        self._states = [entry.state for entry in self._program.get_entries() if entry.state]
        self._functions = [entry for entry in self._top.iter_children() if entry.tag == "DW_TAG_subprogram"]

    def lines_at(self, address: int) -> list[Line]:
        pairs = zip(self._states, self._states[1:], strict=False)
        state = next((a for a, b in pairs if a.address <= address < b.address and not a.end_sequence), None)
        if state is None:
            return []
        lines = []
        file, line = state.file, state.line
        for entry in reversed(list(self._enclosing(self._functions, address))):
            declared = _inherited(entry, "DW_AT_decl_line")
            within = line - declared if line and declared else None
            lines.append(self._line(_name(entry), file, line)._replace(line_in_function=within))
            file, line = _value(entry, "DW_AT_call_file"), _value(entry, "DW_AT_call_line")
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
        # Since DWARF 5 both tables count from 0. Before, 0 stood for the folder of the build.
        shift = 1 if self._program["version"] < 5 else 0
        entry = self._program["file_entry"][file - shift]
        folder = self._program["include_directory"][entry.dir_index - shift] if entry.dir_index else b""
        name = os.path.normpath(os.fsdecode(os.path.join(folder, entry.name)))
        build = _value(self._top, "DW_AT_comp_dir")
        source = os.path.normpath(os.path.join(os.fsdecode(build) if isinstance(build, bytes) else "", name))
        return Line(function, name, line or None, source if os.path.isabs(source) else None)
