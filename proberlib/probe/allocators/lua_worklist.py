"""The objects that a census has reached and has yet to visit.

An object is marked when it is first reached. It then waits as one word, a *ticket*, that has its address, its type and
its holder. Tickets sort by address.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from proberlib.probe.allocators.lua_objects import ADDRESS, CDATA, NIL, PROTOTYPE, STRING, USERDATA, tagged
from proberlib.probe.allocators.lua_pages import Marks, Words
from proberlib.probe.allocators.lua_tree import HOLDER_BITS, HolderTree

# Holders that the first stage leaves free, for groups of coroutines.
_MOST_GROUPS = 1000
# These bound our memory: the references that are not yet marked, and the tickets that wait.
_UNMARKED, _WAITING = 1 << 17, 3_000_000
# Nothing that these types refer to needs a name.
_ENDS_A_PATH = np.isin(np.arange(16), (STRING, PROTOTYPE, CDATA))


def types_of(values: Words) -> Words:
    return ~(values >> 47)


def with_tag(kinds: Words | int, addresses: Words) -> Words:
    values: Words = ~kinds << 47 | addresses & ADDRESS
    return values


def as_tickets(values: Words, holders: Words) -> Words:
    return (values >> 3 << 4 | types_of(values)) << HOLDER_BITS | holders


def addresses_of(tickets: Words) -> Words:
    return tickets >> HOLDER_BITS + 1 & ADDRESS - 7


def kinds_of(tickets: Words) -> Words:
    return tickets >> HOLDER_BITS & 15


def holders_of(tickets: Words) -> Words:
    return tickets & (1 << HOLDER_BITS) - 1


class Worklist:
    def __init__(self, marks: Marks, work_off: Callable[[], None]) -> None:
        """`work_off` is called to visit the tickets that wait, when there are too many."""
        self.marks = marks
        self.tree = HolderTree()
        self.is_naming = False
        """In the first stage, an object that is reached by a step becomes a holder and joins `next_level`."""
        self.next_level: list[Words] = []
        self.waiting: list[Words] = []
        self.waiting_count = 0
        self.failed: list[Words] = []
        """The tickets of objects that were not what they should be."""
        self._references: list[tuple[Words, Words, Words]] = []
        self._work_off = work_off

    def take_waiting(self) -> Words:
        """In the order of their addresses."""
        tickets = np.concatenate(self.waiting)
        self.waiting, self.waiting_count = [], 0
        tickets.sort()
        return tickets

    def wait(self, tickets: Words) -> None:
        if len(tickets):
            self.waiting.append(tickets)
            self.waiting_count += len(tickets)

    def reach(self, values: Words, holders: Words, steps: Words | int = NIL) -> None:
        """Note any values, with the holder of what refers to each. `mark_references` picks the new objects out."""
        if isinstance(steps, int):
            steps = np.full(len(values), steps)
        self._references.append((values, holders, steps))
        if sum(len(noted[0]) for noted in self._references) >= _UNMARKED:
            self.mark_references()

    def mark_references(self) -> None:
        if not self._references:
            return
        values, holders, steps = (np.concatenate(column) for column in zip(*self._references, strict=True))
        self._references = []
        is_object = (values >= tagged(USERDATA, 0)) & (values <= tagged(STRING, ADDRESS))
        (objects,) = (is_object & (values & ADDRESS != 0)).nonzero()
        new = objects[self.marks.add(values[objects] & ADDRESS)]
        if self.is_naming:
            new.sort()
            self._add_holders(values[new], holders[new], steps[new])
            return
        self.wait(as_tickets(values[new], holders[new]))
        if self.waiting_count >= _WAITING:
            self._work_off()

    def _add_holders(self, values: Words, holders: Words, steps: Words) -> None:
        named = (steps != NIL).nonzero()[0][: max(self.tree.room - _MOST_GROUPS, 0)]
        holders[named] = self.tree.add(values[named], holders[named], steps[named])
        tickets = as_tickets(values, holders)
        is_next = np.zeros(len(values), bool)
        is_next[named] = ~_ENDS_A_PATH[kinds_of(tickets[named])]
        if len(next_level := tickets[is_next]):
            self.next_level.append(next_level)
        self.wait(tickets[~is_next])
