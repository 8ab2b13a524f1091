"""Which crashes and hangs of the trials follow from a misuse of memory. It touches no server.

In a stock nginx, a misuse damages some neighbour, and the worker dies later and elsewhere. Under a checker the same
request shows the misuse, and its neighbours are out of reach. So a crash follows from a misuse that the same place has
shown, unless it came about under the checker too, by itself.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from proberlib.hunting.memcheck.blame import Misuse
from proberlib.trace.stack import Stack
from proberlib.verdict.causes import blamed, identity
from proberlib.verdict.findings import Finding, Incident, Label
from proberlib.verdict.observations import Observation

Seen = tuple[Label, Misuse]


class Collapse(NamedTuple):
    """A worker died or hung in a trial."""

    finding: Finding
    stack: Stack
    """Empty if the tracer has none."""


def collapses_in(observations: Sequence[Observation]) -> list[Collapse]:
    """Without those that a failed call brought about, since the pass makes none fail."""
    found = []
    for seen in observations:
        for finding in seen.findings:
            if finding.incident in (Incident.CRASH, Incident.HANG) and finding.operation != "faults":
                stacks = [sighting.what.stack for sighting in seen.sightings if finding in sighting.findings]
                found.append(Collapse(finding, next(iter(stacks), ())))
    return found


def stands_alone(collapse: Collapse, seen: Sequence[Seen]) -> bool:
    """Whether the same crash came about under the checker, with no misuse before it that could have caused it."""
    crashes = {identity(blamed(misuse.halt.stack)) for _, misuse in seen if misuse.halt.kind == "crash"}
    return bool(collapse.stack) and identity(blamed(collapse.stack)) in crashes


def culprit_of(collapse: Collapse, seen: Sequence[Seen]) -> Misuse | None:
    if stands_alone(collapse, seen):
        return None
    # What goes wrong as the conf is loaded belongs to no place, and can harm any.
    near = [misuse for label, misuse in seen if not label.path or is_same_place(label, collapse.finding)]
    suspects = [misuse for misuse in near if misuse.halt.kind == "memory" and _could_cause(misuse, collapse)]
    # One that is known to be a module's goes first, and then one that changes memory.
    return min(suspects, key=lambda one: (not one.halt.mistake, one.complaint.act.uses_unwritten), default=None)


def is_same_place(label: Label, finding: Finding) -> bool:
    if not finding.path:
        return not label.path
    return label.path == finding.path or not set(label.locations).isdisjoint(finding.locations)


def _could_cause(misuse: Misuse, collapse: Collapse) -> bool:
    """A read past the end changes nothing, so only the same line can die of it."""
    same_line = identity(blamed(misuse.halt.stack)[:1]) == identity(blamed(collapse.stack)[:1])
    if misuse.is_harmless_read:
        return same_line
    # A module's own endless loop is no sign of damage.
    is_in_a_module = any(frame.object_kind == "module" for frame in blamed(collapse.stack))
    return same_line or not (collapse.finding.incident is Incident.HANG and is_in_a_module)
