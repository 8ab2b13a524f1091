"""From a request and a clue to the requests that might get further. It touches no server.

A request is a `Shape`, so the user's own path, headers and body stay as they are, and only what we added is changed.
What we add is filler: characters that differ from each other. When the module compares something with "debug", and
that something is a piece of filler, we know where in the request "debug" belongs.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from proberlib.hunting.explore.clues import Field, Lookup, Numbers, Texts
from proberlib.hunting.variety.shape import Shape
from proberlib.traffic.request import TOKEN

# The rarest letters come first, so that filler is seldom taken for a piece of a real word.
_FILLER = "qzjxkvwybgfpmhudclrsnioate9876543"
_SEPARATORS = re.compile(r"[&=;/,. ]")
_LONGEST_FIELD = 256
_LARGEST_NUMBER = 100_000
_MOST_PLACES = 4
_MOST_PARTS = 8
# These decide where a request ends or which server gets it. `variety` sends them as they are meant.
_OF_THE_PROTOCOL = ("host", "connection", "content-length", "transfer-encoding", "expect", "upgrade", "keep-alive")


class _Slot(NamedTuple):
    """A text in a request. Only `text` may change, but the module sees `lead` before it."""

    text: str
    put: Callable[[str], Shape]
    lead: str = ""


def is_sendable(shape: Shape) -> bool:
    """Whether nginx would hand it to a module, rather than refuse it or wait for more."""
    if not re.fullmatch(r"[A-Z_-]{1,20}", shape.method or "GET") or shape.method in ("CONNECT", "TRACE"):
        return False
    if not re.fullmatch(r'[!"$-~]*', shape.below + (shape.query or "")) or "?" in shape.below:
        return False
    for name, value in shape.headers:
        if not (re.fullmatch(TOKEN, name) and re.fullmatch(r"[ -~]*", value)) or name.lower() in _OF_THE_PROTOCOL:
            return False
    return True


def _filler(shape: Shape, length: int) -> str:
    used = "".join([shape.below, shape.query or "", *(name + value for name, value in shape.headers)]).lower()
    letters = "".join(sorted(_FILLER, key=lambda letter: letter in used))
    return (letters * (length // len(letters) + 1))[:length]


def _with_argument(shape: Shape, text: str) -> Shape:
    return replace(shape, query="&".join(filter(None, [shape.query, text])))


def with_field(shape: Shape, lookup: Lookup, value: str) -> Shape:
    """Unchanged if it has that field already."""
    field, name = lookup
    if field is Field.ARGUMENT:
        is_there = f"&{name}=" in f"&{shape.query}"
        return shape if is_there else _with_argument(shape, f"{name}={value}")
    if field is Field.HEADER:
        is_there = any(name.lower() == other.lower() for other, _ in shape.headers)
        return shape if is_there else replace(shape, headers=(*shape.headers, (name, value)))
    cookies = [text for other, text in shape.headers if other == "Cookie"]
    if f"; {name}=" in "; ".join(["", *cookies]):
        return shape
    others = tuple(header for header in shape.headers if header[0] != "Cookie")
    return replace(shape, headers=(*others, ("Cookie", "; ".join([*cookies, f"{name}={value}"]))))


def with_filler(shape: Shape) -> Iterator[Shape]:
    """A module compares nothing with a query or a path that is not there."""
    if not shape.query:
        letters = _filler(shape, 9)
        yield replace(shape, query=f"{letters[:5]}={letters[5:]}")
    if not (shape.below or shape.lists_folder):
        yield replace(shape, below=_filler(shape, 20))


def for_lookups(shape: Shape, lookups: Iterable[Lookup]) -> Iterator[Shape]:
    """Each by itself, and then all together, since a module may ask for several before it tests any."""
    with_ones = with_words = shape
    for lookup in lookups:
        yield with_field(shape, lookup, _filler(shape, 4))
        yield with_field(shape, lookup, "1")
        with_ones = with_field(with_ones, lookup, "1")
        with_words = with_field(with_words, lookup, _filler(with_words, 4))
    yield from (with_words, with_ones)


def as_a_name(shape: Shape, word: str) -> Iterator[Shape]:
    name = word.strip("/=:")
    if "=" in name:
        yield _with_argument(shape, name)
    elif name:
        for field in Field:
            yield with_field(shape, Lookup(field, name), _filler(shape, 4))
    if not shape.lists_folder:
        separator = "" if word.startswith((".", "/")) else "/"
        yield replace(shape, below=f"{shape.below.rstrip('/')}{separator}{word}".lstrip("/"))
    if word.isupper():
        yield replace(shape, method=word)


def as_a_value(shape: Shape, word: str) -> Iterator[Shape]:
    """In place of the last value that was added, of each kind."""
    if shape.query and "=" in shape.query:
        yield replace(shape, query=f"{shape.query.rpartition('=')[0]}={word}")
    if shape.headers:
        name, value = shape.headers[-1]
        lead = value[: value.rfind("=") + 1] if name == "Cookie" else ""
        yield replace(shape, headers=(*shape.headers[:-1], (name, lead + word)))


def _slots(shape: Shape, path: str) -> Iterator[_Slot]:
    """`path` is that of the user's request."""
    yield _Slot(shape.query or "", lambda text: replace(shape, query=text))
    if not shape.lists_folder:
        yield _Slot(shape.below, lambda text: replace(shape, below=text), lead=f"{path.rstrip('/')}/")
    for index in range(len(shape.headers)):
        yield from _header_slots(shape, index)
    if shape.body:
        yield _Slot(shape.body.decode("latin-1"), lambda text: replace(shape, body=text.encode("latin-1")))
    yield _Slot(shape.method or "GET", lambda text: replace(shape, method=text.upper()))


