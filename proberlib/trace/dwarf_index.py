"""Finds the unit that describes an address by .debug_aranges, without a look at any other unit.

For strict DWARF 2 there is no other way, since a unit cannot itself list more than one stretch of code.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
from typing import NamedTuple

from proberlib.trace.dwarf_cursor import DwarfCursor

_ADDRESS_SIZE = 8


class _Stretch(NamedTuple):
    start: int
    size: int
    unit_start: int


class UnitIndex:
    """Raises LookupError if the section is damaged."""

    def __init__(self, section: bytes) -> None:
        # The linker leaves the functions that it dropped at address 0.
        self._stretches = sorted(stretch for stretch in _stretches(section) if stretch.start and stretch.size)

    def unit_start(self, address: int) -> int | None:
        """Its offset in .debug_info. Of several units that share a function of C++, it is that of the last."""
        number = bisect_right(self._stretches, address, key=lambda stretch: stretch.start) - 1
        if number < 0:
            return None
        start, size, unit_start = self._stretches[number]
        return unit_start if address < start + size else None


def _stretches(section: bytes) -> Iterator[_Stretch]:
    cursor = DwarfCursor(section)
    while cursor.position < len(section):
        table_start = cursor.position
        end, offset_size = cursor.extent()
        _version, unit_start, _sizes = cursor.fixed(2), cursor.fixed(offset_size), cursor.take(2)
        # The header is padded to a multiple of the size of a row.
        cursor.take((table_start - cursor.position) % (2 * _ADDRESS_SIZE))
        while cursor.position + 2 * _ADDRESS_SIZE <= end:
            yield _Stretch(cursor.fixed(_ADDRESS_SIZE), cursor.fixed(_ADDRESS_SIZE), unit_start)
        cursor.position = end
