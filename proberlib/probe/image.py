"""An ELF file as it would lie in memory at the addresses that it names, with its own pointers filled in."""

from __future__ import annotations

import struct
from itertools import pairwise

from proberlib.probe import symbols
from proberlib.probe.elf import BadElf, open_elf

_RELOCATION = struct.Struct("QIIq")
_SYMBOL = struct.Struct("IBBHQQ")
_USUAL_INDEX = b"\x01\x1b\x03\x3b"


class Image:
    """Raises OSError."""

    def __init__(self, path: str) -> None:
        self._path = path
        with open_elf(path) as elf:
            self._segments = [(one.address, bytearray(elf.read(one.offset, one.size_in_file))) for one in elf.segments]
        self.first_address = elf.first_address
        self.sections = {name: range(one.address, one.address + one.size) for name, one in elf.sections.items()}
        self.imports: dict[int, str] = {}
        """For each word that the loader fills with the address of another object's symbol, that symbol's name."""
        try:
            self._relocate()
        except (LookupError, ValueError, OverflowError, struct.error):
            raise BadElf("its relocations are damaged") from None

    def _relocate(self) -> None:
        table, names = list(_SYMBOL.iter_unpack(self.section(".dynsym"))), self.section(".dynstr")
        for address, _, symbol, addend in _RELOCATION.iter_unpack(
            self.section(".rela.dyn") + self.section(".rela.plt")
        ):
            name, _, _, _, value, _ = table[symbol]
            if name:
                self.imports[address] = names[name : names.index(0, name)].decode(errors="replace")
            for start, data in self._segments:
                if start <= address <= start + len(data) - 8:
                    struct.pack_into("q", data, address - start, value + addend)

    def section(self, name: str) -> bytes:
        """Empty if there is none of that name."""
        span = self.sections.get(name, range(0))
        return self.read(span.start, span.stop - span.start)

    def read(self, address: int, size: int) -> bytes:
        """It is cut short where the file has no more."""
        for start, data in self._segments:
            if start <= address < start + len(data):
                return bytes(data[address - start : address - start + size])
        return b""

    def word(self, address: int) -> int:
        return int.from_bytes(self.read(address, 8), "little")

    def function_starts(self) -> list[int]:
        """In order, also in a stripped file. After its head, the index of .eh_frame has two offsets for each."""
        index = self.section(".eh_frame_hdr")
        if not index.startswith(_USUAL_INDEX) or len(index) % 4:
            return []
        return [self.sections[".eh_frame_hdr"].start + offset for offset in memoryview(index)[12:].cast("i")[::2]]

    def functions(self) -> list[range]:
        """Each reaches to the next, and so takes in the padding after it. The stubs for imports are left out."""
        text = self.sections.get(".text", range(0))
        starts = [start for start in self.function_starts() if start in text]
        return [range(start, stop) for start, stop in pairwise([*starts, text.stop])]

    def address_of(self, name: str) -> int:
        """0 unless the file exports that name."""
        offset = symbols.exported(self._path, (name,)).get(name)
        return 0 if offset is None else self.first_address + offset


image_of = symbols.cached_per_build(Image)
