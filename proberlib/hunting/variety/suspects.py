"""Finds the shapes behind the growth of a mix, and gives them trials of their own. It touches no server itself.

Halving the mix, as is done for locations, would take a dozen trials for one shape in 200. The gauges are exact, so it
is quicker to read them after each shape of another tour. A bug that every request has would then make every shape a
suspect. So shapes that moved the gauges alike form a group, and only the first of each is tried.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction

from proberlib.hunting.measure.sampler import Sample
from proberlib.hunting.plan.step import Step
from proberlib.hunting.variety import plan
from proberlib.hunting.variety.request_shapes import PLAIN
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
            unit = min(by_gauge.values())
            groups[frozenset((key, Fraction(rise, unit)) for key, rise in by_gauge.items())].append(number)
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


def not_sent_to(places: Sequence[str]) -> NotRun:
    return plan.not_sent([f"those for {name}" for name in places], "the plain request goes wrong there")


def take(step: Step, attempt: Callable[[Step], Taken], *, may_hide_a_leak: bool) -> Iterator[Taken]:
    """The trials that a step comes to. `may_hide_a_leak` says that a leak could be accepted, and pass for another."""
    tried = 0
    while step.workloads:
        whole = attempt(step)
        if isinstance(whole, NotRun) and tried and whole.reason == plan.ONLY_REPEATS:
            return
        if isinstance(whole, NotRun) or not (step.is_mix and step.seeks_suspects and whole.findings):
            yield whole
            return
        if tried >= _MOST_TRIED:
            yield plan.not_sent([part.shape.name for part in plan.parts_of(step)], _TOO_MANY)
            return

        parts, cleared = plan.parts_of(step), set[int]()
        is_growth = not any(finding.incident for finding in whole.findings)
        for group in whole.suspects[: _MOST_TRIED - tried]:
            tried += 1
            yield (alone := attempt(step.on(parts[group[0]])))
            has_findings = isinstance(alone, Observation) and bool(alone.findings)
            if has_findings or is_growth:
                cleared.update(group)
            # Growth that stops by itself, as when a cache fills, says nothing of the rest of its group either.
            is_rest_open = may_hide_a_leak if has_findings else is_growth
            if is_rest_open and group[1:]:
                yield attempt(step.on(*(parts[number] for number in group[1:]))._replace(seeks_suspects=False))
            if has_findings and not is_growth:
                culprit = parts[group[0]]
                # The same shape would most likely show the same bug in each other place.
                cleared.update(number for number, part in enumerate(parts) if part.shape is culprit.shape)
                if culprit.shape is PLAIN:
                    # Every other shape for that place would go the same way.
                    cleared.update(number for number, part in enumerate(parts) if part.name == culprit.name)
                    yield not_sent_to([culprit.name])
                break

        step = step.on(*(part for number, part in enumerate(parts) if number not in cleared))
        if not cleared:
            # The growth is rare, or it takes several shapes together. The mix gets a full trial, and the tracer.
            step = step._replace(seeks_suspects=False)
