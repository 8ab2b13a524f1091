"""Finds and opens the DWARF of an object, however it was packed.

It may be in the object, or in a separate debug file. Its sections may be compressed with zlib or zstd. `dwz -m`, which
distributions run on their debug packages, moves what several files have in common to one more file: the supplement.
"""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import zstandard
from elftools.common.exceptions import DWARFError, ELFError
from elftools.dwarf.ranges import BaseAddressEntry
from elftools.elf.elffile import ELFFile
from elftools.elf.sections import Section

from proberlib.probe import symbols

DEBUG_ROOT = Path("/usr/lib/debug")
# pyelftools raises all of these on DWARF that is damaged, or newer than it knows.
BAD_DWARF = (
    DWARFError,
    ELFError,
    LookupError,
    ValueError,
    AssertionError,
    NotImplementedError,
    zlib.error,
    zstandard.ZstdError,
)
_ZSTD = 2
_FORMS_IN_SUPPLEMENT = ("DW_FORM_GNU_ref_alt", "DW_FORM_ref_sup4", "DW_FORM_ref_sup8")


class _Section(Section):
    """pyelftools itself unpacks only zlib."""

    def data(self) -> bytes:
        self.stream.seek(self["sh_offset"])
        if self.structs.Elf_Chdr.parse_stream(self.stream)["ch_type"] not in (_ZSTD, "ELFCOMPRESS_ZSTD"):
            return super().data()
        packed = self.stream.read(self["sh_size"] - self.structs.Elf_Chdr.sizeof())
        # A linker that compresses in parallel writes several frames.
        return zstandard.ZstdDecompressor().stream_reader(packed, read_across_frames=True).readall()


class _File(ELFFile):
    def get_section_by_name(self, name: str) -> Section | None:
        section = super().get_section_by_name(name)
        if section is not None and section.compressed:
            return _Section(section.header, name, self)
        return section

    def contents(self, name: str) -> bytes:
        section = self.get_section_by_name(name)
        return section.data() if section else b""

    def build_id(self) -> bytes:
        return self.contents(".note.gnu.build-id")[16:]

    def has_units(self) -> bool:
        return self.has_section(".debug_info")

    def dwarf(self) -> Any:
        return self.get_dwarf_info(relocate_dwarf_sections=False, follow_links=False)

    def standard_link(self) -> tuple[bytes, bytes]:
        """The name and checksum in .debug_sup. They follow a version and a flag, and the checksum its own length."""
        name, _, checksum = self.contents(".debug_sup")[3:].partition(b"\0")
        return name, checksum[1:]


def _by_build_id(build_id: bytes) -> Path:
    return DEBUG_ROOT / ".build-id" / build_id[:1].hex() / f"{build_id[1:].hex()}.debug"


@symbols.cached_per_build
def _debug_file(path: str) -> str:
    with open(path, "rb") as file:
        elf = _File(file)
        if elf.has_units():
            return path
        build_id = elf.build_id()
        linked = elf.contents(".gnu_debuglink")
    if build_id and _by_build_id(build_id).is_file():
        return str(_by_build_id(build_id))
    folder = Path(path).absolute().parent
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
        return _File(file).has_units()


def dwarf_of(path: str) -> Any:
    """The DWARFInfo of the object or of its debug file, or None. It may raise OSError, or one of BAD_DWARF.

    Each call reads the file anew, because two threads cannot share the result.
    """
    path = debug_file(path)
    with open(path, "rb") as file:
        elf = _File(file)
        if not elf.has_units():
            return None
        info = elf.dwarf()
        info.supplementary_dwarfinfo = _supplement(elf, Path(path).resolve().parent)
    return info


def _supplement(elf: _File, folder: Path) -> Any:
    """None if there is none, or it is not installed. Lines can be read without it, but not every name."""
    name, _, identity = elf.contents(".gnu_debugaltlink").partition(b"\0")
    if not name:
        name, identity = elf.standard_link()
    if not name:
        return None
    for candidate in (folder / os.fsdecode(name), _by_build_id(identity)):
        if not candidate.is_file():
            continue
        with candidate.open("rb") as file:
            supplement = _File(file)
            # A supplement from another build would give the wrong names.
            if identity in (supplement.build_id(), supplement.standard_link()[1]):
                return supplement.dwarf()
    return None


def value_of(entry: Any, attribute: str, default: Any = None) -> Any:
    return entry.attributes[attribute].value if attribute in entry.attributes else default


def original_of(entry: Any) -> Any:
    """The entry that this one is a copy or the definition of, or None."""
    for reference in ("DW_AT_abstract_origin", "DW_AT_specification"):
        if reference not in entry.attributes:
            continue
        if entry.attributes[reference].form in _FORMS_IN_SUPPLEMENT and not entry.dwarfinfo.supplementary_dwarfinfo:
            return None
        return entry.get_DIE_from_attribute(reference)
    return None


def inherited(entry: Any, attribute: str) -> Any:
    """The attribute's value, or None. An inlined copy of a function leaves its name and its place to the original.

    A name is bytes, unless it is in a supplement that is missing.
    """
    while entry is not None:
        if attribute in entry.attributes:
            return entry.attributes[attribute].value
        entry = original_of(entry)
    return None


def ranges_of(entry: Any) -> Iterator[range]:
    """The addresses of an entry's code."""
    low = value_of(entry, "DW_AT_low_pc")
    high = entry.attributes.get("DW_AT_high_pc")
    if low is not None and high:
        yield range(low, high.value if high.form.startswith("DW_FORM_addr") else low + high.value)
    elif (offset := value_of(entry, "DW_AT_ranges")) is not None:
        base = value_of(entry.cu.get_top_DIE(), "DW_AT_low_pc", 0)
        for span in entry.dwarfinfo.range_lists().get_range_list_at_offset(offset, entry.cu):
            if isinstance(span, BaseAddressEntry):
                base = span.base_address
            else:
                start = 0 if span.is_absolute else base
                yield range(start + span.begin_offset, start + span.end_offset)


def source_of(unit: Any, file_number: int) -> tuple[str, str | None]:
    """A file of the unit's line table: its name as given to the compiler, and its absolute path if that is known."""
    program = unit.dwarfinfo.line_program_for_CU(unit)
    # Since DWARF 5 both tables count from 0. Before, 0 stood for the folder of the build.
    shift = 1 if program["version"] < 5 else 0
    entry = program["file_entry"][file_number - shift]
    folder = program["include_directory"][entry.dir_index - shift] if entry.dir_index else b""
    name = os.path.normpath(os.fsdecode(os.path.join(folder, entry.name)))
    build = value_of(unit.get_top_DIE(), "DW_AT_comp_dir")
    source = os.path.normpath(os.path.join(os.fsdecode(build) if isinstance(build, bytes) else "", name))
    return name, source if os.path.isabs(source) else None
