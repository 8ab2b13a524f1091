"""Which locations of a conf a hunt has exercised, and why it did not reach the others."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from proberlib.traffic.request import NO_STATUS
from proberlib.verdict.findings import ConfPlace


@dataclass(frozen=True)
class Locations:
    """What was known of the conf before the trials."""

    obstacles: Mapping[ConfPlace, str | None] = field(default_factory=dict)
    """Every place of the conf, with what the conf or the survey says stands in the way."""
    is_surveyed: bool = False
    """False with no conf, or with a template that has only one place for a request to go."""
    is_derived: bool = False
    """Whether requests came from the conf or a log, and not only from the user."""
    is_sought: bool = True
    """False if the user asked only for operations on the server as a whole, such as reloads."""
    needs_more_than_redirects: bool = False
    """Most production confs have a server that only redirects, which must not vouch for all the others."""


_MOST_STATUSES = 6


class Landing(NamedTuple):
    """How the requests of one trial were answered at one place."""

    place: ConfPlace
    statuses: Counter[int]
    is_exercised: bool


class Reach(NamedTuple):
    """How far the whole hunt got at one place."""

    place: ConfPlace
    statuses: Counter[int]
    reason: str | None
    """Why it was not exercised. None if it was."""


def reaches(locations: Locations, landings: Iterable[Landing]) -> list[Reach]:
    statuses = {place: Counter[int]() for place in locations.obstacles}
    exercised = set()
    for landing in landings:
        statuses[landing.place] += landing.statuses
        if landing.is_exercised:
            exercised.add(landing.place)
    return [
        Reach(place, statuses[place], None if place in exercised else _why_not(statuses[place], obstacle))
        for place, obstacle in locations.obstacles.items()
    ]


def by_name(statuses: Counter[int]) -> dict[str, int]:
    """In order, with "none" for requests that got no reply."""
    return {"none" if status == NO_STATUS else str(status): count for status, count in sorted(statuses.items())}


def statuses_in_words(statuses: Counter[int]) -> str:
    """Many are summed by their class, such as 4xx."""
    counts = Counter[str]()
    for name, count in by_name(statuses).items():
        is_summed = len(statuses) > _MOST_STATUSES and name.isdigit()
        counts[f"{name[0]}xx" if is_summed else name] += count
    return ", ".join(f"{name} x{count}" for name, count in counts.items())


def _why_not(statuses: Counter[int], obstacle: str | None) -> str:
    reasons = []
    if statuses:
        answers = ", ".join("444" if status == NO_STATUS else str(status) for status in sorted(statuses))
        reasons.append(f"it answered {answers}")
    if obstacle:
        reasons.append(obstacle)
    return "; ".join(reasons) or "none of the chosen operations applies to it"