def _header_slots(shape: Shape, index: int) -> Iterator[_Slot]:
    name, value = shape.headers[index]
    before, after = shape.headers[:index], shape.headers[index + 1 :]
    yield _Slot(value, lambda text: replace(shape, headers=(*before, (name, text), *after)))
    yield _Slot(name, lambda text: replace(shape, headers=(*before, (text, value), *after)))


def _pieces(text: str) -> list[range]:
    """Where the whole text lies, and each piece of it between separators."""
    cuts = [-1, *(match.start() for match in _SEPARATORS.finditer(text)), len(text)]
    pieces = [range(start + 1, stop) for start, stop in pairwise(cuts) if stop > start + 1]
    return list(dict.fromkeys([range(len(text)), *pieces]))


def _spliced(slot: _Slot, span: range, text: str) -> Iterator[Shape]:
    whole = slot.lead + slot.text
    changed = whole[: span.start] + text + whole[span.stop :]
    if changed.startswith(slot.lead) and len(changed) <= len(whole) + _LONGEST_FIELD:
        yield slot.put(changed.removeprefix(slot.lead))


def _places_of(seen: str, text: str) -> list[range]:
    """A module may read past the end of a field, so a beginning of what it saw may be the end of the text."""
    seen, text = seen.lower(), text.lower()
    places = [range(match.start(), match.end()) for match in re.finditer(re.escape(seen), text)]
    for length in range(len(seen) - 1, 1, -1):
        if not places and text.endswith(seen[:length]):
            places = [range(len(text) - length, len(text))]
    return places[:_MOST_PLACES]


def for_texts(shape: Shape, path: str, texts: Texts) -> Iterator[Shape]:
    for seen, wanted in (texts, texts[::-1]):
        if not seen or not wanted or seen == wanted:
            continue
        for slot in _slots(shape, path):
            whole = slot.lead + slot.text
            for place in _places_of(seen, whole):
                yield from _spliced(slot, place, wanted)
                # The module may also want the piece to end there.
                ends = [piece.stop for piece in _pieces(whole) if piece.stop > place.stop]
                if ends and len(wanted) > 1:
                    yield from _spliced(slot, range(place.start, min(ends)), wanted)


def for_numeral(shape: Shape, path: str, numeral: str, number: int) -> Iterator[Shape]:
    for slot in _slots(shape, path):
        whole = slot.lead + slot.text
        for piece in _pieces(whole):
            if numeral and whole[piece.start : piece.stop] == numeral:
                yield from _spliced(slot, piece, str(number))


