"""Spells a PCRE expression as Python's `re` does. What Python lacks becomes something that matches no more than it."""

from __future__ import annotations

import re
import string
from collections.abc import Iterator

_TOKEN = re.compile(
    r"""\\Q.*?(?:\\E|$) | \\[pP](?:\{[^}]*\}|\w) | \\[xo]\{\w+\} | \\c. | \\[gk](?:\{[^}]*\}|<\w+>|'\w+'|-?\d+) | \\.
    | \[:\^?\w+:\]
    | \(\?\#[^)]*\) | \(\*\w+(?:[=:][^)]*)?\) | \(\?[a-zA-Z^-]+\) | \(\?[a-zA-Z^-]+:
    | \(\?P?[<']\w+[>'] | \(\?[>|]
    | \{\d+(?:,\d*)?\} | .""",
    re.VERBOSE | re.DOTALL,
)
_PUNCTUATION = re.escape(string.punctuation)
# nginx matches bytes, and a path of ours is ASCII wherever it can be.
_MEMBERS = {
    "alpha": "a-zA-Z",
    "digit": "0-9",
    "alnum": "a-zA-Z0-9",
    "xdigit": "0-9a-fA-F",
    "lower": "a-z",
    "upper": "A-Z",
    "word": r"\w",
    "space": r"\s",
    "blank": r" \t",
    "punct": _PUNCTUATION,
    "cntrl": r"\x00-\x1f",
    "graph": "!-~",
    "print": " -~",
    "ascii": r"\x00-\x7f",
    "h": r" \t",
    "v": r"\n-\r",
    "L": "a-zA-Z",
    "Ll": "a-z",
    "Lu": "A-Z",
    "L&": "a-zA-Z",
    "Latin": "a-zA-Z",
    "N": "0-9",
    "Nd": "0-9",
    "P": r"\-_.,!/:;@",
    "Pd": r"\-",
    "Pc": "_",
    "S": r"+=$~^|<>",
    "Z": " ",
    "Zs": " ",
    "Any": r"\s\S",
    "Xan": "a-zA-Z0-9",
    "Xwd": r"\w",
    "Xsp": r"\s",
    "Xps": r"\s",
}
_OF_ANOTHER_SCRIPT = "\u0100"
_ESCAPES = {
    **dict.fromkeys((r"\K", r"\G", r"\E"), ""),
    **dict.fromkeys((r"\N", r"\C", r"\X"), "."),
    r"\z": r"\Z",
    r"\R": r"\n",
    r"\e": r"\x1b",
}


def in_python(expression: str) -> str:
    return "".join(_Speller(expression).pieces())


class _Speller:
    def __init__(self, expression: str) -> None:
        self._tokens: Iterator[str] = iter(_TOKEN.findall(expression))
        self._is_extended = False
        self._groups: list[str] = []
        """The names of those that have begun, in order."""

    def pieces(self) -> Iterator[str]:
        follows_quantifier = False
        for token in self._tokens:
            if self._is_extended and token == "#":
                self._skip_line()
            elif (self._is_extended and token.isspace()) or (follows_quantifier and token == "+"):
                # An example has no use for a possessive quantifier.
                follows_quantifier = False
            else:
                yield self._piece(token)
                follows_quantifier = bool(re.fullmatch(r"[*+?]|\{.+\}", token))

    def _skip_line(self) -> None:
        for token in self._tokens:
            if token == "\n":
                return

    def _piece(self, token: str) -> str:
        if token == "[":
            return self._set()
        if token.startswith("("):
            return self._group(token)
        if members := _members_of(token):
            return f"[{members}]"
        if re.match(r"\\[gk].", token):
            return self._reference(token[2:].strip("{}<>'"))
        return _escape(token)

    def _set(self) -> str:
        text = "["
        for token in self._tokens:
            # A bracket that comes first is a member.
            if token == "]" and text not in ("[", "[^"):
                return f"{text}]"
            if token.startswith(("(", "{")) or token in ("[", "]"):
                text += re.escape(token)
            else:
                text += _members_of(token) or _escape(token)
        return text

    def _group(self, token: str) -> str:
        if token == "(":
            return token
        if named := re.fullmatch(r"\(\?P?[<'](\w+)[>']", token):
            # PCRE can let two groups have one name.
            if named[1] in self._groups:
                return "("
            self._groups.append(named[1])
            return f"(?P<{named[1]}>"
        if token.startswith(("(?#", "(*")):
            return ""
        if "x" in token.partition("-")[0]:
            self._is_extended = True
        # An example has the letters as they are written, so it matches whatever the other flags say.
        return "" if token.endswith(")") else "(?:"

    def _reference(self, name: str) -> str:
        if name in self._groups:
            return f"(?P={name})"
        return rf"(?:\{name})"


def _members_of(token: str) -> str | None:
    """If it stands for a class of characters that Python does not know: what to put in a set for it."""
    if found := re.fullmatch(r"\[:(\^?)(\w+):\]|\\([hv])|\\p\{?(\^?)([^}]+)\}?", token, re.IGNORECASE):
        name = found[2] or found[5] or found[3].lower()
        members = _MEMBERS.get(name, _OF_ANOTHER_SCRIPT)
        if bool(found[1] or found[4]) == token[1].isupper():
            return members
        return re.escape("".join(re.findall(f"[^{members}]", string.printable)))
    return None


def _escape(token: str) -> str:
    if token.startswith(r"\Q"):
        return re.escape(token[2:].removesuffix(r"\E"))
    if number := re.fullmatch(r"\\x\{([0-9a-fA-F]{1,4})\}|\\o\{([0-7]{1,5})\}", token):
        return re.escape(chr(int(number[1], 16) if number[1] else int(number[2], 8)))
    if re.fullmatch(r"\\c.", token):
        return re.escape(chr(ord(token[2].upper()[0]) ^ 0x40))
    return _ESCAPES.get(token, token)
