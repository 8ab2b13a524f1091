"""What a `*_pass` directive names, and in which protocol."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from proberlib.conf.syntax import variables_in
from proberlib.conf.tree import Directive

_SPOKEN = {
    **{f"{name}_pass": name for name in ("fastcgi", "scgi", "uwsgi", "memcached", "redis")},
    "proxy_pass": "http",
    "grpc_pass": "http",
    "memc_pass": "memcached",
    "redis2_pass": "redis",
}
# After one of these, what follows in a URL is no longer part of its host.
_HOST_END = re.compile(r"[/?]|\$\{?(?:request_uri|uri|document_uri|is_args)\b")
# No variable has this name.
_CODE = "{}"
_PIECE_OF_A_NAME = re.compile(r"[\w.-]+")


class PassTarget(NamedTuple):
    scheme: str
    """With its slashes."""
    host: str
    """With its port."""
    uri: str


def is_pass(directive: Directive) -> bool:
    """Some modules' `*_pass` names a location, or is a switch."""
    is_target = directive.first not in ("", "on", "off") and not directive.first.startswith(("/", "@"))
    return directive.name.endswith("_pass") and is_target


def protocol_of(directive: Directive) -> str | None:
    """What a `*_pass` speaks, or None if no fake upstream does."""
    if directive.context[:1] == ("stream",):
        return "echo"
    return _SPOKEN.get(directive.name)


def split_target(written: str) -> PassTarget:
    before, slashes, after = written.partition("://")
    scheme, rest = "", written
    if slashes and "/" not in before:
        scheme, rest = before + slashes, after
    if rest.lower().startswith("unix:"):
        path, _, uri = rest[5:].partition(":")
        return PassTarget(scheme, f"unix:{path}", uri)
    if end := _HOST_END.search(rest, 1):
        return PassTarget(scheme, rest[: end.start()], rest[end.start() :])
    return PassTarget(scheme, rest, "")


class Mentions:
    """Which names and numbers the conf may put into a target that has variables. Code may compute any other."""

    def __init__(self, section: Directive) -> None:
        self._in_blocks: dict[Directive, dict[str, list[str]]] = {}
        self._in_tables: dict[str, list[str]] = {}
        for table in section.children("map", "geo", "split_clients"):
            values = [line.arguments[-1] for line in table.children() if line.arguments]
            for variable in table.arguments[-1:]:
                self._in_tables.setdefault(variable.lstrip("$"), []).extend(values)

    def of(self, directive: Directive) -> str:
        """Its target and the values of the variables in it, in lower case and with a line for each."""
        around = [block for block in directive.outwards() if block.name in ("location", "server")]
        texts = [directive.first, *(code for block in around for code in self._within(block).get(_CODE, ()))]
        pending = variables_in(directive.first)
        met: set[str] = set()
        while pending:
            if (name := pending.pop()) not in met:
                met.add(name)
                values = self._values_of(name, around)
                texts += values
                pending += [variable for value in values for variable in variables_in(value)]
        return "\n".join(texts).lower()

    def _values_of(self, name: str, around: Sequence[Directive]) -> list[str]:
        """Locations often use one name for their different upstreams, so the nearest that sets it counts."""
        for block in around:
            if values := self._within(block).get(name):
                return values
        return self._in_tables.get(name, [])

    def _within(self, block: Directive) -> dict[str, list[str]]:
        """What each variable is set to in it, at any depth, and its own blocks of code."""
        if block not in self._in_blocks:
            values = {_CODE: [child.script for child in block.children() if child.script]}
            for other in block.walk():
                if other.name.startswith("set") and other.first.startswith("$"):
                    values.setdefault(other.first[1:], []).extend([*other.arguments[1:], other.script or ""])
            self._in_blocks[block] = values
        return self._in_blocks[block]


class Names:
    """Tells which of many names a text may mention, without searching it for each."""

    def __init__(self, names: Iterable[str]) -> None:
        self._by_piece: dict[str, list[tuple[int, str]]] = {}
        for position, name in enumerate(names):
            longest = max(_PIECE_OF_A_NAME.findall(name.rpartition(":")[0] or name), key=len, default="")
            self._by_piece.setdefault(longest, []).append((position, name))

    def candidates_in(self, text: str) -> list[str]:
        """In their first order. A port need not be mentioned with its host."""
        pieces = {"", *_PIECE_OF_A_NAME.findall(text)}
        return [name for _, name in sorted(entry for piece in pieces for entry in self._by_piece.get(piece, ()))]


def is_mentioned(word: str, mentions: str) -> bool:
    return word in mentions and bool(re.search(rf"(?<![\w.$-]){re.escape(word)}(?![\w.-])", mentions))
