"""Reads a clue from the arguments of a function that compares texts, or looks something up in a request."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from proberlib.hunting.explore import clues
from proberlib.hunting.explore.clues import Clue, Field, Lookup, Numeral, Texts
from proberlib.probe.memory import PAGE_SIZE, Memory

LONGEST_TEXT = 64


def up_to_nul(data: bytes) -> str:
    return data.partition(b"\0")[0].decode("latin-1")


def _text(memory: Memory, address: int, length: int = LONGEST_TEXT) -> str:
    """A short string may end its page, and the next page may not be there."""
    size = min(length, LONGEST_TEXT)
    to_end_of_page = PAGE_SIZE - address % PAGE_SIZE
    data = memory.read(address, min(size, to_end_of_page))
    if b"\0" not in data and size > to_end_of_page:
        data = memory.read(address, size)
    return up_to_nul(data)


def _nginx_string(memory: Memory, address: int) -> str:
    """Empty if what lies there is no short `ngx_str_t`."""
    length = memory.word(address)
    return _text(memory, memory.word(address + 8), length) if 0 < length <= LONGEST_TEXT else ""


def _compared(memory: Memory, arguments: list[int], lengths: tuple[int, int] | None = None) -> list[Clue]:
    """`lengths` says which arguments hold the lengths of the first two."""
    sizes = [arguments[index] for index in lengths] if lengths else [LONGEST_TEXT, LONGEST_TEXT]
    return [Texts(_text(memory, arguments[0], sizes[0]), _text(memory, arguments[1], sizes[1]))]


def _searched(memory: Memory, arguments: list[int], needle_index: int = 1) -> list[Clue]:
    needle = _text(memory, arguments[needle_index])
    return [Texts(_text(memory, arguments[0], max(2, len(needle))), needle)]


def _searched_for_character(memory: Memory, arguments: list[int]) -> list[Clue]:
    start = _text(memory, arguments[0], 2)
    return [Texts(start, start[:1] + chr(arguments[1] & 0xFF) + start[1:])]


def _numeral(memory: Memory, arguments: list[int]) -> list[Clue]:
    return [Numeral(_text(memory, arguments[0], arguments[1]))]


def _argument(memory: Memory, arguments: list[int]) -> list[Clue]:
    return [Lookup(Field.ARGUMENT, _text(memory, arguments[1], arguments[2]))]


def _cookie(memory: Memory, arguments: list[int]) -> list[Clue]:
    """Since nginx 1.23 the name is the third argument. Before, it was the second."""
    name = _nginx_string(memory, arguments[1]) if arguments[1] else ""
    return [Lookup(Field.COOKIE, name or _nginx_string(memory, arguments[2]))]


def _variable(memory: Memory, arguments: list[int]) -> list[Clue]:
    return clues.of_variable(_nginx_string(memory, arguments[1]))


_WITH_A_LENGTH = (
    *("strncmp", "strncasecmp", "memcmp", "bcmp", "CRYPTO_memcmp"),
    *("ngx_strncasecmp", "ngx_rstrncmp", "ngx_rstrncasecmp", "ngx_filename_cmp"),
)
READERS: dict[str, Callable[[Memory, list[int]], list[Clue]]] = {
    **dict.fromkeys(("strcmp", "strcasecmp", "ngx_strcasecmp", "xmlStrcmp", "xmlStrEqual"), _compared),
    **dict.fromkeys(_WITH_A_LENGTH, partial(_compared, lengths=(2, 2))),
    "ngx_memn2cmp": partial(_compared, lengths=(2, 3)),
    **dict.fromkeys(("strstr", "strcasestr", "ngx_strnstr", "ngx_strstrn", "ngx_strcasestrn"), _searched),
    **dict.fromkeys(("ngx_strlcasestrn", "memmem"), partial(_searched, needle_index=2)),
    **dict.fromkeys(("strchr", "strrchr", "memchr"), _searched_for_character),
    **dict.fromkeys(("ngx_atoi", "ngx_atoof", "ngx_atosz", "ngx_atotm", "ngx_atofp", "ngx_hextoi"), _numeral),
    "ngx_http_arg": _argument,
    **dict.fromkeys(("ngx_http_parse_multi_header_lines", "ngx_http_parse_cookie_lines"), _cookie),
    "ngx_http_get_variable": _variable,
}
