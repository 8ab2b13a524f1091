"""Leads from a line as Lua names it to the line that the user wrote, and gives that a name which outlasts edits.

Lua knows a file by its path in our prefix, and a block by a line of our copy of the conf. The user knows their own
file, a flag such as --location, or a block of a test file.

The lasting name is made of the text of the line, and of what encloses it. It holds no line number and no folder, so it
is the same in every checkout, and after an edit to any other line.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from proberlib.conf.copies import Copies
from proberlib.conf.lua_blocks import LuaBlock, lua_blocks
from proberlib.conf.syntax import read_text
from proberlib.conf.tree import Directive
from proberlib.errors import UsageError

# Before version 0.10.21, and for what runs once, the name of a block is its tag alone.
_BLOCK_NAME = re.compile(r"(?P<tag>\w+_by_lua)(?:\((?:\.\.\.)?(?P<file>.*):(?P<line>\d+)\))?")
# Ports and paths differ between runs, and stand where the user wrote a placeholder or a variable.
_PASSING = re.compile(r"@[A-Z_]+@|\$TEST_NGINX_\w+|/[\w./-]+|\d{4,}|\s")


class Excerpt(NamedTuple):
    """A text of the user's, from which we made a part of the conf or a file in the prefix."""

    name: str
    """The absolute path of its file, or the name of its flag."""
    text: str
    first_line: int = 1
    title: str = ""


class UsersLine(NamedTuple):
    file: str
    """An absolute path or, where there is no file, a name."""
    line: int
    lasting_name: str


class LuaSources:
    def __init__(self, copies: Copies, cwd: Path, excerpts: Sequence[Excerpt], originals: Mapping[Path, Path]) -> None:
        """`cwd` is nginx's. `originals` gives, for each folder that nginx sees as a copy, the user's own."""
        self._copies = copies
        self._cwd = cwd
        self._excerpts = excerpts
        self._originals = originals
        self._blocks = lua_blocks(copies.conf)

    def find(self, chunk: str, line: int, function_line: int) -> UsersLine:
        """`function_line` is where the function begins that holds the line, or 0 outside any."""
        name = _BLOCK_NAME.fullmatch(chunk)
        if name is None:
            return self._in_file(chunk, line, function_line)
        for block in self._blocks:
            index = line - block.skipped_lines - 1
            if 0 <= index <= block.code.count("\n") and self._is_called(block, name):
                return self._in_block(block, index)
        return UsersLine(chunk, line, f"{name['tag']} {line}")

    def _is_called(self, block: LuaBlock, name: re.Match[str]) -> bool:
        if name["tag"] != block.tag:
            return False
        if not name["file"]:
            return True
        # Older versions of the module, and the one for streams, give the line at which the block ends.
        is_on_line = int(name["line"]) in (block.first_line, block.last_line)
        return is_on_line and any(str(path).endswith(name["file"]) for path in self._copies.of(block.directive.file))

    def _in_block(self, block: LuaBlock, index: int) -> UsersLine:
        lines, scope = block.code.split("\n"), self._scope(block)
        earlier = self._blocks[: self._blocks.index(block)]
        before = [line for other in earlier if self._scope(other) == scope for line in other.code.split("\n")]
        lasting_name = _lasting_name(scope, [*before, *lines[: index + 1]])

        file = block.directive.file
        line = file.user_line(block.first_line + index)
        is_made_by_us = file.path.is_relative_to(self._copies.prefix)
        if is_made_by_us or "@PROBER_" in "".join(_lines_of(file.path)[line - 1 : line]):
            twins = sum(other.code == block.code for other in earlier)
            return self._in_excerpts(lines, index, lasting_name, twins) or UsersLine(block.tag, index + 1, lasting_name)
        return UsersLine(os.path.abspath(file.path), line, lasting_name)

    def _scope(self, block: LuaBlock) -> str:
        """Its directive and the blocks around that, within its own file, which may be included from anywhere."""
        file = block.directive.file
        around = [outer for outer in block.directive.outwards() if outer.file is file and outer.body is not None]
        file_name = "" if file is self._copies.conf.file else file.path.name
        return repr([file_name, block.tag, *map(_heading, around)])

    def _in_file(self, chunk: str, line: int, function_line: int) -> UsersLine:
        path = Path(os.path.realpath(self._cwd / chunk))
        lines = _lines_of(path)
        if line > len(lines):
            # It is bytecode, or a chunk that the program named by itself.
            return UsersLine(chunk, line, f"{path.name} {line}")
        heading = _gist(lines[function_line - 1]) if function_line else ""
        lasting_name = _lasting_name(f"{path.name} {heading}", lines[max(0, function_line - 1) : line])
        # The prefix may lie within one of the copied folders.
        prefix = self._copies.prefix.resolve()
        if path.is_relative_to(prefix):
            in_prefix = UsersLine(str(path.relative_to(prefix)), line, lasting_name)
            return self._in_excerpts(lines, line - 1, lasting_name) or in_prefix
        for copy, original in self._originals.items():
            if path.is_relative_to(copy.resolve()):
                return UsersLine(str(original / path.relative_to(copy.resolve())), line, lasting_name)
        return UsersLine(str(path), line, lasting_name)

    def _in_excerpts(self, lines: Sequence[str], index: int, lasting_name: str, twins: int = 0) -> UsersLine | None:
        """Where `lines[index]` stands with the most of its neighbours. `twins` equally good places are passed over."""
        sought = list(map(_gist, lines))
        places: list[tuple[int, UsersLine]] = []
        for excerpt in self._excerpts:
            written = dict(enumerate(map(_gist, excerpt.text.split("\n"))))
            for number in [number for number, text in written.items() if sought[index] in text]:
                likeness = sum(text in written.get(at, "") for at, text in enumerate(sought, number - index))
                name = f"{excerpt.title} {lasting_name}"
                places.append((likeness, UsersLine(excerpt.name, excerpt.first_line + number, name)))
        most = max((likeness for likeness, _ in places), default=0)
        best = [place for likeness, place in places if likeness == most]
        return best[min(twins, len(best) - 1)] if best else None


def _heading(block: Directive) -> str:
    if block.name == "server":
        return " ".join(["server", *(name for names in block.children("server_name") for name in names.written[1:])])
    return " ".join(block.written)


def _gist(line: str) -> str:
    return _PASSING.sub("", line)


def _lasting_name(scope: str, lines: Sequence[str]) -> str:
    """Of the last of the lines. Those that read the same are numbered."""
    gists = list(map(_gist, lines))
    return f"{scope} {gists[-1]} {gists.count(gists[-1])}"


def _lines_of(path: Path) -> list[str]:
    with suppress(UsageError):
        if os.path.isfile(path):
            return read_text(path).split("\n")
    return []
