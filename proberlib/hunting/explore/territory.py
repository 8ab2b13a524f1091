"""One object's machine code as `explore` sees it, and how much of it has been reached in any server."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from proberlib.hunting.explore import clues
from proberlib.hunting.explore.calls import LONGEST_TEXT, READERS, up_to_nul
from proberlib.hunting.explore.clues import Clue
from proberlib.probe.image import image_of
from proberlib.trace.code_map import CodeMap
from proberlib.trace.x86_64_listing import CompareInstruction, Disassembler, Listing, NamedCall

_LONGEST_TABLE_BYTES = 1024
# A test that has withstood so many requests does not depend on the request.
_MOST_STUDIES = 12


def match_of(test: int) -> int:
    """What stands for a test's match among the blocks: an address within the instruction, where no block can begin."""
    return test + 1


class Territory:
    """Addresses are those of the file."""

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

    def open_questions(self, function: int) -> Iterator[CompareInstruction | NamedCall]:
        listing = self.listing(function)
        for comparison in listing.comparisons:
            is_settled = bool(comparison.outcomes) and self.reached.issuperset(comparison.outcomes)
            if comparison.tests_a_character:
                is_settled = is_settled and match_of(comparison.address) in self.reached
            if not is_settled and self._studies[comparison.address] < _MOST_STUDIES:
                yield comparison
        for call in listing.calls:
            if call.function in READERS and self._studies[call.address] < _MOST_STUDIES:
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
                    yield from clues.of_literal(up_to_nul(self._image.read(pointer, LONGEST_TEXT)))

    def variables(self) -> Iterator[Clue]:
        """A module finds a variable by its name as the conf is read, and later uses only its index."""
        for name in re.findall(rb"(?<!\w)(?:arg|http|cookie)_\w+(?=\0)", self._image.section(".rodata")):
            yield from clues.of_variable(name.decode())


def _holds_any(span: range, addresses: list[int]) -> bool:
    index = bisect_left(addresses, span.start)
    return index < len(addresses) and addresses[index] < span.stop
