"""Watches a module's machine code while `explore` sends requests, and reports new blocks and clues.

Everything here is a tripwire, so each costs one stop. A function has one at its entry. When that trips, the function is
disassembled, and each of its blocks gets one. A block is finer than a line, and so shows that a request has passed the
first half of a condition. To study a request, the comparisons that still guard a block get wires too, and so do the
calls that compare texts or look something up. Their operands are the clues.

In `a || (b && c == '&')`, passing the last test leads to a block that `a` has reached already. So the first match of
a test of a character counts as a new block too.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import suppress

from proberlib.hunting.explore.calls import READERS
from proberlib.hunting.explore.clues import Block, Clue, Numbers
from proberlib.hunting.explore.territory import Territory, match_of
from proberlib.trace.tracee import Thread, Tracee, Watcher
from proberlib.trace.x86_64_listing import CompareInstruction, NamedCall


class Scout(Watcher):
    """For one server with one worker. Hold the tracer's lock while you use it."""

    def __init__(self, territories: Mapping[str, Territory]) -> None:
        """They are keyed by the objects' names."""
        self._territories = territories
        self._workers: list[Tracee] = []
        self._entered: dict[Block, None] = {}
        """The functions that have run in this server, in that order."""
        self._waiting: set[Block] = set()
        """Their blocks that have not."""
        self._questions: dict[Block, CompareInstruction | NamedCall] = {}
        self._tests: dict[Block, CompareInstruction] = {}
        """The tests of a character in those functions, each under what stands for its match."""
        self.blocks_here = 0
        """How many blocks have run in this server."""
        self.new_blocks: list[Block] = []
        """Those of them that had run in no earlier one. The caller empties this and `clues` as it likes."""
        self.clues: list[Clue] = []
        self.awaited: set[Block] = set()
        """See `await_blocks`."""

    def attach(self, process: Tracee) -> None:
        self._workers.append(process)
        entries = {(name, start) for name, territory in self._territories.items() for start in territory.functions}
        self._lay((entries - self._entered.keys()) | self._waiting)

    def ended(self, process: Tracee) -> None:
        if process in self._workers:
            self._workers.remove(process)

    def _lay(self, places: Collection[Block]) -> None:
        places = [(place[0], self._tests[place].address) if place in self._tests else place for place in places]
        if not places:
            return
        for process in self._workers:
            for holder in process.objects.by_path.values():
                if territory := self._territories.get(holder.name):
                    shift = holder.start - territory.first_address
                    # A worker that has just crashed may not be forgotten yet.
                    with suppress(OSError):
                        process.breakpoints.lay_wires(
                            address + shift for name, address in places if name == holder.name
                        )

    def begin_study(self) -> None:
        """Until `end_study`, comparisons and calls give clues, each the first time that it runs."""
        for name, function in self._entered:
            self._questions |= {(name, one.address): one for one in self._territories[name].open_questions(function)}
        self._lay(self._questions)

    def end_study(self) -> None:
        self._questions = {}

    def await_blocks(self, blocks: Collection[Block]) -> None:
        """Each stays in `awaited` until it runs, whether it has run before or not."""
        self.awaited = set(blocks)
        self._lay(blocks)

    def forget(self, blocks: Collection[Block]) -> None:
        """They will be new again for the next request that runs them."""
        for name, address in blocks:
            self._territories[name].reached.discard(address)
        real = set(blocks) - self._tests.keys()
        self._waiting |= real
        self.blocks_here -= len(real)
        self._lay(real)

    def tripped(self, thread: Thread, address: int) -> None:
        holder = thread.process.objects.at(address)
        if holder is None or holder.name not in self._territories:
            return
        name, territory = holder.name, self._territories[holder.name]
        address += territory.first_address - holder.start
        place = name, address
        if address in territory.functions and place not in self._entered:
            self._enter(name, address)
        if place in self._waiting:
            self._waiting.remove(place)
            self.blocks_here += 1
            self._reach(place)
        self.awaited.discard(place)

        match = name, match_of(address)
        if match in self.awaited and match in self._tests and _is_equal(_numbers(self._tests[match], thread)):
            self.awaited.remove(match)
            self._reach(match)
        if question := self._questions.pop(place, None):
            territory.note_study(address)
            self._answer(question, thread, name)

    def _reach(self, block: Block) -> None:
        name, address = block
        if address not in self._territories[name].reached:
            self._territories[name].reached.add(address)
            self.new_blocks.append(block)

    def _enter(self, name: str, function: int) -> None:
        territory = self._territories[name]
        listing = territory.listing(function)
        self._entered[name, function] = None
        self._tests |= {(name, match_of(one.address)): one for one in listing.comparisons if one.tests_a_character}
        self._waiting.update((name, address) for address in listing.blocks)
        self._lay([(name, address) for address in listing.blocks if address != function])
        if function not in territory.reached:
            self.clues += territory.literals(function)

    def _answer(self, question: CompareInstruction | NamedCall, thread: Thread, name: str) -> None:
        if isinstance(question, NamedCall):
            arguments = [thread.registers.argument(index) for index in range(4)]
            self.clues += READERS[question.function](thread.process.memory, arguments)
            return
        numbers, reached = _numbers(question, thread), self._territories[name].reached
        if question.tests_a_character and _is_equal(numbers):
            reached.add(match_of(question.address))
        elif question.tests_a_character and match_of(question.address) not in reached:
            numbers = numbers._replace(test=(name, match_of(question.address)))
        self.clues.append(numbers)


def _numbers(comparison: CompareInstruction, thread: Thread) -> Numbers:
    one, other = (operand.value(thread.registers, thread.process.memory) for operand in comparison.operands)
    return Numbers(one, other, comparison.operands[0].size)


def _is_equal(numbers: Numbers) -> bool:
    return numbers.one == numbers.other
