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

from proberlib.probe import symbols
from proberlib.probe.image import Image, image_of
from proberlib.trace.code_map import CodeMap, CodeUnit, Function, SourceFile, SourceLine
from proberlib.trace.dwarf import BAD_DWARF, debug_file, dwarf_of
from proberlib.trace.dwarf_entries import Attribute, DwarfEntry, DwarfUnit, Tag
from proberlib.trace.dwarf_line_table import line_table_of
from proberlib.trace.stack import Untraceable

_SYSTEM_FOLDERS = ("/usr/include/", "/usr/lib/", "/usr/local/include/", "/rustc/")
_CORE_HEADER = "/src/core/ngx_core.h"
_DECLARING = frozenset({Tag.NAMESPACE, Tag.FUNCTION, Tag.VARIABLE})
_NO_LINES_IN_NGINX = "it is built into an nginx that has no debug information; build that with -g"


def read_code_map(path: str, *, is_nginx: bool = False, folder: Path | None = None) -> CodeMap:
    """With a `folder`, only the files in it count. Raises Untraceable."""
    try:
        image = image_of(path)
        reader = _LineReader(image, is_nginx, folder)
        for unit in dwarf_of(path).units:
            reader.read(unit)
        if reader.lines:
            return reader.code_map()
        if is_nginx:
            raise Untraceable(_NO_LINES_IN_NGINX)
        return _functions_only(path, image)
    except BAD_DWARF as error:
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
        self._own_files_by_unit: dict[DwarfUnit, dict[int, SourceFile]] = {}

    def read(self, unit: DwarfUnit) -> None:
        """A unit is one compiled source file."""
        files = self._own_files(unit)
        if not files:
            return
        text = self._image.sections.get(".text", range(0))
        for addresses, rows in line_table_of(unit).sequences:
            if addresses.start not in text:
                continue
            for address, file, line, is_statement in rows:
                if is_statement and line and file in files:
                    self.lines[SourceLine(files[file], line)].append(address - self._image.first_address)
        for entry in _declarations(unit.top):
            name, declared = entry.holder_of(Attribute.NAME).text(Attribute.NAME), self._declaring_line(entry)
            if name is None or declared is None:
                continue
            if entry.tag == Tag.VARIABLE:
                self._variables.append(os.fsdecode(name))
            else:
                self._names[declared] = os.fsdecode(name)

    def _declaring_line(self, entry: DwarfEntry) -> SourceLine | None:
        """None unless it is in a file of the module's own. With -flto or dwz, another unit may be the one to say."""
        holder = entry.holder_of(Attribute.DECLARED_FILE)
        files, file = self._own_files(holder.unit), holder.number(Attribute.DECLARED_FILE)
        line = entry.holder_of(Attribute.DECLARED_LINE).number(Attribute.DECLARED_LINE)
        if file is None or file not in files or not line:
            return None
        return SourceLine(files[file], line)

    def _own_files(self, unit: DwarfUnit) -> dict[int, SourceFile]:
        """By the numbers that this unit gives them."""
        if unit not in self._own_files_by_unit:
            self._own_files_by_unit[unit] = self._find_own_files(unit)
        return self._own_files_by_unit[unit]

    def _find_own_files(self, unit: DwarfUnit) -> dict[int, SourceFile]:
        files = {number: SourceFile(name, path or name) for number, (name, path) in line_table_of(unit).files.items()}
        paths = [f"/{file.path.lstrip('/')}" for file in files.values()]
        roots = [path.removesuffix(_CORE_HEADER) for path in paths if path.endswith(_CORE_HEADER)]
        if self._is_nginx and not (roots or self._folder):
            # This is a library that was linked into nginx, such as OpenSSL.
            return {}
        foreign = (*_SYSTEM_FOLDERS, *(f"{root}/{folder}/" for root in roots for folder in ("src", "objs")))

        own = {}
        for (number, file), path in zip(files.items(), paths, strict=True):
            if not path.startswith(foreign) and self._is_in_folder(Path(path)):
                own[number] = self._files.setdefault(path, file)
        return own

    def _is_in_folder(self, path: Path) -> bool:
        if self._folder is None:
            return True
        # A build names a folder with a `=` in its path through a link.
        return path.is_relative_to(self._folder) or path.resolve().is_relative_to(self._folder)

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


def _declarations(scope: DwarfEntry) -> Iterator[DwarfEntry]:
    """The functions and the global variables that a unit defines."""
    for entry in scope.children(_DECLARING, with_declarations=False):
        if entry.tag == Tag.NAMESPACE:
            yield from _declarations(entry)
        else:
            yield entry
