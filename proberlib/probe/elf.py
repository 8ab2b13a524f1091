"""The headers, segments and sections of a 64-bit ELF file.

Every command that reads nginx needs these. pyelftools takes longer to load than nginx takes to boot, and parses all the
section headers anew for each name, so it is kept for the rarer jobs.
"""

from __future__ import annotations

import os
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

# The mark of a 64-bit, little-endian file.
_MARK = b"\x7fELF\x02\x01"
# The mark, the entry point, the places of the two tables, their lengths, and the section that holds the names.
_HEADER = struct.Struct("<6s18xQQQ8xH2xHH")
_SEGMENT = struct.Struct("<IIQQ8xQQ8x")
_SECTION = struct.Struct("<IIQQQQI20x")
_SYMBOL = struct.Struct("<IBxHQQ")
_COMPRESSION = struct.Struct("<I20x")
_LOADED, _EXECUTABLE = 1, 1
_NO_BITS, _COMPRESSED, _ZSTD = 8, 0x800, 2


class BadElf(OSError):
    """The file is damaged, or of another kind."""


class ElfSegment(NamedTuple):
    type: int
    flags: int
    offset: int
    address: int
    size_in_file: int
    size: int

    @property
    def is_code(self) -> bool:
        return bool(self.flags & _EXECUTABLE)


class ElfSection(NamedTuple):
    name_offset: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int


class Elf:
    """Every method may raise OSError, of which BadElf is one."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._size = os.fstat(descriptor).st_size
        header = _HEADER.unpack(self.read(0, _HEADER.size))
        mark, entry, segments_at, sections_at, segment_count, section_count, names_index = header
        if mark != _MARK:
            raise BadElf("it is not a 64-bit ELF file")
        self.entry: int = entry
        segments = map(ElfSegment._make, _SEGMENT.iter_unpack(self.read(segments_at, segment_count * _SEGMENT.size)))
        self.segments = [segment for segment in segments if segment.type == _LOADED]
        """Those that are loaded."""
        table = self.read(sections_at, section_count * _SECTION.size)
        self._numbered = [ElfSection._make(fields) for fields in _SECTION.iter_unpack(table)]
        self.sections: dict[str, ElfSection] = {}
        if self._numbered:
            names = self._strings(names_index)
            self.sections = {_name_at(names, section.name_offset): section for section in self._numbered}

    @property
    def first_address(self) -> int:
        """Where the file expects its lowest mapping: 0 unless it is an executable with a fixed address."""
        lowest = min((segment.address for segment in self.segments), default=0)
        return lowest - lowest % os.sysconf("SC_PAGE_SIZE")

    def read(self, offset: int, size: int) -> bytes:
        if offset + size > self._size:
            raise BadElf("it is cut short, or is not an ELF file")
        return os.pread(self._descriptor, size, offset)

    def contents(self, name: str) -> bytes:
        """Those of a section, unpacked. Empty if there is none of that name."""
        section = self.sections.get(name)
        if section is None or section.type == _NO_BITS:
            return b""
        data = self.read(section.offset, section.size)
        if section.flags & _COMPRESSED:
            return _unpacked(data)
        return data

    def defined_symbols(self, table: str, kind: int | None = None) -> Iterator[tuple[str, int, int]]:
        """The name, address and size of each in the section `table`, or of each of one kind."""
        data = self.contents(table)
        if len(data) % _SYMBOL.size:
            raise BadElf(f"its {table} is damaged")
        if not data:
            return
        names = self._strings(self.sections[table].link)
        for name, info, section, address, size in _SYMBOL.iter_unpack(data):
            if section and (kind is None or info & 0xF == kind):
                yield _name_at(names, name), address, size

    def _strings(self, index: int) -> bytes:
        if index >= len(self._numbered):
            raise BadElf("it lacks a table of names")
        return self.read(self._numbered[index].offset, self._numbered[index].size)


@contextmanager
def open_elf(path: str) -> Iterator[Elf]:
    with open(path, "rb", buffering=0) as file:
        yield Elf(file.fileno())


def _name_at(names: bytes, offset: int) -> str:
    return names[offset : names.find(0, offset)].decode(errors="replace")


def _unpacked(data: bytes) -> bytes:
    import zstandard

    packed = data[_COMPRESSION.size :]
    try:
        if _COMPRESSION.unpack_from(data)[0] == _ZSTD:
            # A linker that compresses in parallel writes several frames.
            return zstandard.ZstdDecompressor().stream_reader(packed, read_across_frames=True).readall()
        return zlib.decompress(packed)
    except (struct.error, zlib.error, zstandard.ZstdError) as error:
        raise BadElf(f"a section cannot be unpacked: {error}") from None
