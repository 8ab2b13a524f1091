"""Hunts many locations in one trial, and splits them only if something grows."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from proberlib.hunting import operations
from proberlib.hunting.operations import OPERATIONS, Step
from proberlib.hunting.operations.mix import EFFORT, FIRST_ROUNDS
from proberlib.hunting.options import HuntOptions
from proberlib.hunting.results import NotRun, Trial
from proberlib.hunting.workload import Workload

WIDEST = 100
# A fault that every location has is not worth a trial for each.
_MOST_NAMED = 5
# Once anything has grown in a mix, each location gets one in this many of the operations of a full trial.
_CLOSER_LOOK_SHARE = 4
_FOR_WAITING_CLIENTS = ("hold", "websocket")

Taken = tuple[Step, Trial | NotRun]


def plan(named: Collection[str], workloads: Sequence[Workload], width: int = WIDEST) -> list[Step]:
    """Like `operations.plan`, with one step for up to `width` derived workloads where the operation allows it."""
    chosen = operations.choose(named)
    held = [workload for workload in workloads if workload.seen == "held"]
    steps = [] if named else [Step("hold", workload) for workload in held]
    mixable: dict[tuple[str, str], list[Workload]] = {}
    for step in operations.plan(chosen, workloads):
        entry, seen = OPERATIONS[step.operation], step.workload.seen
        if entry.scope != "server" and entry.is_default and seen in ("served", "refused"):
            mixable.setdefault((step.operation, step.way), []).append(step.workload)
        elif seen != "held" or not step.path or step.operation in _FOR_WAITING_CLIENTS:
            steps.append(step)
    mixed = []
    for (name, way), parts in mixable.items():
        groups = math.ceil(len(parts) / width)
        for number in range(groups):
            mixed += _steps(name, way, parts[number * len(parts) // groups : (number + 1) * len(parts) // groups])
    return [*mixed, *steps]


def _steps(operation: str, way: str, parts: Sequence[Workload]) -> list[Step]:
    if len(parts) <= EFFORT:
        return [Step(operation, part, way) for part in parts]
    places = tuple(dict.fromkeys(place for part in parts for place in part.places))
    return [Step(operation, Workload(f"{len(parts)} locations", "", places=places, parts=tuple(parts)), way)]


class Splitter:
    """`alone` takes a step as a hunt always does. `attempt` takes it once, with the given options."""

    def __init__(
        self,
        options: HuntOptions,
        alone: Callable[[Step], Trial | NotRun],
        attempt: Callable[[Step, HuntOptions], Trial | NotRun],
    ) -> None:
        self._options = options
        self._alone = alone
        self._attempt = attempt
        self._guilty: dict[Workload, None] = {}
        self._closer_look = options.ops // _CLOSER_LOOK_SHARE
        self._named: Counter[tuple[str, ...]] = Counter()

    def take(self, step: Step) -> list[Taken]:
        """The locations that went wrong under an earlier operation are taken alone from the start."""
        parts = step.workload.parts
        if not parts:
            return [(step, self._alone(step))]
        rounds = math.ceil(EFFORT * self._options.ops / len(parts))
        apart = [part for part in parts if part in self._guilty][:_MOST_NAMED]
        steps = [step._replace(workload=part) for part in apart]
        steps += _steps(step.operation, step.way, [part for part in parts if part not in apart])
        return [taken for each in steps for taken in self._take(each, rounds)]

    def _take(self, step: Step, rounds: int) -> list[Taken]:
        parts = step.workload.parts
        if not parts:
            taken = self._alone(step)
            if trouble := _trouble(taken):
                self._guilty[step.workload] = None
                self._named[trouble] += 1
            return [(step, taken)]

        settle = max(FIRST_ROUNDS[-1], self._options.settle // len(parts))
        options = replace(self._options, ops=rounds, settle=settle)
        whole = self._attempt(step, replace(options, no_trace=True))
        if isinstance(whole, Trial) and whole.settled and not _trouble(whole) and rounds < self._closer_look:
            # So few rounds cannot tell growth that has stopped from a leak that is rare.
            return self._take(step, self._closer_look)
        if not (trouble := _trouble(whole)):
            return [(step, whole)]
        found = []
        if self._named[trouble] < _MOST_NAMED:
            halves = [each for half in _halves(parts) for each in _steps(step.operation, step.way, half)]
            found = [taken for each in halves for taken in self._take(each, rounds)]
            if _account_for(whole, [taken for _, taken in found]):
                return found
        # Every location has it, or it takes two of them together. This time it is traced.
        return [*found, (step, self._attempt(step, options))]


def _halves(parts: Sequence[Workload]) -> list[Sequence[Workload]]:
    return [parts[: len(parts) // 2], parts[len(parts) // 2 :]]


def _trouble(taken: Trial | NotRun) -> tuple[str, ...]:
    """Equal for trials that went wrong in the same way, and empty for one that did not."""
    if isinstance(taken, NotRun) or not (taken.findings or (taken.doubt and not taken.unexercised)):
        return ()
    gauges = sorted({finding.gauge for finding in taken.findings})
    return taken.operation, *(gauges or [re.sub(r"\d+", "", taken.doubt or "")])


def _account_for(whole: Trial | NotRun, halves: Sequence[Trial | NotRun]) -> bool:
    """Whether what grew in the whole is a fault of one part, or a cache that a part's longer trial saw fill."""
    grew = {finding.gauge for finding in whole.findings} if isinstance(whole, Trial) else set()
    trials = [trial for trial in halves if isinstance(trial, Trial)]
    return any(trial.findings for trial in trials) or grew <= {one.key.gauge for t in trials for one in t.settled}
