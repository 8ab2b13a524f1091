"""Which locations of a conf a hunt has exercised, and why it did not reach the others."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from proberlib.hunting.findings import ConfPlace
from proberlib.traffic.request import NO_STATUS

if TYPE_CHECKING:
    from proberlib.hunting.results import Trial
    from proberlib.hunting.workload import Workload


@dataclass
class Reach:
    """How far the hunt got at one place."""

    place: ConfPlace
    obstacle: str | None = None
    """What the conf or the survey says stands in the way."""
    statuses: Counter[int] = field(default_factory=Counter)
    is_exercised: bool = False

    @property
    def reason(self) -> str | None:
        if self.is_exercised:
            return None
        answers = ", ".join("444" if status == NO_STATUS else str(status) for status in sorted(self.statuses))
        refused = answers and f"it answered {answers}"
        return "; ".join(filter(None, [refused, self.obstacle])) or "none of the chosen operations applies to it"


class Coverage:
    """`is_derived` says that the requests came from the conf or a log, and not from the user."""

    def __init__(self, reaches: Sequence[Reach] = (), *, is_surveyed: bool = False, is_derived: bool = False) -> None:
        self.reaches = reaches
        self.is_surveyed = is_surveyed
        """False with no conf, or with a template that has only one place for a request to go."""
        self.is_derived = is_derived
        self.is_sought = True
        """False if the user asked only for operations on the server as a whole, such as reloads."""
        self.needs_more_than_redirects = False
        """Most production confs have a server that only redirects, which must not vouch for all the others."""
        self._by_place = {reach.place: reach for reach in reaches}

    @property
    def exercised(self) -> int:
        return sum(reach.is_exercised for reach in self.reaches)

    @property
    def doubt(self) -> str | None:
        if self.is_derived and not self.exercised and self.is_sought:
            return "no location was exercised; give a request that is served, or expect a status (--expect-status)"
        statuses = {status for reach in self.reaches if reach.is_exercised for status in reach.statuses}
        if (
            self.is_derived
            and self.is_sought
            and self.needs_more_than_redirects
            and all(s // 100 == 3 for s in statuses)
        ):
            return "only redirects were exercised; give a request that is served, or expect them (--expect-status)"
        return None

    def count(self, workload: Workload, trial: Trial, expected: Collection[int]) -> None:
        from proberlib.hunting.statuses import refusal

        for part, statuses in zip(
            workload.parts or [workload], trial.statuses_of_parts or [trial.statuses], strict=True
        ):
            proved = not workload.parts and bool(trial.findings or (trial.served and not trial.doubt))
            # Only a GET was followed through its redirects.
            for place in part.places[:1] if trial.operation == "post" else part.places:
                self._by_place[place].statuses += statuses
                self._by_place[place].is_exercised |= proved or bool(statuses and not refusal(statuses, expected))

    def excuse_refusals(self, trials: Sequence[Trial]) -> None:
        """A location that refuses a derived request is listed as such, and casts no doubt on the others."""
        for trial in trials if self.is_derived and self.exercised else ():
            if trial.unexercised:
                trial.doubt = None
