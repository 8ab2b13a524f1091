"""Reads an object's code map: from its line table or, if it has none, from the table by which stacks are unwound.

Only a module's own lines count. The inline functions of nginx's headers and of the system's are compiled into every
module, and a static build holds all of nginx besides.
"""

from __future__ import annotations

import os
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from elftools.common.exceptions import ELFError

from proberlib.probe import symbols
from proberlib.probe.image import Image, image_of
from proberlib.trace.code_map import CodeMap, CodeUnit, Function, SourceFile, SourceLine
from proberlib.trace.dwarf import BAD_DWARF, debug_file, dwarf_of, inherited, source_of
from proberlib.trace.stack import Untraceable

_SYSTEM_FOLDERS = ("/usr/include/", "/usr/lib/", "/usr/local/include/", "/rustc/")
_CORE_HEADER = "/src/core/ngx_core.h"
_NO_LINES_IN_NGINX = "it is built into an nginx that has no debug information; build that with -g"


def read_code_map(path: str, *, is_nginx: bool = False, folder: Path | None = None) -> CodeMap:
    """With a `folder`, only the files in it count. Raises Untraceable."""
    try:
        image = image_of(path)
        reader = _LineReader(image, is_nginx, folder)
        if dwarf := dwarf_of(path):
            for unit in dwarf.iter_CUs():
                reader.read(unit)
        if reader.lines:
            return reader.code_map()
        if is_nginx:
            raise Untraceable(_NO_LINES_IN_NGINX)
        return _functions_only(path, image)
    except (OSError, ELFError, *BAD_DWARF) as error:
        raise Untraceable(f"its file cannot be read: {error}") from None


def _functions_only(path: str, image: Image) -> CodeMap:
    functions = {}
    for span in image.functions():
        offset = span.start - image.first_address
        name = symbols.function_at(debug_file(path), offset) or f"{offset:#x}"
        functions[Function(name, len(span))] = [offset]
    if not functions:
        raise Untraceable("it has neither a line table nor a table of its functions; build it with -g")
    return CodeMap(CodeUnit.FUNCTIONS, {}, functions)


class _LineReader:
    def __init__(self, image: Image, is_nginx: bool, folder: Path | None) -> None:
        self.lines: defaultdict[SourceLine, list[int]] = defaultdict(list)
        self._image = image
        self._is_nginx = is_nginx
        self._folder = folder
        self._names: dict[SourceLine, str] = {}
        """The functions, by the line that declares each."""
        self._variables: list[str] = []
        self._files: dict[str, SourceFile] = {}
        """By their paths, since two units may name one header in different ways."""

    def read(self, unit: Any) -> None:
        """A unit is one compiled source file."""
        program = unit.dwarfinfo.line_program_for_CU(unit)
        files = self._own_files(unit, program) if program else {}
        if not files:
            return
        text = self._image.sections.get(".text", range(0))
        for state in _statements(program, text):
            if state.file in files:
                self.lines[SourceLine(files[state.file], state.line)].append(state.address - self._image.first_address)
        for entry in _declarations(unit.get_top_DIE()):
            name, file, line = (inherited(entry, f"DW_AT_{key}") for key in ("name", "decl_file", "decl_line"))
            if not (isinstance(name, bytes) and file in files and line):
                continue
            if entry.tag == "DW_TAG_variable":
                self._variables.append(os.fsdecode(name))
            else:
                self._names[SourceLine(files[file], line)] = os.fsdecode(name)

    def _own_files(self, unit: Any, program: Any) -> dict[int, SourceFile]:
        """By the numbers that this unit gives them."""
        # Since DWARF 5 the table counts from 0.
        first = 1 if program["version"] < 5 else 0
        files = {}
        for number in range(first, first + len(program["file_entry"])):
            name, path = source_of(unit, number)
            files[number] = SourceFile(name, path or name)
        paths = [f"/{file.path.lstrip('/')}" for file in files.values()]
        roots = [path.removesuffix(_CORE_HEADER) for path in paths if path.endswith(_CORE_HEADER)]
        if self._is_nginx and not (roots or self._folder):
            # This is a library that was linked into nginx, such as OpenSSL.
            return {}
        foreign = (*_SYSTEM_FOLDERS, *(f"{root}/{folder}/" for root in roots for folder in ("src", "objs")))

        own = {}
        for (number, file), path in zip(files.items(), paths, strict=True):
            # A build names a folder with a `=` in its path through a link.
            names = (Path(path), Path(path).resolve())
            is_in_folder = self._folder is None or any(name.is_relative_to(self._folder) for name in names)
            if is_in_folder and not path.startswith(foreign):
                own[number] = self._files.setdefault(path, file)
        return own

    def code_map(self) -> CodeMap:
        """A line belongs to the function that is declared last before it, wherever the compiler inlined it."""
        declared = sorted(self._names)
        members: defaultdict[SourceLine, list[SourceLine]] = defaultdict(list)
        for line in self.lines:
            index = bisect_right(declared, line) - 1
            if index >= 0 and declared[index].file == line.file:
                members[declared[index]].append(line)
        functions = {}
        for start, lines in sorted(members.items()):
            offsets = [offset for line in lines for offset in self.lines[line]]
            functions[Function(self._names[start], len(lines), start)] = offsets
        modules = [name for name in self._variables if name.endswith("_module")] if self._is_nginx else None
        return CodeMap(CodeUnit.LINES, dict(sorted(self.lines.items())), functions, modules)


def _statements(program: Any, text: range) -> Iterator[Any]:
    """The linker leaves the rows of a function that it dropped, counted from address 0, and they could lie anywhere."""
    is_first, is_linked = True, False
    for entry in program.get_entries():
        if state := entry.state:
            if is_first:
                is_linked = state.address in text
            is_first = state.end_sequence
            if is_linked and state.is_stmt and state.line and not state.end_sequence:
                yield state


def _declarations(scope: Any) -> Iterator[Any]:
    """The functions and the global variables that a unit defines."""
    for entry in scope.iter_children():
        if entry.tag == "DW_TAG_namespace":
            yield from _declarations(entry)
        elif entry.tag in ("DW_TAG_subprogram", "DW_TAG_variable") and "DW_AT_declaration" not in entry.attributes:
            yield entry
