"""Which reference to a request was never given back. It reads nothing from a process.

A request ends when `r->main->count` falls to zero. The count does not say which increment a decrement undoes, so they
are paired by how nginx's modules use it:

1. What is done for a subrequest is paired apart from what is done for the main request.
2. A module that gives a reference back gives back its own oldest, and so does nginx. The oldest, because code that
   takes a new reference for a later event then lets go of the one that it is running on.
3. nginx also ends a request on behalf of a module, as for an upstream. That is the oldest reference of the content
   phase. One from an earlier phase is the last to go, since its module let the request go on without it.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from proberlib.trace.unwind import Place


class CountChange(NamedTuple):
    """One increment or decrement."""

    amount: int
    module: str | None
    """The one that made it, or for which nginx did. None if it is nginx's own doing."""
    places: tuple[Place, ...] = ()
    is_for_subrequest: bool = False
    is_in_content_phase: bool = False


def never_undone(changes: Iterable[CountChange]) -> list[CountChange]:
    """The increments that are left, oldest first. The reference that a request is born with is nginx's."""
    held = [CountChange(1, None)]
    for change in changes:
        for _ in range(abs(change.amount)):
            if change.amount > 0:
                held.append(change)
            elif held:
                held.remove(_undone_by(change, held))
    return held


def _undone_by(decrement: CountChange, held: list[CountChange]) -> CountChange:
    alike = [one for one in held if one.is_for_subrequest == decrement.is_for_subrequest] or held
    own = [one for one in alike if one.module == decrement.module]
    of_content = [one for one in alike if one.is_in_content_phase]
    return (own or of_content or alike)[0]
