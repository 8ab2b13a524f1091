"""Makes up texts that a regular expression may match. They are guesses: nginx says where each one lands."""

from __future__ import annotations

import importlib
import os
import re
import string
import sys
import warnings
from collections.abc import Iterable
from typing import Any

from proberlib.conf.pcre import in_python

# The standard library has the only parser of expressions that hands out its tree.
_parser = importlib.import_module("re._parser" if sys.version_info >= (3, 11) else "sre_parse")
_VARIANTS = 3
_MAX_LENGTH = 2000
_BYTES = "".join(map(chr, range(0x80, 0x100)))
_PREFERRED = f"a1{string.ascii_letters}{string.digits}-_./~ {string.punctuation}\t{_BYTES}\n"
_CATEGORIES = {"DIGIT": r"\d", "NOT_DIGIT": r"\D", "WORD": r"\w", "NOT_WORD": r"\W", "SPACE": r"\s", "NOT_SPACE": r"\S"}
_Nodes = Iterable[tuple[object, Any]]


def examples(expression: str) -> list[str]:
    """The first takes each first alternative, and the next ones take later alternatives and the optional parts."""
    # Unless the expression asks for UTF-8, each byte is a character to PCRE.
    is_utf8 = expression.startswith("(*UTF")
    if not is_utf8:
        expression = os.fsencode(expression).decode("latin-1")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = _parser.parse(in_python(expression))
        texts = dict.fromkeys(_Writer(variant).write(tree) for variant in range(_VARIANTS))
    except (re.error, OverflowError, RecursionError):
        return []
    if is_utf8:
        return list(texts)
    return [os.fsdecode(text.encode("latin-1", "replace")) for text in texts]


class _Writer:
    def __init__(self, variant: int) -> None:
        self._variant = variant
        self._groups: dict[int, str] = {}

    def write(self, nodes: _Nodes) -> str:
        text, ahead = "", []
        for kind, value in nodes:
            if str(kind) != "ASSERT":
                text += self._node(str(kind), value)
            elif value[0] > 0:
                ahead.append((len(text), self.write(value[1])))
            elif not text.endswith(behind := self.write(value[1])):
                text += behind
        for start, wanted in ahead:
            text = text[:start] + self._meeting(wanted, text[start:])
        return text

    def _meeting(self, wanted: str, rest: str) -> str:
        """What follows a lookahead: `rest` is from the expression after it. Nobody knows which of them may give way."""
        if rest.startswith(wanted):
            return rest
        if self._variant == 1:
            return wanted + rest
        return wanted + rest[len(wanted) :]

    def _node(self, kind: str, value: Any) -> str:
        match kind:
            case "LITERAL":
                return chr(value)
            case "ANY" | "NOT_LITERAL":
                return "b" if value == ord("a") else "a"
            case "IN":
                named = [chr(member) for sort, member in value if str(sort) == "LITERAL"]
                return next((letter for letter in (*_PREFERRED, *named) if _is_in(letter, value)), "")
            case "BRANCH":
                return self.write(value[1][self._variant % len(value[1])])
            case "SUBPATTERN":
                self._groups[value[0]] = self.write(value[-1])
                return self._groups[value[0]]
            case "GROUPREF":
                return self._groups.get(value, "")
            case "GROUPREF_EXISTS":
                group, if_matched, otherwise = value
                return self.write(if_matched if group in self._groups else otherwise or ())
            case "MAX_REPEAT" | "MIN_REPEAT" | "POSSESSIVE_REPEAT":
                least, most, nodes = value
                times = min(most, max(least, self._variant))
                text = self.write(nodes) if times else ""
                if len(text) * times > _MAX_LENGTH:
                    raise OverflowError
                return text * int(times)
        return ""


def _is_in(letter: str, members: list[tuple[object, Any]]) -> bool:
    def holds(kind: str, value: Any) -> bool:
        if kind == "CATEGORY":
            return bool(re.match(_CATEGORIES[str(value).removeprefix("CATEGORY_")], letter, re.ASCII))
        if kind == "RANGE":
            return bool(value[0] <= ord(letter) <= value[1])
        return bool(value == ord(letter))

    is_member = any(holds(str(kind), value) for kind, value in members)
    if str(members[0][0]) == "NEGATE":
        return not is_member
    return is_member
