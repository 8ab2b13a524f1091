"""The tree of entries in .debug_info, as far as it tells of functions and variables.

The section is a row of units, one for each compiled source file. A unit is a tree of entries, each with a tag and
attributes. An entry begins with the number of an abbreviation, which gives its tag and the forms of its attributes.

Nearly all the entries of an nginx module describe the types of nginx's headers, once more in each unit. pyelftools
parses every one of them, which takes longer than the rest of a small hunt. Here, an entry with a tag that was not asked
for is jumped over. Nothing keeps a position between calls, so threads can share all of it.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Collection, Iterator, Mapping
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

from proberlib.trace import dwarf_forms as forms
from proberlib.trace.dwarf_cursor import DwarfCursor
from proberlib.trace.dwarf_forms import Forms, Stored

SECTIONS = ("info", "abbrev", "str", "line", "line_str", "str_offsets", "addr", "ranges", "rnglists", "aranges")
_ADDRESS_SIZE = 8
# The kinds of unit in DWARF 5 whose header goes on, with its further bytes: an id, and for a type also an offset.
_TYPE_UNITS, _SPLIT_UNITS, _ID_SIZE = (2, 6), (4, 5), 8
_LONGEST_CHAIN_OF_COPIES = 16


class Tag(IntEnum):
    CLASS = 0x02
    ENUMERATION = 0x04
    LEXICAL_BLOCK = 0x0B
    STRUCTURE = 0x13
    UNION = 0x17
    INLINED_FUNCTION = 0x1D
    MODULE = 0x1E
    FUNCTION = 0x2E
    VARIABLE = 0x34
    NAMESPACE = 0x39


class Attribute(IntEnum):
    SIBLING = 0x01
    NAME = 0x03
    LINE_TABLE = 0x10
    LOW_ADDRESS = 0x11
    HIGH_ADDRESS = 0x12
    BUILD_FOLDER = 0x1B
    ABSTRACT_ORIGIN = 0x31
    DECLARED_FILE = 0x3A
    DECLARED_LINE = 0x3B
    IS_DECLARATION = 0x3C
    SPECIFICATION = 0x47
    RANGES = 0x55
    CALL_FILE = 0x58
    CALL_LINE = 0x59
    LINKAGE_NAME = 0x6E
    STRING_OFFSETS_BASE = 0x72
    ADDRESSES_BASE = 0x73
    RANGES_BASE = 0x74


class DebugInfo:
    """`sections` are named as in SECTIONS. `supplement` is the file to which `dwz -m` has moved some of it."""

    def __init__(self, sections: Mapping[str, bytes], supplement: DebugInfo | None = None) -> None:
        self.sections = sections
        self.supplement = supplement
        self._units_by_start: dict[int, DwarfUnit] = {}

    @cached_property
    def units(self) -> list[DwarfUnit]:
        """All of them, which fails if any one cannot be read."""
        found, start = [], 0
        while start < len(self.sections["info"]):
            found.append(self.unit_at(start))
            start = found[-1].end
        return found

    def unit_at(self, start: int) -> DwarfUnit:
        return self._units_by_start.setdefault(start, DwarfUnit(self, start))

    def entry_at(self, offset: int) -> DwarfEntry:
        unit = self.units[bisect_right(self.units, offset, key=lambda unit: unit.start) - 1]
        return DwarfEntry(unit, offset)


class _Abbreviation(NamedTuple):
    tag: int
    has_children: bool
    forms: list[tuple[int, int]]
    """Each attribute, with its form."""
    constants: dict[int, Stored]
    """The attributes whose value is the same in all its entries."""
    size: int | None
    """The bytes of the attributes, if that is the same in all its entries."""
    is_declaration: bool


class DwarfUnit:
    def __init__(self, info: DebugInfo, start: int) -> None:
        self.info = info
        self.start = start
        cursor = DwarfCursor(info.sections["info"], start)
        self.end, self.offset_size = cursor.extent()
        self.version = cursor.fixed(2)
        if not 2 <= self.version <= 5:
            raise ValueError(f"its DWARF has the unknown version {self.version}")
        kind = None
        if self.version == 5:
            kind = cursor.byte()
            cursor.byte()
            self._abbreviations_at = cursor.fixed(self.offset_size)
        else:
            self._abbreviations_at = cursor.fixed(self.offset_size)
            cursor.byte()
        if kind in _TYPE_UNITS:
            cursor.take(_ID_SIZE + self.offset_size)
        elif kind in _SPLIT_UNITS:
            cursor.take(_ID_SIZE)
        self._top_at = cursor.position

    @cached_property
    def forms(self) -> Forms:
        return Forms(self.version, self.offset_size)

    @cached_property
    def top(self) -> DwarfEntry:
        return DwarfEntry(self, self._top_at)

    @cached_property
    def abbreviations(self) -> dict[int, _Abbreviation]:
        cursor, sizes = DwarfCursor(self.info.sections["abbrev"], self._abbreviations_at), self.forms.sizes
        found = {}
        while number := cursor.unsigned():
            tag, has_children = cursor.unsigned(), bool(cursor.byte())
            stored, constants = [], {}
            while (pair := (cursor.unsigned(), cursor.unsigned())) != (0, 0):
                attribute, form = pair
                if form == forms.IMPLICIT_CONSTANT:
                    constants[attribute] = Stored(form, cursor.signed())
                else:
                    stored.append(pair)
            size = None
            if all(form in sizes for _, form in stored):
                size = sum(sizes[form] for _, form in stored)
            is_declaration = Attribute.IS_DECLARATION in dict(stored) or Attribute.IS_DECLARATION in constants
            found[number] = _Abbreviation(tag, has_children, stored, constants, size, is_declaration)
        return found

    def text_of(self, value: Stored, section: str = "info") -> bytes | None:
        """`section` is where the value was read. None if it is in a supplement that is missing."""
        sections, (form, offset) = self.info.sections, value
        if form == forms.STRING:
            strings = sections[section]
        elif form == forms.STRING_OFFSET:
            strings = sections["str"]
        elif form == forms.LINE_STRING_OFFSET:
            strings = sections["line_str"]
        elif form in forms.STRING_INDEXES:
            strings = sections["str"]
            offset = self._indexed("str_offsets", Attribute.STRING_OFFSETS_BASE, value.number, self.offset_size)
        elif form in forms.STRINGS_IN_SUPPLEMENT and self.info.supplement:
            strings = self.info.supplement.sections["str"]
        else:
            return None
        return DwarfCursor(strings, offset).text()

    def address_of(self, value: Stored) -> int:
        if value.form in forms.ADDRESS_INDEXES:
            return self._address_number(value.number)
        return value.number

    def _address_number(self, index: int) -> int:
        return self._indexed("addr", Attribute.ADDRESSES_BASE, index, _ADDRESS_SIZE)

    def _indexed(self, section: str, base: Attribute, index: int, size: int) -> int:
        start = self.top.attributes[base].number
        return DwarfCursor(self.info.sections[section], start + index * size).fixed(size)

    def ranges_at(self, value: Stored) -> Iterator[range]:
        low = self.top.attributes.get(Attribute.LOW_ADDRESS)
        base = self.address_of(low) if low else 0
        if self.version < 5:
            return _old_ranges(DwarfCursor(self.info.sections["ranges"], value.number), base)
        offset = value.number
        if value.form == forms.RANGES_INDEX:
            offset = self.top.attributes[Attribute.RANGES_BASE].number
            offset += self._indexed("rnglists", Attribute.RANGES_BASE, value.number, self.offset_size)
        return self._ranges(DwarfCursor(self.info.sections["rnglists"], offset), base)

    def _ranges(self, cursor: DwarfCursor, base: int) -> Iterator[range]:
        while (kind := _RangeKind(cursor.byte())) is not _RangeKind.END:
            if kind is _RangeKind.BASE_INDEX:
                base = self._address_number(cursor.unsigned())
            elif kind is _RangeKind.TWO_INDEXES:
                yield range(self._address_number(cursor.unsigned()), self._address_number(cursor.unsigned()))
            elif kind is _RangeKind.INDEX_AND_LENGTH:
                start = self._address_number(cursor.unsigned())
                yield range(start, start + cursor.unsigned())
            elif kind is _RangeKind.TWO_OFFSETS:
                yield range(base + cursor.unsigned(), base + cursor.unsigned())
            elif kind is _RangeKind.BASE:
                base = cursor.fixed(_ADDRESS_SIZE)
            elif kind is _RangeKind.TWO_ADDRESSES:
                yield range(cursor.fixed(_ADDRESS_SIZE), cursor.fixed(_ADDRESS_SIZE))
            else:
                start = cursor.fixed(_ADDRESS_SIZE)
                yield range(start, start + cursor.unsigned())


class _RangeKind(IntEnum):
    END = 0
    BASE_INDEX = 1
    TWO_INDEXES = 2
    INDEX_AND_LENGTH = 3
    TWO_OFFSETS = 4
    BASE = 5
    TWO_ADDRESSES = 6
    ADDRESS_AND_LENGTH = 7


def _old_ranges(cursor: DwarfCursor, base: int) -> Iterator[range]:
    """Before DWARF 5, a list is pairs of offsets. One that begins with the highest address sets their base."""
    while (pair := (cursor.fixed(_ADDRESS_SIZE), cursor.fixed(_ADDRESS_SIZE))) != (0, 0):
        start, stop = pair
        if start == 2**64 - 1:
            base = stop
        else:
            yield range(base + start, base + stop)


class DwarfEntry:
    def __init__(self, unit: DwarfUnit, offset: int) -> None:
        self.unit = unit
        cursor = DwarfCursor(unit.info.sections["info"], offset)
        abbreviation = unit.abbreviations[cursor.unsigned()]
        self.tag = abbreviation.tag
        self.attributes = {attribute: unit.forms.read(cursor, form) for attribute, form in abbreviation.forms}
        self.attributes.update(abbreviation.constants)
        self._has_children = abbreviation.has_children
        self._end_of_attributes = cursor.position

    def children(self, tags: Collection[int], *, with_declarations: bool = True) -> Iterator[DwarfEntry]:
        """Those with one of these tags."""
        if not self._has_children:
            return
        unit, abbreviations = self.unit, self.unit.abbreviations
        cursor, depth = DwarfCursor(unit.info.sections["info"], self._end_of_attributes), 0
        while depth >= 0 and cursor.position < unit.end:
            offset, number = cursor.position, cursor.unsigned()
            if not number:
                # This ends a row of children.
                depth -= 1
                continue
            tag, has_children, stored, _, size, is_declaration = abbreviations[number]
            if depth == 0 and tag in tags and (with_declarations or not is_declaration):
                yield DwarfEntry(unit, offset)
            sibling = 0
            if size is None:
                for attribute, form in stored:
                    value = unit.forms.read(cursor, form)
                    if attribute == Attribute.SIBLING:
                        sibling = _offset_of(value, unit)
            else:
                cursor.position += size
                # gcc stores it last, and clang not at all.
                if has_children and stored and stored[-1][0] == Attribute.SIBLING:
                    form = stored[-1][1]
                    cursor.position -= unit.forms.sizes[form]
                    sibling = _offset_of(unit.forms.read(cursor, form), unit)
            if sibling > cursor.position:
                cursor.position = sibling
            elif has_children:
                depth += 1

    def number(self, attribute: Attribute) -> int | None:
        value = self.attributes.get(attribute)
        return value.number if value else None

    def text(self, attribute: Attribute) -> bytes | None:
        value = self.attributes.get(attribute)
        return self.unit.text_of(value) if value else None

    def holder_of(self, attribute: Attribute) -> DwarfEntry:
        """The entry that has the attribute for this one, or else this one.

        An inlined copy of a function leaves its name and its place to the original, as a definition does to its
        declaration.
        """
        entry: DwarfEntry | None = self
        for _ in range(_LONGEST_CHAIN_OF_COPIES):
            if entry is None:
                break
            if attribute in entry.attributes:
                return entry
            entry = entry._original()
        return self

    def _original(self) -> DwarfEntry | None:
        value = self.attributes.get(Attribute.ABSTRACT_ORIGIN) or self.attributes.get(Attribute.SPECIFICATION)
        if value is None:
            return None
        info = self.unit.info
        if value.form in forms.REFERENCES_IN_SUPPLEMENT:
            return info.supplement.entry_at(value.number) if info.supplement else None
        offset = _offset_of(value, self.unit)
        if self.unit.start <= offset < self.unit.end:
            return DwarfEntry(self.unit, offset)
        return info.entry_at(offset)

    @cached_property
    def ranges(self) -> list[range]:
        """The addresses of its code. The linker leaves those of a function that it dropped, counted from 0."""
        low, high = self.attributes.get(Attribute.LOW_ADDRESS), self.attributes.get(Attribute.HIGH_ADDRESS)
        found = []
        if low and high:
            start = self.unit.address_of(low)
            if high.form == forms.ADDRESS or high.form in forms.ADDRESS_INDEXES:
                found = [range(start, self.unit.address_of(high))]
            else:
                found = [range(start, start + high.number)]
        elif listed := self.attributes.get(Attribute.RANGES):
            found = list(self.unit.ranges_at(listed))
        return [span for span in found if span.start]

    def covers(self, address: int) -> bool:
        return any(address in span for span in self.ranges)


def _offset_of(reference: Stored, unit: DwarfUnit) -> int:
    if reference.form in forms.REFERENCES_IN_UNIT:
        return unit.start + reference.number
    if reference.form == forms.REFERENCE_IN_FILE:
        return reference.number
    raise ValueError(f"its DWARF has a reference of the form {reference.form:#x}")
