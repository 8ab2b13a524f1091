"""Reads enough of an nginx conf to say which directives it sets. Judging its syntax is left to nginx."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from proberlib.errors import UsageError
from proberlib.text import read_up_to

MAX_CONF_BYTES = 16 << 20
_MAX_INCLUDE_DEPTH = 8

_QUOTED = r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'"""
_TOKEN = re.compile(rf"#[^\n]*|[;{{}}]|{_QUOTED}|(?:\\.|\$\{{|[^\s;{{])+", re.DOTALL)
# Inside a Lua block "#" is an operator, and comments and strings may hold any brace.
_LUA_TOKEN = re.compile(rf"(?:--)?\[(=*)\[.*?\]\1\]|--[^\n]*|{_QUOTED}|[{{}}]", re.DOTALL)


class Directive(NamedTuple):
    context: tuple[str, ...]
    name: str
    arguments: tuple[str, ...]
    end: int
    """The offset, in its own file, of its semicolon or closing brace."""


def read_text(path: Path) -> str:
    """The file without a BOM and with LF line ends. Any other byte survives `write_text` unchanged."""
    data = read_up_to(path, MAX_CONF_BYTES)
    if b"\0" in data:
        raise UsageError(f"{path} holds NUL bytes, as UTF-16 does; save it as UTF-8")
    return re.sub(r"\r\n?", "\n", os.fsdecode(data))


def write_text(path: Path, text: str) -> None:
    path.write_bytes(os.fsencode(text))


def quote(value: str | Path) -> str:
    text = str(value)
    return text if re.fullmatch(r"[\w/.+:=@-]+", text) else '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'


def quote_words_with(text: str, part: str) -> str:
    """Put quotes around each bare word that holds `part`."""

    def quoted(token: re.Match[str]) -> str:
        return f'"{token[0]}"' if part in token[0] and not re.search("^#|[\"']", token[0]) else token[0]

    return _TOKEN.sub(quoted, text)


def parse(text: str, context: tuple[str, ...] = ()) -> Iterator[Directive]:
    """Every directive; a block comes after its contents, and not at all if it is never closed."""
    blocks: list[list[str]] = []
    words: list[str] = []
    position = 0
    while match := _TOKEN.search(text, position):
        token, position = match[0], match.end()
        if token == "{" and words and words[0].endswith("_by_lua_block"):
            token, position = ";", _end_of_lua(text, position)
        if token == "{":
            blocks.append(words or [""])
            words = []
        elif token in (";", "}"):
            if token == "}":
                words = blocks.pop() if blocks else []
            if words:
                yield Directive((*context, *(block[0] for block in blocks)), words[0], tuple(words[1:]), position - 1)
            words = []
        elif token[0] != "#":
            words.append(re.sub(r"""\\(["'\\])""", r"\1", token[1:-1]) if token[0] in "\"'" else token)


def _end_of_lua(text: str, position: int) -> int:
    depth = 1
    for match in _LUA_TOKEN.finditer(text, position):
        depth += {"{": 1, "}": -1}.get(match[0], 0)
        if depth == 0:
            return match.end()
    return len(text)


class Conf:
    """A conf together with the files that it includes, which resolve against `folder`."""

    def __init__(self, text: str, folder: Path) -> None:
        self._folder = folder
        self.directives = list(self._expand(text, (), ()))

    @classmethod
    def read(cls, path: Path) -> Conf:
        return cls(read_text(path), path.parent)

    def _expand(self, text: str, context: tuple[str, ...], parents: tuple[str, ...]) -> Iterator[Directive]:
        for directive in parse(text, context):
            yield directive
            if directive.name == "include" and directive.arguments and len(parents) < _MAX_INCLUDE_DEPTH:
                for name in sorted(glob.glob(os.path.join(glob.escape(str(self._folder)), directive.arguments[0]))):
                    if name not in parents and os.path.isfile(name):
                        yield from self._expand(read_text(Path(name)), directive.context, (*parents, name))

    def all(self, name: str, *context: str) -> list[tuple[str, ...]]:
        """The arguments of each `name` directly within `context`, which is empty for the main level."""
        return [d.arguments for d in self.directives if d.name == name and d.context == context and d.arguments]

    def value(self, name: str) -> str | None:
        """The first argument of a main-level directive."""
        return next((arguments[0] for arguments in self.all(name)), None)

    def listeners(self) -> list[tuple[str, int, bool]]:
        """The address, the port and whether it speaks TLS, for each TCP listener of the http block."""
        found = []
        for address, *flags in self.all("listen", "http", "server"):
            host, _, port = address.rpartition(":")
            if port.isdecimal() and not address.startswith("unix:") and "quic" not in flags:
                found.append((host.strip("[]"), int(port), "ssl" in flags))
        return found

    def speaks_tls(self, port: int) -> bool:
        return any(tls for _, listening, tls in self.listeners() if listening == port)
