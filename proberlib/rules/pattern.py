"""POSIX extended regular expressions, read as the C library's `regcomp` reads them.

The `regex` library knows the character classes, but gives its own meaning to `\\d`, `*?`, `$` and a
backslash in brackets. So a pattern is rewritten piece by piece, and means what it means to `regexec`.
"""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, AnyStr

from proberlib.errors import CheckFailed, UsageError

if TYPE_CHECKING:
    import regex

MAX_LENGTH = 32 << 10
MAX_REPEAT = 32767
# The engine unrolls counted repeats, so nested ones multiply.
MAX_UNROLLED = 200_000
# Unlike the C library's, this engine backtracks, and some patterns would keep it busy for ever.
MAX_SEARCH_SECONDS = 10

_CLASSES = {
    *("alnum", "alpha", "blank", "cntrl", "digit", "graph"),
    *("lower", "print", "punct", "space", "upper", "xdigit"),
}
_ANCHORS = {
    "^": r"\A",
    "$": r"\Z",
    r"\`": r"\A",
    r"\'": r"\Z",
    r"\<": r"\m",
    r"\>": r"\M",
    r"\b": r"\b",
    r"\B": r"\B",
}
_KEPT = {".", r"\w", r"\W", r"\s", r"\S"}
_ELEMENT = r"\[:\w*:\]|\[\..\.\]|\[=.=\]"
_TOKEN = rf"\[(?:\^|(?!\^))(?:\]|(?!\]))(?:{_ELEMENT}|\[(?![:.=])|[^\[\]])*\]|\{{[0-9]*,?[0-9]*\}}|\\.|."


def compile_posix(pattern: AnyStr) -> regex.Pattern[AnyStr]:
    """Use `.search` on the result, with text of the same type. Raises UsageError."""
    import regex

    text = pattern if isinstance(pattern, str) else pattern.decode("latin-1")
    try:
        source = _translate(text)
        return regex.compile(source if isinstance(pattern, str) else source.encode("latin-1"), regex.DOTALL)
    except RecursionError:
        reason = "it is nested too deeply"
    except (ValueError, regex.error) as error:
        reason = getattr(error, "msg", str(error))
    raise UsageError(f"{text[:80]!r} is not a POSIX extended regular expression: {reason}")


def matches(pattern: regex.Pattern[bytes], text: bytes) -> bool:
    """Raises CheckFailed if the search does not end, since neither answer would be true."""
    try:
        return pattern.search(text, timeout=MAX_SEARCH_SECONDS) is not None
    except TimeoutError:
        raise CheckFailed(f"a pattern searched for over {MAX_SEARCH_SECONDS} s; simplify its repeats") from None


def _translate(text: str) -> str:
    if not text:
        raise ValueError("it is empty")
    if len(text) > MAX_LENGTH:
        raise ValueError(f"it is longer than {MAX_LENGTH >> 10} KiB")
    # For each open group, its pieces so far and the unrolled size of each. Size 0 cannot be repeated.
    groups: list[list[tuple[str, int]]] = [[]]
    for match in re.finditer(_TOKEN, text, re.DOTALL):
        token, pieces = match[0], groups[-1]
        if token == "(":
            groups.append([])
        elif token == ")" and len(groups) > 1:
            inner, size = _joined(groups.pop())
            groups[-1].append((f"({inner})", size + 1))
        elif token[0] in "*+?{":
            if not pieces or not pieces[-1][1]:
                raise ValueError(f"{token!r} has nothing to repeat; write \\{token[0]} for the character")
            inner, size = pieces.pop()
            pieces.append((f"(?:{inner}){token}", size * _copies(token)))
        elif token == "|" or token in _ANCHORS:
            pieces.append((_ANCHORS.get(token, token), 0))
        else:
            pieces.append((_atom(token), 1))
    if len(groups) > 1:
        raise ValueError("a ( is never closed")
    source, size = _joined(groups[0])
    if size > MAX_UNROLLED:
        raise ValueError(f"with its repeats written out it is longer than {MAX_UNROLLED} characters")
    return source


def _joined(pieces: list[tuple[str, int]]) -> tuple[str, int]:
    return "".join(source for source, _ in pieces), sum(size for _, size in pieces)


def _copies(repeat: str) -> int:
    if repeat in ("{", "{}"):
        raise ValueError("a { must start a count such as {2,5}; write \\{ for the character")
    counts = [int(digits[:20]) for digits in re.findall("[0-9]+", repeat)]
    if max(counts, default=0) > MAX_REPEAT:
        raise ValueError(f"a count is above {MAX_REPEAT}")
    return max([1, *counts[:1]])


def _atom(token: str) -> str:
    if token == "\\":
        raise ValueError("it ends in a backslash")
    if token == "[":
        raise ValueError("a [ is never closed")
    if token[0] == "[":
        return _bracket(token[1:-1])
    if token in _KEPT:
        return token
    if token[0] == "\\" and token[1] in "123456789":
        return f"(?:{token})"
    return re.escape(token[-1])


def _bracket(inside: str) -> str:
    source = "[^" if inside.startswith("^") else "["
    for low, high in re.findall(rf"({_ELEMENT}|.)(?:-({_ELEMENT}|.))?", inside.removeprefix("^"), re.DOTALL):
        if high and "[:" in (low[:2], high[:2]):
            raise ValueError("a character class cannot be the end of a range")
        source += _element(low)
        if high:
            source += f"-{_element(high)}"
    return source + "]"


def _element(element: str) -> str:
    if element.startswith("[:") and element[2:-2] in _CLASSES:
        return element
    character = element[2:-2] or element
    if len(character) > 1 or element.startswith("[:"):
        raise ValueError(f"{element} is not a character class")
    return f"\\x{ord(character):02x}" if character.isascii() else character
