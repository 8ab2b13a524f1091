"""Reads the numbers and strings of which all of DWARF's tables are made."""

from __future__ import annotations

_IS_64_BIT = 0xFFFFFFFF


class DwarfCursor:
    """Each method moves on past what it has read, and raises LookupError or ValueError at the end of the data."""

    __slots__ = ("data", "position")

    def __init__(self, data: bytes, position: int = 0) -> None:
        self.data = data
        self.position = position

    def byte(self) -> int:
        self.position += 1
        return self.data[self.position - 1]

    def take(self, size: int) -> bytes:
        start = self.position
        self.position += size
        if self.position > len(self.data):
            raise IndexError("a table is cut short")
        return self.data[start : self.position]

    def fixed(self, size: int, *, signed: bool = False) -> int:
        return int.from_bytes(self.take(size), "little", signed=signed)

    def unsigned(self) -> int:
        """A LEB128 number has seven bits in each byte, lowest first. The eighth bit says that more follow."""
        byte = self.data[self.position]
        self.position += 1
        if byte < 0x80:
            return byte
        value = byte & 0x7F
        for shift in range(7, 133, 7):
            byte = self.byte()
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise ValueError("a number has no end")

    def signed(self) -> int:
        start = self.position
        value = self.unsigned()
        bits = 7 * (self.position - start)
        if value >> (bits - 1):
            return value - (1 << bits)
        return value

    def text(self) -> bytes:
        start = self.position
        self.position = self.data.index(0, start) + 1
        return self.data[start : self.position - 1]

    def extent(self) -> tuple[int, int]:
        """A table begins with its length. Return where it ends, and how many bytes an offset has in it."""
        length, offset_size = self.fixed(4), 4
        if length == _IS_64_BIT:
            length, offset_size = self.fixed(8), 8
        if self.position + length > len(self.data):
            raise IndexError("a table is cut short")
        return self.position + length, offset_size
