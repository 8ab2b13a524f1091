"""A clue: something that a module's code shows about the request that it would like to get."""

from __future__ import annotations

import re
from enum import Enum
from typing import NamedTuple

# A format, a sentence for the log or a piece of HTML is no word.
_WORD = re.compile(r"[A-Za-z/.*_][\w./=:,;+*-]{0,39}", re.ASCII)
_VARIABLE = re.compile(r"(arg|http|cookie)_(\w{1,40})", re.ASCII)

# An object's name, and an address in it.
Block = tuple[str, int]


class Field(Enum):
    """A named part of a request. The value is how the names of nginx's variables for it begin."""

    ARGUMENT = "arg"
    HEADER = "http"
    COOKIE = "cookie"


class Lookup(NamedTuple):
    """It asked for this by name."""

    field: Field
    name: str


class Texts(NamedTuple):
    """It compared these two. Either may have come from the request."""

    one: str
    other: str


class Numbers(NamedTuple):
    """It compared these two. Each may be a length, a number, or up to `size` characters."""

    one: int
    other: int
    size: int
    test: Block | None = None
    """For a test of a character that has never matched: where it is."""


class Numeral(NamedTuple):
    """It read this as a number."""

    text: str


class Word(NamedTuple):
    """A literal in code that has run, which could be a name or a value."""

    text: str


Clue = Lookup | Texts | Numbers | Numeral | Word


def of_variable(name: str) -> list[Clue]:
    """Of a variable such as `arg_debug`. Others give none."""
    match = _VARIABLE.fullmatch(name)
    if not match:
        return []
    field = Field(match[1])
    return [Lookup(field, match[2].replace("_", "-") if field is Field.HEADER else match[2])]


def of_literal(text: str) -> list[Clue]:
    if not _WORD.fullmatch(text):
        return []
    return of_variable(text) or [Word(text)]
