"""The places outside the heap from which its blocks can be reached. Each is read anew whenever it is asked for."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import numpy as np

from proberlib.accounting import cycle_pieces, regions, structures
from proberlib.accounting.blocks import BlockTable
from proberlib.accounting.graph import Owners
from proberlib.accounting.holders import HolderNumbers
from proberlib.accounting.pages import Numbers, ProcessPages, as_words, numbers
from proberlib.accounting.variables import file_name, static_variables, variables_in_words
from proberlib.probe import spans
from proberlib.probe.cycle import Cycle
from proberlib.probe.evidence import handler_in_words
from proberlib.probe.memory import Unreadable
from proberlib.probe.readers.connections import EVENT_HANDLER
from proberlib.probe.readers.timers import EVENT_TIMER_NODE
from proberlib.probe.spans import Span

# No ngx_cycle_t is larger.
_CYCLE_BYTES = 768
# Only so much of the cycle pool is told apart by module. The conf comes first in it.
_MAX_CONF_BYTES = 12 << 20
# LuaJIT keeps only the low bits of a light userdata in a value, under this tag.
_LIGHT_USERDATA, _TAG_SHIFT, _LIGHT_BITS = ~3, 47, (1 << 39) - 1


class Root(NamedTuple):
    words: Numbers
    owners: Owners | int
    """One for all the words, or one for each."""


class Roots:
    def __init__(self, pages: ProcessPages, cycle: Cycle, table: BlockTable, holders: HolderNumbers) -> None:
        self._pages, self._memory, self._cycle = pages, pages.memory, cycle
        self._table, self._holders = table, holders
        self._variables = static_variables(self._memory)
        self._modules = structures.modules_of(self._memory, cycle)
        self._pool = structures.filled_parts(self._memory, cycle)
        program = self._memory.executable[1]
        self._module_files = {
            path
            for path, span in self._variables
            if self._memory.file_starts[path] != program
            and any(span.start <= module.address < span.end for module in self._modules)
        }

    def in_modules(self) -> Iterator[Root]:
        return self._in_variables(self._module_files.__contains__)

    def in_other_files(self) -> Iterator[Root]:
        return self._in_variables(lambda path: path not in self._module_files and not _is_loader(path))

    def _in_variables(self, is_wanted: Callable[[str], bool]) -> Iterator[Root]:
        for path, span in self._variables:
            if is_wanted(path):
                for address, words in self._pages.read(span):
                    inward = self._table.in_regions(words).tolist()
                    indexes = numbers(index for index in inward if not self._is_the_loaders(int(words[index]), path))
                    names = variables_in_words(self._memory, path, (address + 8 * indexes).tolist())
                    yield Root(words[indexes], np.fromiter(map(self._holders.held_by, names), np.uint16))

    def _is_the_loaders(self, address: int, path: str) -> bool:
        """A library points at its entry in the loader's list, which begins with its address and leads to much else."""
        return self._memory.read_up_to(address, 8) == structures.as_bytes(self._memory.file_starts[path])

    def in_confs(self) -> Iterator[Root]:
        """The words of the cycle pool that belong to some module."""
        parts, room = [], _MAX_CONF_BYTES
        for part in self._pool:
            room -= part.size
            if room > 0:
                parts.append(Span(part.start, part.end - part.size % 8))
        parts.sort()
        contents = [as_words(self._memory.read(part.start, part.size)) for part in parts]
        confs = structures.confs_of(self._memory, self._cycle, self._modules, contents)
        names = [self._holders.held_by(f"the conf of {name}") for name in confs.values()]
        seeds = [Root(numbers(confs), np.array(names, np.uint16)), *self.in_modules()]
        # Where nginx was built without pools, the confs are blocks of the heap.
        yield seeds[0]
        if not parts:
            return
        words, nobody = np.concatenate(contents), self._holders.held_by("the cycle pool")
        owners = cycle_pieces.owners_of_words(
            np.concatenate([np.arange(part.start, part.end, 8) for part in parts]),
            words,
            np.concatenate([seed.words for seed in seeds]),
            np.concatenate([np.broadcast_to(seed.owners, seed.words.shape) for seed in seeds]),
            Span(self._cycle.address, self._cycle.address + _CYCLE_BYTES),
            nobody,
        )
        yield Root(words[owners != nobody], owners[owners != nobody])

    def in_timers(self, nodes: Numbers) -> Iterator[Root]:
        @cache
        def owner_for(handler: int) -> int:
            return self._holders.held_by(f"timers with handler {handler_in_words(self._memory.code_location(handler))}")

        events, owners = [], []
        for event in (nodes - EVENT_TIMER_NODE).tolist():
            with suppress(Unreadable):
                owners.append(owner_for(self._memory.word(event + EVENT_HANDLER)))
                events.append(event)
        yield Root(numbers(events), np.array(owners, np.uint16))

    def in_lua(self, heap: Sequence[Span]) -> Iterator[Root]:
        high_bits = self._cycle.pool & ~_LIGHT_BITS
        for root in self.in_spans(heap, "Lua objects"):
            yield root
            yield Root(root.words[root.words >> _TAG_SHIFT == _LIGHT_USERDATA] & _LIGHT_BITS | high_bits, root.owners)

    def in_doubtful_places(self, lua: Sequence[Span]) -> Iterator[Root]:
        """All the private memory that is left."""
        of_loader = [span for path, span in self._variables if _is_loader(path)]
        yield from self.in_spans(of_loader, "the dynamic loader, or a thread-local variable")
        stacks = regions.stacks(self._memory)
        yield from self.in_spans(stacks, "a stack, where the pointer may be stale")
        known = [
            *stacks,
            *lua,
            *(region.span for region in self._table.regions),
            *(one.span for one in self._variables),
        ]
        mappings = self._memory.mappings
        private = [Span(one.start, one.end) for one in mappings if one.permissions[1::2] == "wp"]
        yield from self.in_spans(spans.without(private, known), "an anonymous mapping")

    def in_spans(self, wanted: Iterable[Span], name: str) -> Iterator[Root]:
        for span in wanted:
            for _, words in self._pages.read(span):
                yield Root(words, self._holders.held_by(name))


def _is_loader(path: str) -> bool:
    return file_name(path).startswith("ld-")
