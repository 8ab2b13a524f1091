"""Watches a module's machine code while `explore` sends requests, and reports new blocks and clues.

Everything here is a tripwire, so each costs one stop. A function has one at its entry. When that trips, the function is
disassembled, and each of its blocks gets one. A block is finer than a line, and so shows that a request has passed the
first half of a condition. To study a request, the comparisons that still guard a block get wires too, and so do the
calls that compare texts or look something up. Their operands are the clues.
"""

from __future__ import annotations

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from pathlib import Path

from proberlib.hunting.explore import clues
from proberlib.hunting.explore.clues import Clue, Field, Lookup, Numbers, Numeral, Texts
from proberlib.hunting.explore.search import Block
from proberlib.probe.image import image_of
from proberlib.probe.memory import PAGE_SIZE, Memory
from proberlib.trace.code_map import CodeMap
from proberlib.trace.instructions import Call, Comparison, Disassembler, Listing
from proberlib.trace.tracee import Thread, Tracee, Watcher

_LONGEST_TEXT = 64
_LONGEST_TABLE_BYTES = 1024
# A test that has withstood so many requests does not depend on the request.
_MOST_STUDIES = 12


class Territory:
    """One object's code, and how much of it has been reached. Addresses are those of the file."""

    def __init__(self, path: Path, code_map: CodeMap) -> None:
        self._image = image = image_of(str(path))
        self._disassembler = Disassembler(str(path), image)
        self.first_address = image.first_address
        own = sorted(offset + image.first_address for offset in code_map.offsets())
        self.functions = {span.start: span for span in image.functions() if _holds_any(span, own)}
        self.reached: set[int] = set()
        self._listings: dict[int, Listing] = {}
        self._studies: Counter[int] = Counter()

    def listing(self, function: int) -> Listing:
        if function not in self._listings:
            self._listings[function] = self._disassembler.listing(self.functions[function])
        return self._listings[function]

    def open_questions(self, function: int) -> Iterator[Comparison | Call]:
        listing = self.listing(function)
        for comparison in listing.comparisons:
            is_settled = bool(comparison.outcomes) and self.reached.issuperset(comparison.outcomes)
            if not is_settled and self._studies[comparison.address] < _MOST_STUDIES:
                yield comparison
        for call in listing.calls:
            if call.function in _READERS and self._studies[call.address] < _MOST_STUDIES:
                yield call

    def note_study(self, address: int) -> None:
        self._studies[address] += 1

    def literals(self, function: int) -> Iterator[Clue]:
        """Its strings, and those that its variables point to, as an `ngx_str_t` or a table of them does."""
        strings = self._image.sections.get(".rodata", range(0))
        for address in self.listing(function).data:
            pointers = [address]
            if address not in strings:
                pointers = [self._image.word(word) for word in range(address, address + _LONGEST_TABLE_BYTES, 8)]
                # A table that does not begin with a string is something else, such as the module itself.
                if not any(pointer in strings for pointer in pointers[:2]):
                    continue
            for pointer in pointers:
                if pointer in strings:
                    yield from clues.of_literal(_up_to_nul(self._image.read(pointer, _LONGEST_TEXT)))

    def variables(self) -> Iterator[Clue]:
        """A module finds a variable by its name as the conf is read, and later uses only its index."""
        for name in re.findall(rb"(?<!\w)(?:arg|http|cookie)_\w+(?=\0)", self._image.section(".rodata")):
            yield from clues.of_variable(name.decode())


def _holds_any(span: range, addresses: list[int]) -> bool:
    index = bisect_left(addresses, span.start)
    return index < len(addresses) and addresses[index] < span.stop