def for_numbers(shape: Shape, path: str, numbers: Numbers, numerals: Sequence[str] = ()) -> Iterator[Shape]:
    """`numerals` are the texts that the module has read as numbers. One that is no number gives it -1."""
    characters = (number.to_bytes(numbers.size, "little").rstrip(b"\0").decode("latin-1") for number in numbers[:2])
    texts = Texts(*characters)
    if all(text.isascii() and text.isprintable() for text in texts):
        yield from for_texts(shape, path, texts)
    for seen, wanted in (numbers[:2], numbers[1::-1]):
        if wanted > _LARGEST_NUMBER:
            continue
        texts_read = numerals if seen == 2 ** (8 * numbers.size) - 1 else [str(seen)]
        # The test may be for more or for less, so one on either side is tried too.
        for number in (wanted, wanted + 1, wanted - 1):
            if number == seen or number < 0:
                continue
            for numeral in texts_read:
                yield from for_numeral(shape, path, numeral, number)
            if 0 < number <= _LONGEST_FIELD:
                yield from _resized(shape, path, seen, number)


def _resized(shape: Shape, path: str, old: int, new: int) -> Iterator[Shape]:
    for slot in _slots(shape, path):
        whole = slot.lead + slot.text
        for piece in _pieces(whole):
            if len(piece) == old:
                yield from _spliced(slot, piece, (whole[piece.start : piece.stop] + _filler(shape, new))[:new])


def combined(shape: Shape, others: Sequence[Shape]) -> Iterator[Shape]:
    """Two arguments may each reach code of their own, and more code together. The others fill in what both lack."""
    alike = [other for other in others if other.below == shape.below and other.lists_folder == shape.lists_folder]
    for other in alike:
        pair = _merged(shape, other)
        yield pair
        yield functools.reduce(_merged, alike, pair)
        # A module that tests a query byte by byte needs each byte in its place.
        shorter, longer = sorted([shape.query or "", other.query or ""], key=len)
        if shorter:
            yield replace(shape, query=shorter + longer[len(shorter) :])


def has_all_of(shape: Shape, other: Shape) -> bool:
    """Whether it adds all that `other` adds to the plain request, whatever the values. `other` must add something."""
    theirs = _additions(other)
    return bool(theirs) and theirs <= _additions(shape)


def _additions(shape: Shape) -> set[tuple[str, object]]:
    arguments = [("argument", text.partition("=")[0]) for text in (shape.query or "").split("&")]
    headers = [("header", name.lower()) for name, _ in shape.headers]
    others = [("path", shape.below), ("method", shape.method), ("body", shape.body), ("folder", shape.lists_folder)]
    return {addition for addition in (*arguments, *headers, *others) if addition[1]}


def _merged(shape: Shape, other: Shape) -> Shape:
    """With the arguments and the headers that only `other` has. Those of an ordinary shape are left out."""
    if other.name:
        return shape
    arguments = {
        text.partition("=")[0]: text for one in (other, shape) for text in (one.query or "").split("&") if text
    }
    own = {name.lower() for name, _ in shape.headers}
    headers = (*shape.headers, *(header for header in other.headers if header[0].lower() not in own))
    return replace(shape, query="&".join(arguments.values()) or None, headers=headers)


def simpler(shape: Shape) -> Iterator[Shape]:
    """Each lacks something that the shape adds to the plain request. The largest parts go first."""
    yield Shape("", headers=shape.headers, below=shape.below, query=shape.query, lists_folder=shape.lists_folder)
    yield replace(shape, headers=(), without=())
    yield replace(shape, query=None)
    yield replace(shape, below="")
    yield replace(shape, body=None, sends_own_body=False, chunk_bytes=0)
    for index in range(min(len(shape.headers), _MOST_PARTS)):
        yield replace(shape, headers=shape.headers[:index] + shape.headers[index + 1 :])
    arguments = (shape.query or "").split("&")
    for index in range(min(len(arguments), _MOST_PARTS)):
        yield replace(shape, query="&".join(arguments[:index] + arguments[index + 1 :]) or None)
