"""What rule files and backend scripts share: lines, words, integers and escapes. Mistakes raise UsageError."""

from __future__ import annotations

import codecs
import io
import re
from collections.abc import Collection, Iterable, Iterator

from proberlib.errors import UsageError
from proberlib.text import printable

LARGEST = 2**63 - 1
MAX_LINE_BYTES = 1 << 20

_SHOWN_BYTES = 120
_ESCAPES = {b"r": b"\r", b"n": b"\n", b"t": b"\t", b"\\": b"\\", b'"': b'"', b"0": b"\0"}
_ESCAPE = re.compile(rb"\\(x[0-9A-Fa-f]{1,2}|.)", re.DOTALL)
_INTEGER = re.compile(rb"([+-]?)0*([0-9]{1,19})")


def as_text(data: bytes) -> str:
    """Bytes that are not UTF-8 come back unchanged when the text is written."""
    return data.decode(errors="surrogateescape")


def quoted(data: bytes) -> str:
    """For a message: short, and on one line."""
    shown = printable(data[:_SHOWN_BYTES].decode(errors="backslashreplace"))
    if len(data) > _SHOWN_BYTES:
        return f'"{shown}"...'
    return f'"{shown}"'


def lines(data: bytes, path: str) -> Iterator[tuple[int, bytes]]:
    """All but the comments. Trailing blanks stay, since `send` sends them."""
    if b"\0" in data[:4]:
        raise UsageError(f"{path}:1: the file is UTF-16 or binary; save it as UTF-8")
    if b"\r" in data.strip() and b"\n" not in data.strip():
        raise UsageError(f"{path}:1: its lines end in CR alone; save it with LF or CRLF")
    for number, raw in enumerate(io.BytesIO(data), 1):
        # On any line, because files that were joined with cat bring their BOMs along.
        line = raw.removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n")
        if len(line) > MAX_LINE_BYTES:
            raise UsageError(f"{path}:{number}: a line holds at most {MAX_LINE_BYTES >> 20} MiB")
        if not (line := line.lstrip()).startswith(b"#"):
            yield number, line


def first_word(line: bytes) -> tuple[str, bytes]:
    """The word that starts the line, and all that follows the blanks after it."""
    word = line.split(None, 1)[0] if line else b""
    return as_text(word), line[len(word) :].lstrip(b" \t")


def one_of(word: str, choices: Collection[str], kind: str) -> str:
    if word not in choices:
        note = "" if word.isprintable() else ", with a no-break space or another hidden character"
        shown = quoted(word.encode(errors="surrogateescape"))
        raise UsageError(f'unknown {kind} {shown}{note}; the nearest is "{nearest(word, choices)}"')
    return word


def nearest(word: str, choices: Iterable[str]) -> str:
    import difflib

    return difflib.get_close_matches(word[:40].lower(), list(choices), n=1, cutoff=0)[0]


def unescape(text: bytes) -> bytes:
    return _ESCAPE.sub(_escaped, text)


def _escaped(match: re.Match[bytes]) -> bytes:
    code = match[1]
    if len(code) > 1:
        return bytes([int(code[1:], 16)])
    if code not in _ESCAPES:
        raise UsageError(rf"{quoted(match[0])} is no escape; they are \r \n \t \\ \" \0 and \xHH")
    return _ESCAPES[code]


def words(argument: bytes, least: int, most: int) -> list[bytes]:
    found = argument.split(None, most)
    if len(found) < least:
        raise UsageError("an argument is missing")
    if len(found) > most:
        note = "; a comment needs a line of its own" if found[most].startswith(b"#") else ""
        raise UsageError(f"{quoted(found[most].strip())} is not expected{note}")
    return found


def integer(word: bytes, low: int, high: int) -> int:
    match = _INTEGER.fullmatch(word)
    if not match or not low <= (value := int(match[1] + match[2])) <= high:
        span = ""
        if high < LARGEST:
            span = f" from {low} to {high}"
        elif low > -LARGEST:
            span = f" of {low} or more"
        raise UsageError(f"{quoted(word)} is not a whole number{span}")
    return value
