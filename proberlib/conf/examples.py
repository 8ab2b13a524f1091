"""Makes up texts that a regular expression may match. They are guesses: nginx says where each one lands."""

from __future__ import annotations

import importlib
import re
import string
import sys
import warnings
from collections.abc import Iterable
from typing import Any

# The standard library has the only parser of expressions that hands out its tree.
_parser = importlib.import_module("re._parser" if sys.version_info >= (3, 11) else "sre_parse")
_VARIANTS = 3
_MAX_LENGTH = 2000
_PREFERRED = f"a1{string.ascii_letters}{string.digits}-_./~ {string.punctuation}"
_CATEGORIES = {"DIGIT": r"\d", "NOT_DIGIT": r"\D", "WORD": r"\w", "NOT_WORD": r"\W", "SPACE": r"\s", "NOT_SPACE": r"\S"}
_POSIX_CLASSES = {
    "alpha": "a-zA-Z",
    "digit": "0-9",
    "alnum": "a-zA-Z0-9",
    "xdigit": "0-9a-fA-F",
    "lower": "a-z",
    "upper": "A-Z",
}


def examples(expression: str) -> list[str]:
    """The first takes each first alternative, and the next ones take later alternatives and the optional parts."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = _parser.parse(in_python(expression))
        return list(dict.fromkeys(_Writer(variant).write(tree) for variant in range(_VARIANTS)))
    except (re.error, OverflowError, RecursionError):
        return []


def in_python(expression: str) -> str:
    """PCRE spells a few things otherwise."""
    for name, members in _POSIX_CLASSES.items():
        expression = expression.replace(f"[:{name}:]", members)
    expression = re.sub(r"\(\?[<'](\w+)[>']", r"(?P<\1>", expression).replace("(?>", "(?:")
    return re.sub(r"(?<!\\)([+*?])\+", r"\1", expression).replace(r"\z", r"\Z").replace("(?i)", "")


class _Writer:
    def __init__(self, variant: int) -> None:
        self._variant = variant
        self._groups: dict[int, str] = {}

    def write(self, nodes: Iterable[tuple[object, Any]]) -> str:
        return "".join(self._node(str(kind), value) for kind, value in nodes)

    def _node(self, kind: str, value: Any) -> str:
        match kind:
            case "LITERAL":
                return chr(value)
            case "ANY" | "NOT_LITERAL":
                return "b" if value == ord("a") else "a"
            case "IN":
                return next((letter for letter in _PREFERRED if _is_in(letter, value)), "")
            case "BRANCH":
                return self.write(value[1][self._variant % len(value[1])])
            case "SUBPATTERN":
                self._groups[value[0]] = self.write(value[-1])
                return self._groups[value[0]]
            case "GROUPREF":
                return self._groups.get(value, "")
            case "MAX_REPEAT" | "MIN_REPEAT" | "POSSESSIVE_REPEAT":
                least, most, nodes = value
                text, times = self.write(nodes), min(most, max(least, self._variant))
                if len(text) * times > _MAX_LENGTH:
                    raise OverflowError
                return text * int(times)
        return ""


def _is_in(letter: str, members: list[tuple[object, Any]]) -> bool:
    def holds(kind: str, value: Any) -> bool:
        if kind == "CATEGORY":
            return bool(re.match(_CATEGORIES[str(value).removeprefix("CATEGORY_")], letter))
        if kind == "RANGE":
            return bool(value[0] <= ord(letter) <= value[1])
        return bool(value == ord(letter))

    is_member = any(holds(str(kind), value) for kind, value in members)
    if str(members[0][0]) == "NEGATE":
        return not is_member
    return is_member
