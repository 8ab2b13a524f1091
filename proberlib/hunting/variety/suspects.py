"""Finds the shapes behind the growth of a mix, and gives them trials of their own. It touches no server itself.

Halving the mix, as is done for locations, would take a dozen trials for one shape in 200. The gauges are exact, so it
is quicker to read them after each shape of another tour. A bug that every request has would then make every shape a
suspect. So shapes that moved the gauges alike form a group, and only the first of each is tried.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from math import gcd

from proberlib.hunting.measure.sampler import Sample
from proberlib.hunting.plan.step import Step
from proberlib.hunting.variety import plan
from proberlib.hunting.variety.plan import ShapedWorkload
from proberlib.hunting.variety.request_shapes import PLAIN
from proberlib.verdict.doubts import DoubtKind
from proberlib.verdict.findings import Key
from proberlib.verdict.observations import NotRun, Observation

Taken = Observation | NotRun

# A module with more bugs than this shows the others once these are fixed.
_MOST_TRIED = 10
_MANY = 8
_TOO_MANY = "too many other shapes went wrong first"


def that_grow(numbers: Sequence[int], send: Callable[[int], object], look: Callable[[], Sample]) -> list[list[int]]:
    """The shapes after which a gauge rises, in groups. Unless many shapes agree, a rise must come twice to count."""
    rises = _rises(numbers, send, look)
    doubtful = sorted(number for group in _grouped(rises) if len(group) < _MANY for number in group)
    for number, again in _rises(doubtful, send, look).items():
        rises[number] = {key: min(rise, again[key]) for key, rise in rises[number].items() if key in again}
    return _grouped(rises)


def _grouped(rises: dict[int, dict[Key, int]]) -> list[list[int]]:
    groups = defaultdict(list)
    for number, by_gauge in rises.items():
        if by_gauge:
            # A shape that makes three requests leaks three times as much, in the same proportions.
            unit = gcd(*by_gauge.values())
            groups[frozenset((key, rise // unit) for key, rise in by_gauge.items())].append(number)
    return list(groups.values())


def _rises(
    numbers: Sequence[int], send: Callable[[int], object], look: Callable[[], Sample]
) -> dict[int, dict[Key, int]]:
    rises, before = {}, look()
    for number in numbers:
        send(number)
        after = look()
        rises[number] = {key: sum(after.values[key]) - sum(before.values[key]) for key in after.above(before)}
        before = after
    return rises


def spoiled_places(observations: Sequence[Observation]) -> set[str | None]:
    """Where the plain request crashes, hangs or never ends, each shape would only show that again, and slowly."""
    findings = [finding for seen in observations for finding in seen.findings if finding.operation == "get"]
    return {finding.path for finding in findings if finding.incident or finding.gauge == "connections_used"}


def not_sent_to(place: str) -> NotRun:
    return NotRun(plan.NAME, place, "the plain request goes wrong there")


def take(step: Step, attempt: Callable[[Step], Taken], *, may_hide_a_leak: bool) -> Iterator[Taken]:
    """The trials that a step comes to. `may_hide_a_leak` says that a leak could be accepted, and pass for another."""
    search = _Search(attempt, may_hide_a_leak)
    while step.workloads:
        whole = attempt(step)
        if isinstance(whole, NotRun):
            # What is left after a search may be only shapes that have nothing to do on this server.
            if whole.shapes != () or not search.tried:
                yield whole
            return
        if not (step.is_mix and step.seeks_suspects and whole.findings):
            yield whole
            return
        parts = plan.parts_of(step)
        if search.tried >= _MOST_TRIED:
            yield plan.not_sent([part.shape.name for part in parts], _TOO_MANY)
            return

        groups = [[parts[number] for number in group] for group in whole.suspects[: _MOST_TRIED - search.tried]]
        if any(finding.incident for finding in whole.findings):
            yield from search.for_an_incident(step, [group[0] for group in groups])
        else:
            yield from search.for_growth(step, groups)
        rest = [part for part in parts if not search.has_dealt_with(part)]
        if len(rest) == len(parts):
            # The bug is rare, or it takes several shapes together. The mix gets a full trial, and the tracer.
            step = step._replace(seeks_suspects=False)
        step = step.on(*rest)


class _Search:
    """Gives suspects trials of their own, and remembers which shapes need not go into the mix again."""

    def __init__(self, attempt: Callable[[Step], Taken], may_hide_a_leak: bool) -> None:
        self.tried = 0
        self._attempt = attempt
        self._may_hide_a_leak = may_hide_a_leak
        self._done: set[tuple[str, str]] = set()

    def has_dealt_with(self, part: ShapedWorkload) -> bool:
        return _key(part) in self._done

    def _alone(self, step: Step, part: ShapedWorkload) -> Taken:
        self.tried += 1
        return self._attempt(step.on(part))

    def for_growth(self, step: Step, groups: Sequence[Sequence[ShapedWorkload]]) -> Iterator[Taken]:
        for first, *others in groups:
            alone = self._alone(step, first)
            yield alone
            self._done.update(map(_key, [first, *others]))
            # Growth that stops by itself, as when a cache fills, says nothing of the others.
            if others and (self._may_hide_a_leak or not _has_findings(alone)):
                yield self._attempt(step.on(*others)._replace(seeks_suspects=False))

    def for_an_incident(self, step: Step, suspects: Sequence[ShapedWorkload]) -> Iterator[Taken]:
        """It ends with the first suspect that brings the incident about."""
        for suspect in suspects:
            alone = self._alone(step, suspect)
            if isinstance(alone, NotRun) or not alone.findings:
                yield alone
                continue
            # The same shape would most likely show the same bug in each other place.
            self._done.update(_key(part) for part in plan.parts_of(step) if part.shape is suspect.shape)
            if suspect.shape is PLAIN:
                self._done.update(_key(part) for part in plan.parts_of(step) if part.name == suspect.name)
                yield alone
                yield not_sent_to(suspect.name)
            else:
                # The other shapes are still measured, so the user may accept this one.
                doubts = [doubt for doubt in alone.doubts if doubt.kind is not DoubtKind.CUT_SHORT]
                yield replace(alone, doubts=doubts)
            return


def _has_findings(taken: Taken) -> bool:
    return isinstance(taken, Observation) and bool(taken.findings)


def _key(part: ShapedWorkload) -> tuple[str, str]:
    return part.name, part.shape.name
