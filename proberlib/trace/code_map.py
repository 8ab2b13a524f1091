"""The shape of a module's code as line coverage needs it. Reports import this, so it loads nothing of the tracer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from enum import Enum
from typing import NamedTuple


class CodeUnit(str, Enum):
    LINES = "lines"
    FUNCTIONS = "functions"
    """For an object with no line table."""

    __str__ = str.__str__


class SourceFile(NamedTuple):
    name: str
    """As the compiler was given it."""
    path: str
    """The absolute path that it had at the time of the build, if that is known. Otherwise the name again."""


class SourceLine(NamedTuple):
    file: SourceFile
    number: int


class Function(NamedTuple):
    name: str
    size: int
    """Its lines with code or, with no line table, its bytes."""
    declared: SourceLine | None = None


class CodeMap(NamedTuple):
    """An offset counts from the object's lowest mapping, and is where an instruction begins."""

    unit: CodeUnit
    lines: Mapping[SourceLine, Sequence[int]]
    """The offsets at which a statement of each line begins."""
    functions: Mapping[Function, Sequence[int]]
    """The offsets of all the lines of each or, with no line table, that of its entry."""
    modules: Sequence[str] | None = None
    """In a static build, the names of the modules that were added to it."""

    def offsets(self) -> set[int]:
        return {offset for offsets in (*self.lines.values(), *self.functions.values()) for offset in offsets}
