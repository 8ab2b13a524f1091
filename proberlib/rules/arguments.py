"""The arguments of directives: integers, comparisons and expectations. All raise UsageError."""

from __future__ import annotations

import re
from functools import lru_cache

from proberlib.errors import UsageError
from proberlib.rules.comparisons import OPERATORS
from proberlib.rules.model import Comparison, Expectation, Invariant, LogCheck
from proberlib.rules.pattern import compile_posix
from proberlib.syntax import LARGEST, as_text, integer, nearest, quoted, unescape, words

_SUBJECTS = ("status=", "body~", "body_sha256=", "header~", "raw_response_headers_like~")
_NEGATED_SUBJECTS = ("body~", "header~")
_FORMS = ("at_rest", "coherent", "monotonic")

# Generated files use the same few patterns in thousands of cases.
_compile = lru_cache(maxsize=1024)(compile_posix)


def integers(argument: bytes, *ranges: tuple[int, int]) -> list[int]:
    found = words(argument, len(ranges), len(ranges))
    return [integer(word, *limits) for word, limits in zip(found, ranges, strict=True)]


def required(argument: bytes) -> bytes:
    if not (trimmed := argument.strip()):
        raise UsageError("an argument is missing")
    return trimmed


def ipv4(address: str) -> str:
    import socket

    try:
        socket.inet_pton(socket.AF_INET, address)
    except (OSError, ValueError):
        raise UsageError(f"{address[:60]!r} is not an IPv4 address such as 127.0.0.1") from None
    return address


def repetition(argument: bytes) -> tuple[bytes, int]:
    count = required(argument).split(None, 1)[0]
    times = integer(count, 1, 100_000)
    # Only one separator is dropped, so the text may begin with blanks.
    if not (text := argument[len(count) + 1 :]):
        raise UsageError("the text is missing")
    return unescape(text), times


def comparison(argument: bytes, *, numbers_only: bool = False) -> Comparison:
    """Whether the operator and value suit the path is known only once there is a document."""
    found = [as_text(word) for word in argument.strip().split(None, 2)]
    if len(found) < 3:
        raise UsageError("it takes three arguments, with blanks between them")
    path, operator, value = found
    if operator not in OPERATORS:
        raise UsageError(f"{operator[:20]!r} is no operator; they are {' '.join(OPERATORS)}")
    if len(value) > 1 and value[0] == value[-1] == '"':
        value = value[1:-1]
    if operator == "~" and numbers_only:
        raise UsageError("it compares numbers, and ~ is for strings")
    if operator == "~" and not value:
        raise UsageError('every string contains "", so this could never fail')
    return Comparison(path, operator, value)


def expectation(argument: bytes, *, wanted: bool) -> Expectation:
    subjects = _SUBJECTS if wanted else _NEGATED_SUBJECTS
    subject = next((subject for subject in subjects if argument.startswith(subject.encode())), None)
    if subject is None:
        guess = nearest(re.split("(?<=[=~])", as_text(argument[:40]))[0], subjects)
        raise UsageError(f'{quoted(argument.strip())} is not understood; did you mean "{guess}"?')
    if not (text := argument[len(subject) :].strip()):
        raise UsageError(f"nothing follows {subject}")
    if subject == "status=":
        return Expectation(subject, integers(text, (-LARGEST, LARGEST))[0], text)
    if subject == "raw_response_headers_like~":
        return Expectation(subject, _compile(text), text)
    return Expectation(subject, text, text, wanted)


def status_pattern(argument: bytes) -> Expectation:
    text = required(argument)
    return Expectation("error_code_like", _compile(text), text)


def log_check(argument: bytes, *, wanted: bool) -> LogCheck:
    text = required(argument)
    return LogCheck(_compile(text), text, wanted)


def invariant(argument: bytes) -> Invariant:
    first = required(argument).split(None, 1)[0]
    form, rest = as_text(first), argument[len(first) :]
    if form not in _FORMS:
        raise UsageError(f'{quoted(first)} is no form; did you mean "{nearest(form, _FORMS)}"?')
    if form == "at_rest":
        last = comparison(rest, numbers_only=True)
        return Invariant(form, last.path, last)
    return Invariant(form, as_text(words(rest, 1, 1)[0]), None)
