"""Calls that a module must not make."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from proberlib.hunting.passes import Pass
from proberlib.hunting.plan.step import Step
from proberlib.verdict.observations import NotRun, Observation


class DetectorPass(Pass):
    def run(self, steps: Sequence[Step], earlier: Sequence[Observation]) -> Iterator[Observation | NotRun]:
        yield from ()
