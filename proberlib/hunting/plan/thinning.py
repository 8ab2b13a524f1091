"""What the passes send to a conf with more locations than a mix holds. It touches no server.

A pass is slow, and locations run the same code if they and their servers have the same directives. So a hundred
locations, and at least one of each kind, get every operation. The others get the plain request, unless a trial finds a
bug there.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from proberlib.hunting.operations.catalogue import PLAIN_OPERATIONS
from proberlib.hunting.plan.mixes import WIDEST
from proberlib.hunting.plan.step import Step
from proberlib.hunting.plan.workload import Workload


class Thinned(NamedTuple):
    kept: Sequence[Step]
    """What is only a plain request to one more location comes last, in case the time runs out."""
    spared: Sequence[Step] = ()

    def spared_at(self, names: Collection[str | None]) -> list[Step]:
        steps = []
        for step in self.spared:
            if parts := [part for part in step.workloads if part.name in names]:
                steps.append(step.on(*parts))
        return steps


def thinned(steps: Sequence[Step]) -> Thinned:
    mixed = dict.fromkeys(part for step in steps if _is_of_locations(step) for part in step.workloads)
    chosen = _representatives(list(mixed))
    first, last, spared = [], [], []
    for step in steps:
        if not _is_of_locations(step):
            first.append(step)
            continue
        if own := [part for part in step.workloads if part in chosen]:
            first.append(step.on(*own))
        if others := [part for part in step.workloads if part not in chosen]:
            if step.operation in PLAIN_OPERATIONS:
                last.append(step.on(*others))
            else:
                spared.append(step.on(*others))
    return Thinned([*first, *last], spared)


def _is_of_locations(step: Step) -> bool:
    """`variety` shares its shapes out by itself."""
    return step.is_mix and step.operation != "variety"


def _representatives(workloads: Sequence[Workload]) -> set[Workload]:
    """The kinds take turns to name one."""
    kinds: defaultdict[object, list[Workload]] = defaultdict(list)
    for workload in workloads:
        directives = workload.likeness or workload.name, workload.server_likeness
        kinds[directives, workload.listener, workload.seen].append(workload)
    in_turn = [workload for turn in itertools.zip_longest(*kinds.values()) for workload in turn if workload]
    return set(in_turn[: max(WIDEST, len(kinds))])
