"""Splits conf text into tokens as nginx does, and writes words that nginx reads back."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from proberlib.errors import UsageError
from proberlib.text import read_up_to

MAX_CONF_BYTES = 16 << 20

_QUOTED = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_TOKEN = re.compile(
    rf"(?P<comment>#[^\n]*)|(?P<mark>[;{{}}])|(?P<quoted>{_QUOTED})|(?P<unfinished>[\"'].*)"
    r"|(?P<bare>(?:\\.|\$\{+|[^ \t\r\n;{])+)",
    re.DOTALL,
)
_ESCAPE = re.compile(r"""\\(["'\\trn])""")
_CONTROLS = {"t": "\t", "r": "\r", "n": "\n"}
_ESCAPED = str.maketrans({"\\": "\\\\", '"': '\\"', "\t": "\\t", "\r": "\\r", "\n": "\\n"})

# In a script, "#" may be an operator, and its comments and strings may hold any brace.
_SCRIPT_DIRECTIVE = re.compile(r"\w+_by_([a-z]+)_block")
_ONE_LINE_STRING = r""""(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'"""
_LUA_TOKEN = re.compile(rf"(?:--)?\[(=*)\[.*?\]\1\]|--[^\n]*|{_ONE_LINE_STRING}|[{{}}]", re.DOTALL)
_OTHER_SCRIPT_TOKEN = re.compile(rf"{_ONE_LINE_STRING}|[{{}}]", re.DOTALL)


class Token(NamedTuple):
    kind: Literal["bare", "quoted", "mark", "comment", "script", "unfinished"]
    """A mark is a semicolon or a brace. A script is a whole block of Lua or the like, with its braces."""
    text: str
    start: int

    @property
    def end(self) -> int:
        return self.start + len(self.text)

    @property
    def word(self) -> str:
        """What a directive receives."""
        text = self.text[1:-1] if self.kind == "quoted" else self.text
        if "\\" not in text:
            return text
        return _ESCAPE.sub(lambda escape: _CONTROLS.get(escape[1], escape[1]), text)


def tokens(text: str) -> Iterator[Token]:
    position, language = 0, None
    while match := _TOKEN.search(text, position):
        token = Token(match.lastgroup, match[0], match.start())  # type: ignore[arg-type]
        if token.text == "{" and language:
            token = _script(text, token.start, language)
        if token.kind in ("mark", "script"):
            language = None
        elif token.text.endswith("_block") and (script := _SCRIPT_DIRECTIVE.fullmatch(token.text)):
            language = script[1]
        position = token.end
        yield token


def _script(text: str, start: int, language: str) -> Token:
    depth = 0
    pattern = _LUA_TOKEN if language == "lua" else _OTHER_SCRIPT_TOKEN
    for match in pattern.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(match[0], 0)
        if depth == 0:
            return Token("script", text[start : match.end()], start)
    return Token("unfinished", text[start:], start)


def quote(value: str | Path) -> str:
    """One word, on one line."""
    text = str(value)
    if re.fullmatch(r"[\w/.,+:=@$*\[\]-]+", text):
        return text
    return f'"{text.translate(_ESCAPED)}"'


def variables_in(word: str) -> list[str]:
    return re.findall(r"\$\{?(\w+)", word)


def read_text(path: Path) -> str:
    """The file without a BOM and with LF line ends. Any other byte survives `write_text` unchanged."""
    data = read_up_to(path, MAX_CONF_BYTES)
    if b"\0" in data:
        raise UsageError(f"{path} holds NUL bytes, as UTF-16 does; save it as UTF-8")
    return os.fsdecode(data).replace("\r\n", "\n").replace("\r", "\n")


def write_text(path: Path, text: str) -> None:
    path.write_bytes(os.fsencode(text))
