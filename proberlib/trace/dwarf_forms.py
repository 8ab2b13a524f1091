"""The forms in which DWARF 2 to 5 stores a value, and how to read each."""

from __future__ import annotations

from typing import NamedTuple

from proberlib.trace.dwarf_cursor import DwarfCursor

ADDRESS, STRING, STRING_OFFSET, LINE_STRING_OFFSET = 0x01, 0x08, 0x0E, 0x1F
REFERENCE_IN_FILE, IMPLICIT_CONSTANT, RANGES_INDEX = 0x10, 0x21, 0x23
ADDRESS_INDEXES = (0x1B, 0x29, 0x2A, 0x2B, 0x2C, 0x1F01)
STRING_INDEXES = (0x1A, 0x25, 0x26, 0x27, 0x28, 0x1F02)
REFERENCES_IN_UNIT = (0x11, 0x12, 0x13, 0x14, 0x15)
REFERENCES_IN_SUPPLEMENT = (0x1C, 0x24, 0x1F20)
STRINGS_IN_SUPPLEMENT = (0x1D, 0x1F21)

_SIGNED, _INDIRECT, _SECTION_OFFSET = 0x0D, 0x16, 0x17
_UNSIGNED = (0x0F, 0x15, 0x1A, 0x1B, 0x22, 0x23, 0x1F01, 0x1F02)
_BLOCKS = (0x09, 0x18)
# The blocks whose length has a fixed size, with that size.
_COUNTED_BLOCKS = {0x0A: 1, 0x03: 2, 0x04: 4}
_FORMS_BY_SIZE = {
    0: (0x19, IMPLICIT_CONSTANT),
    1: (0x0B, 0x0C, 0x11, 0x25, 0x29),
    2: (0x05, 0x12, 0x26, 0x2A),
    3: (0x27, 0x2B),
    4: (0x06, 0x13, 0x1C, 0x28, 0x2C),
    8: (ADDRESS, 0x07, 0x14, 0x20, 0x24),
    16: (0x1E,),
}
_OFFSETS = (STRING_OFFSET, LINE_STRING_OFFSET, REFERENCE_IN_FILE, _SECTION_OFFSET, *STRINGS_IN_SUPPLEMENT, 0x1F20)


class Stored(NamedTuple):
    """What the number means depends on the form. For a string or a block that is stored in place, it is that place."""

    form: int
    number: int


class Forms:
    """For one table, since the size of an offset is the table's choice."""

    def __init__(self, version: int, offset_size: int) -> None:
        self.sizes = {form: size for size, forms in _FORMS_BY_SIZE.items() for form in forms}
        """The bytes of each form that always has the same number of them."""
        self.sizes.update(dict.fromkeys(_OFFSETS, offset_size))
        if version == 2:
            self.sizes[REFERENCE_IN_FILE] = self.sizes[ADDRESS]

    def read(self, cursor: DwarfCursor, form: int) -> Stored:
        if form == _INDIRECT:
            form = cursor.unsigned()
        if form in self.sizes:
            return Stored(form, cursor.fixed(self.sizes[form]))
        if form in _UNSIGNED:
            return Stored(form, cursor.unsigned())
        if form == _SIGNED:
            return Stored(form, cursor.signed())
        place = cursor.position
        if form == STRING:
            cursor.text()
        elif form in _BLOCKS:
            cursor.take(cursor.unsigned())
        elif form in _COUNTED_BLOCKS:
            cursor.take(cursor.fixed(_COUNTED_BLOCKS[form]))
        else:
            raise ValueError(f"its DWARF has the unknown form {form:#x}")
        return Stored(form, place)
