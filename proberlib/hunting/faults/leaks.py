"""Tells what a failed call leaks from what the server would have leaked anyway."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from proberlib.hunting.explain.leak_search import LeakSearch
from proberlib.hunting.faults.bed import Bed
from proberlib.hunting.faults.damage import Damaged
from proberlib.hunting.measure.trial import Trial
from proberlib.trace.request_history import KEPT_REFERENCE
from proberlib.trace.stack import Leak
from proberlib.verdict.causes import Sighting
from proberlib.verdict.doubts import Doubt
from proberlib.verdict.findings import Finding, Incident, Key


class Leaked(NamedTuple):
    findings: Sequence[Finding] = ()
    sightings: Sequence[Sighting] = ()


class FailureLeaks:
    """`doubt` is told why a failure could be neither convicted nor acquitted."""

    def __init__(self, bed: Bed, deadline: float, doubt: Callable[[Doubt], object]) -> None:
        self._bed, self._failing = bed, bed.failing
        self._deadline = deadline
        self._doubt = doubt
        self._usual: dict[Key, Finding] | None = None
        """What is not put down to a failure. None until that has been measured."""
        self._usual_signatures: set[object] = set()
        self.growing_anyway: list[str] = []

    def of_the_present_aim(self, grown: Collection[Key]) -> Leaked:
        """`grown` are the gauges that one failure has raised. Raises Damaged."""
        # The gauges cannot tell whether it adds to the usual growth, but the tracer can, and sooner.
        usual = list((self._usual or {}).values())
        if grown and self._usual_keys().issuperset(grown) and not self._new_sightings(usual):
            return Leaked()
        findings = self._growth(self._doubt)
        if not findings:
            return Leaked()
        # What has run out cannot be taken again.
        self._bed.replace_workers()
        if self._usual is None:
            self._learn_usual()

        sightings = self._new_sightings(findings)
        explained = [finding for sighting in sightings for finding in sighting.findings]
        new = [finding for finding in findings if finding in explained or finding.key not in self._usual_keys()]
        if self._failing.in_master:
            # nginx undoes a load in one way, wherever it failed, so every later call would leak the same.
            self._take_as_usual(findings, sightings)
        return Leaked(new, sightings)

    def _growth(self, doubt: Callable[[Doubt], object]) -> list[Finding]:
        """What keeps growing as the operation is repeated."""
        with self._bed.traced():
            trial = Trial(self._failing, deadline=self._deadline)
            try:
                seen = trial.run()
            except Damaged as damage:
                # A worker with no connection left answers nobody.
                if damage.incident is Incident.UNANSWERED and (findings := trial.growth_so_far()):
                    return findings
                raise
        growth = [finding for finding in seen.findings if not finding.incident]
        if seen.doubts and not growth:
            doubt(seen.doubts[0])
        return growth

    def _learn_usual(self) -> None:
        """A leak that needs no failure is for the other operations, which give a cache its time to fill."""
        with self._failing.unaimed():
            findings = self._growth(lambda _: None)
            self._take_as_usual(findings, self._new_sightings(findings) if findings else [])
        self.growing_anyway = [finding.gauge for finding in findings]

    def _take_as_usual(self, findings: Sequence[Finding], sightings: Sequence[Sighting]) -> None:
        brief = {finding.key: replace(finding, ops=self._failing.traced_ops) for finding in findings}
        self._usual = (self._usual or {}) | brief
        self._usual_signatures |= {sighting.signature for sighting in sightings}

    def _usual_keys(self) -> set[Key]:
        keys = set(self._usual or ())
        return keys | {Key(key.process, "heap_bytes") for key in keys if key.gauge == "heap_chunks"}

    def _new_sightings(self, findings: Sequence[Finding]) -> list[Sighting]:
        found = LeakSearch(self._failing, findings).run()
        if not self._failing.in_master:
            self._bed.is_harmed = True
        sightings = [_marked(one.sighting(findings)) for one in found]
        return [sighting for sighting in sightings if sighting.signature not in self._usual_signatures]


def _marked(sighting: Sighting) -> Sighting:
    """All the failures after which one reference to the request is kept are one cause."""
    if isinstance(sighting.what, Leak) and sighting.what.detail == KEPT_REFERENCE:
        return sighting._replace(what=sighting.what._replace(is_at_the_mistake=True))
    return sighting