class Scout(Watcher):
    """For one server with one worker. Hold the tracer's lock while you use it."""

    def __init__(self, territories: Mapping[str, Territory]) -> None:
        """They are keyed by the objects' names."""
        self._territories = territories
        self._workers: list[Tracee] = []
        self._entered: dict[Block, None] = {}
        """The functions that have run in this server, in that order."""
        self._blocks: set[Block] = set()
        self._questions: dict[Block, Comparison | Call] = {}
        self.blocks_here = 0
        """How many blocks have run in this server."""
        self.new_blocks: list[Block] = []
        """Those of them that had run in no earlier one. The caller empties this and `clues` as it likes."""
        self.awaited: set[Block] = set()
        """See `await_again`."""
        self.clues: list[Clue] = []

    def attach(self, process: Tracee) -> None:
        self._workers.append(process)
        for name, territory in self._territories.items():
            self._lay(process, name, [start for start in territory.functions if (name, start) not in self._entered])
            self._lay(process, name, [address for owner, address in self._blocks if owner == name])

    def ended(self, process: Tracee) -> None:
        if process in self._workers:
            self._workers.remove(process)

    def _lay(self, process: Tracee, name: str, addresses: list[int]) -> None:
        for holder in process.objects.by_path.values():
            if holder.name == name:
                shift = holder.start - self._territories[name].first_address
                process.breakpoints.lay_wires(address + shift for address in addresses)

    def begin_study(self) -> None:
        """Until `end_study`, comparisons and calls give clues, each the first time that it runs."""
        for name, function in self._entered:
            self._questions |= {(name, one.address): one for one in self._territories[name].open_questions(function)}
        self._lay_everywhere(self._questions)

    def await_again(self, blocks: Collection[Block]) -> None:
        """Each stays in `awaited` until it runs once more."""
        self.awaited = set(blocks)
        self._lay_everywhere(blocks)

    def _lay_everywhere(self, places: Collection[Block]) -> None:
        for process in self._workers:
            for name in self._territories:
                self._lay(process, name, [address for owner, address in places if owner == name])

    def end_study(self) -> None:
        self._questions = {}

    def tripped(self, thread: Thread, address: int) -> None:
        holder = thread.process.objects.at(address)
        if holder is None or holder.name not in self._territories:
            return
        territory = self._territories[holder.name]
        address += territory.first_address - holder.start
        key = holder.name, address
        if address in territory.functions and key not in self._entered:
            self._enter(thread.process, *key)
        if key in self._blocks:
            self._blocks.remove(key)
            self.blocks_here += 1
            if address not in territory.reached:
                self.new_blocks.append(key)
                territory.reached.add(address)
        self.awaited.discard(key)
        if question := self._questions.pop(key, None):
            territory.note_study(address)
            self.clues += _answer(question, thread)

    def _enter(self, process: Tracee, name: str, function: int) -> None:
        territory = self._territories[name]
        self._entered[name, function] = None
        blocks = territory.listing(function).blocks
        self._blocks.update((name, address) for address in blocks)
        self._lay(process, name, [address for address in blocks if address != function])
        if function not in territory.reached:
            self.clues += territory.literals(function)


def _answer(question: Comparison | Call, thread: Thread) -> list[Clue]:
    if isinstance(question, Call):
        arguments = [thread.registers.argument(index) for index in range(4)]
        return _READERS[question.function](thread.process.memory, arguments)
    one, other = (operand.value(thread.registers, thread.process.memory) for operand in question.operands)
    return [Numbers(one, other, question.operands[0].size)]


def _up_to_nul(data: bytes) -> str:
    return data.partition(b"\0")[0].decode("latin-1")


def _text(memory: Memory, address: int, length: int = _LONGEST_TEXT) -> str:
    """A short string may end its page, and the next page may not be there."""
    size = min(length, _LONGEST_TEXT)
    to_end_of_page = PAGE_SIZE - address % PAGE_SIZE
    data = memory.read(address, min(size, to_end_of_page))
    if b"\0" not in data and size > to_end_of_page:
        data = memory.read(address, size)
    return _up_to_nul(data)


def _nginx_string(memory: Memory, address: int) -> str:
    """Empty if what lies there is no short `ngx_str_t`."""
    length = memory.word(address)
    return _text(memory, memory.word(address + 8), length) if 0 < length <= _LONGEST_TEXT else ""


def _compared(memory: Memory, arguments: list[int], lengths: tuple[int, int] | None = None) -> list[Clue]:
    """`lengths` says which arguments hold the lengths of the first two."""
    sizes = [arguments[index] for index in lengths] if lengths else [_LONGEST_TEXT, _LONGEST_TEXT]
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
# How to read a clue from the arguments of each function.
_READERS: dict[str, Callable[[Memory, list[int]], list[Clue]]] = {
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
