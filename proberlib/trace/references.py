"""Which reference to a request was never given back. It reads nothing from a process.

A request ends when `r->main->count` falls to zero. The count does not say which increment a decrement undoes, so they
are paired by how modules use it. Each rule decides only what those before it leave open:

1. What is done for a subrequest is paired apart from what is done for the main request, also if a module made it.
2. A module gives back a reference of its own, and so does nginx. With none left, nginx acts for a module.
3. A module's own increment is surplus if nginx makes one right after it, as in reading the body. It is the last to go.
4. A reference from before the content phase goes late, since its module let the request go on without it.
5. The oldest goes first: code that takes a reference for a later event then lets go of the one that it runs on.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from proberlib.trace.unwind import Place


class CountChange(NamedTuple):
    """One increment or decrement."""

    amount: int
    module: str | None
    """The one that made it, or for which nginx did. None if it is nginx's own doing."""
    places: tuple[Place, ...] = ()
    is_in_nginx: bool = False
    """Whether the instruction is nginx's, for whomever it ran."""
    is_for_subrequest: bool = False
    is_in_content_phase: bool = False


def never_undone(changes: Sequence[CountChange]) -> list[CountChange]:
    """The increments that are left, oldest first. The reference that a request is born with is nginx's."""
    surplus = {
        first
        for first, second in pairwise(changes)
        if not first.is_in_nginx and second.is_in_nginx and second.amount > 0 and not second.is_for_subrequest
    }
    held = [CountChange(1, None)]
    for change in changes:
        for _ in range(abs(change.amount)):
            if change.amount > 0:
                held.append(change)
            elif held:
                held.remove(_undone_by(change, held, surplus))
    return held


def _undone_by(decrement: CountChange, held: list[CountChange], surplus: set[CountChange]) -> CountChange:
    def objections(increment: CountChange) -> tuple[bool, ...]:
        return (
            increment.is_for_subrequest != decrement.is_for_subrequest,
            increment.module != decrement.module,
            increment in surplus,
            increment.is_in_content_phase != decrement.is_in_content_phase,
        )

    if decrement.is_for_subrequest and not any(increment.is_for_subrequest for increment in held):
        # A module has made the subrequest by hand, as Lua does, and so took its reference last.
        by_hand = [increment for increment in held if increment.module and not increment.is_in_nginx]
        return (by_hand or held)[-1]
    return min(held, key=objections)
