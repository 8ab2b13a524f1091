"""Reads a conf and the files that it includes into one tree. What the directives mean is left to nginx."""

from __future__ import annotations

import glob
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from proberlib.conf.syntax import MAX_CONF_BYTES, Token, read_text, tokens
from proberlib.conf.tree import Conf, Directive, File
from proberlib.errors import ProberError, UsageError

_MAX_DEPTH = 64
_MAX_FILES = 20_000
_MAX_TOTAL_BYTES = 4 * MAX_CONF_BYTES

Fill = Callable[[Path, str], File]
Find = Callable[[str], Sequence[Path]]
"""Given the argument of an `include`, the files that it stands for, in order."""
Read = Callable[[Path], str]


def read_conf(
    path: Path, text: str | None = None, *, fill: Fill = File, find: Find | None = None, read: Read = read_text
) -> Conf:
    """`text` stands in for the file's contents. `fill` replaces the placeholders of each file."""
    conf = Conf(fill(path, read(path) if text is None else text))
    _Reader(fill, find or within(path.absolute().parent), read).read(conf.file, conf, ())
    return conf


def within(*folders: Path) -> Find:
    """A relative pattern starts at the first of the folders in which it finds something."""

    def find(pattern: str) -> list[Path]:
        for folder in folders:
            if found := glob.glob(str(Path(glob.escape(str(folder)), pattern))):
                return [Path(name) for name in sorted(found, key=os.fsencode)]
        return []

    return find


def require_sound_syntax(conf: Conf) -> None:
    """We cannot say what a conf writes unless we can read all of it."""
    for file in conf.files():
        if file.fault:
            raise ProberError(f"the conf is malformed\n{file.fault}")


class _Reader:
    def __init__(self, fill: Fill, find: Find, read: Read) -> None:
        self._fill = fill
        self._find = find
        self._read = read
        self._files = self._bytes = 0

    def read(self, file: File, parent: Directive, including: tuple[Path, ...]) -> None:
        including = (*including, Path(os.path.realpath(file.path)))
        for include in _Parser(file, parent).parse():
            for path in self._matches(include):
                if Path(os.path.realpath(path)) in including or len(including) > _MAX_DEPTH:
                    raise UsageError(f"{include.where}: the includes go round in a circle, through {path}")
                include.included.append(self._open(path, include))
                self.read(include.included[-1], include.parent or parent, including)

    def _matches(self, include: Directive) -> Sequence[Path]:
        if "[:" in include.first or "\\" in include.first:
            raise UsageError(f"{include.where}: cannot follow a pattern with a backslash or a [:class:]; simplify it")
        return self._find(include.first.replace("[^", "[!"))

    def _open(self, path: Path, include: Directive) -> File:
        try:
            if os.path.exists(path) and path.is_fifo():
                raise UsageError(f"{path} is a pipe, which can be read only once")
            text = self._read(path)
        except UsageError as error:
            raise UsageError(f"{include.where}: {error}") from None
        self._files, self._bytes = self._files + 1, self._bytes + len(text)
        if self._files > _MAX_FILES or self._bytes > _MAX_TOTAL_BYTES:
            limits = f"{_MAX_FILES:,} files or {_MAX_TOTAL_BYTES >> 20} MiB"
            raise UsageError(f"{include.where}: the conf includes more than {limits}")
        return self._fill(path, text)


class _Parser:
    """Fills one file's directives. It reads on after an error, which it notes in nginx's words."""

    def __init__(self, file: File, parent: Directive) -> None:
        self._file = file
        self._parent = parent
        self._open: list[Directive] = []
        self._includes: list[Directive] = []
        self._depth = len(parent.context)
        self._offset, self._line = 0, 1

    def parse(self) -> list[Directive]:
        """Return the file's includes."""
        words: list[Token] = []
        for token in tokens(self._file.text):
            if token.kind in ("mark", "script"):
                self._end_statement(words, token)
                words = []
            elif token.kind != "comment":
                words.append(token)
        if words or self._open:
            expected = '";" or "}"' if words else '"}"'
            self._note_fault(f"unexpected end of file, expecting {expected}", len(self._file.text))
        return self._includes

    def _end_statement(self, words: list[Token], mark: Token) -> None:
        if mark.text == "}" and self._open and not words:
            block = self._open.pop()
            assert block.span
            block.span = (*block.span[:2], mark.start)
        elif mark.text == "}" or not words:
            self._note_fault(f'unexpected "{mark.text}"', mark.start)
        else:
            self._add(words, mark)

    def _add(self, words: list[Token], mark: Token) -> None:
        written = tuple(token.word for token in words)
        parent = self._parent
        siblings: list[Directive] | None = self._file.directives
        if self._open:
            parent = self._open[-1]
            siblings = parent.body
        directive = Directive(written[0], written[1:], self._file, self._line_at(words[0].start), parent)
        directive.written, directive.span = written, (words[0].start, mark.start, mark.end - 1)
        assert siblings is not None
        siblings.append(directive)
        if mark.kind == "script":
            directive.script = mark.text[1:-1]
        elif mark.text == "{":
            directive.body = []
            self._open.append(directive)
            if self._depth + len(self._open) > _MAX_DEPTH:
                raise UsageError(f"{directive.where}: blocks are nested more than {_MAX_DEPTH} deep")
        elif directive.name == "include" and len(directive.arguments) == 1:
            self._includes.append(directive)

    def _line_at(self, offset: int) -> int:
        self._line += self._file.text.count("\n", self._offset, offset)
        self._offset = offset
        return self._file.user_line(self._line)

    def _note_fault(self, message: str, offset: int) -> None:
        self._file.fault = self._file.fault or f"{message} in {self._file.path}:{self._line_at(offset)}"
