"""The Lua that stands in a conf, and the padding by which the tracer tells one block of it from another.

The Lua module names a block by its directive, the end of its file's name and its line, which two blocks can share. It
also compiles identical blocks only once, under the name of whichever ran first. So in our copy of the conf a block may
begin with carriage returns, which are lines to Lua but not to nginx, and with blanks, which make its text its own.
"""

from __future__ import annotations

import re
from bisect import bisect_left
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from proberlib.conf.syntax import tokens
from proberlib.conf.tree import Conf, Directive, File

_DIRECTIVE = re.compile(r"\w+_by_lua(_block)?")
# The module cuts off the start of a file's name, to fit it into so many characters with the tag and the line.
_ROOM_IN_NAME = 53
_BITS_AS_BLANKS = str.maketrans("01", " \t")


class LuaBlock(NamedTuple):
    directive: Directive
    tag: str
    """Such as "content_by_lua"."""
    code: str
    offset: int
    """Where the code begins in the file's text."""
    first_line: int
    last_line: int
    """Both are counted in that text, with its placeholders filled."""
    skipped_lines: int = 0
    """Lua counts its lines from one more than this."""
    twins: int = 0
    """The number of earlier blocks with the same code."""

    @property
    def padding(self) -> str:
        if not (self.skipped_lines or self.twins):
            return ""
        # Without a blank between them, Lua would take a carriage return and a line feed for one line.
        return "\r" * self.skipped_lines + f"{self.twins:b}".translate(_BITS_AS_BLANKS)


def lua_blocks(conf: Conf) -> list[LuaBlock]:
    """In the order of the conf. A file that is included twice has its blocks here once."""
    blocks: dict[tuple[Path, int], LuaBlock] = {}
    lines_taken: Counter[object] = Counter()
    seen: Counter[object] = Counter()
    line_ends: dict[File, list[int]] = {}
    for directive in conf.walk():
        if not (directive.span and _DIRECTIVE.fullmatch(directive.name)):
            continue
        if directive.file not in line_ends:
            line_ends[directive.file] = [end.start() for end in re.finditer("\n", directive.file.text)]
        block = _block_of(directive, line_ends[directive.file])
        if block is None or (directive.file.path, block.offset) in blocks:
            continue
        file_name = "nginx.conf" if directive.file is conf.file else directive.file.path.name
        kept = _ROOM_IN_NAME - len(f"{block.tag}{block.first_line}")
        name, text = (block.tag, file_name[-kept:], block.first_line), (block.tag, block.code)
        blocks[directive.file.path, block.offset] = block._replace(skipped_lines=lines_taken[name], twins=seen[text])
        lines_taken[name] += block.code.count("\n") + 1
        seen[text] += 1
    return list(blocks.values())


def _block_of(directive: Directive, line_ends: list[int]) -> LuaBlock | None:
    """`line_ends` are the offsets of the line feeds in its file."""
    assert directive.span
    text = directive.file.text
    start, mark, end = directive.span
    if directive.script is not None:
        code, offset = directive.script, mark + 1
    elif strings := [token for token in tokens(text[start:mark]) if token.kind == "quoted"]:
        code, offset = strings[0].word, start + strings[0].start + 1
    else:
        return None
    first_line, last_line = bisect_left(line_ends, offset) + 1, bisect_left(line_ends, end) + 1
    return LuaBlock(directive, directive.name.removesuffix("_block"), code, offset, first_line, last_line)
