"""Hunts many locations in one trial, and splits them only if something goes wrong. It touches no server itself."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

from proberlib.hunting.operations import catalogue
from proberlib.hunting.operations.catalogue import OPERATIONS
from proberlib.hunting.operations.mix import EFFORT, FIRST_ROUNDS
from proberlib.hunting.options import HuntOptions
from proberlib.hunting.plan.step import Step
from proberlib.hunting.plan.workload import Seen, Workload
from proberlib.verdict.doubts import DoubtKind
from proberlib.verdict.observations import NotRun, Observation

WIDEST = 100
# Each trial reads the whole server, which grows with the conf, so a very large conf gets wider mixes instead of more.
# These operations can have them, since they hold nothing open between rounds.
_MOST_MIXES = 10
_HOLD_NOTHING = ("get", "post", "abort")
# A bug that every location has is not worth a trial for each.
_MOST_NAMED = 5
# Once anything has grown in a mix, each location gets one in this many of the operations of a full trial.
_CLOSER_LOOK_SHARE = 4
_FOR_WAITING_CLIENTS = ("hold", "websocket")
# No location is to blame for these.
_NOT_WORTH_A_SPLIT = (
    DoubtKind.UNEXERCISED,
    DoubtKind.UNREAD,
    DoubtKind.BROKEN,
    DoubtKind.STARTUP_ERROR,
    DoubtKind.WRITE_REFUSED,
)

Taken = Observation | NotRun


def plan(named: Collection[str], workloads: Sequence[Workload], width: int = WIDEST) -> list[Step]:
    """Like `catalogue.steps_for`, with one step for many derived workloads where the operation allows it."""
    steps = []
    if not named:
        steps += [Step("hold", (workload,)) for workload in workloads if workload.seen is Seen.HELD]
    mixable: dict[Step, list[Workload]] = {}
    for step in catalogue.steps_for(catalogue.choose(named), workloads):
        seen = step.workload.seen
        if step.is_of_server:
            steps.append(step)
        elif OPERATIONS[step.operation].is_default and seen in (Seen.SERVED, Seen.REFUSED):
            mixable.setdefault(step.on(), []).append(step.workload)
        elif seen is not Seen.HELD or step.operation in _FOR_WAITING_CLIENTS:
            steps.append(step)

    mixed = []
    for step, parts in mixable.items():
        groups = math.ceil(len(parts) / width)
        if step.operation in _HOLD_NOTHING and len(parts) > _MOST_MIXES * WIDEST:
            groups = _MOST_MIXES
        mixed += _in_groups(step.on(*parts), groups)
    return [*mixed, *steps]


def in_pieces(parts: Sequence[Workload], count: int) -> list[Sequence[Workload]]:
    """Of equal length, as far as can be."""
    return [parts[number * len(parts) // count : (number + 1) * len(parts) // count] for number in range(count)]


def _in_groups(step: Step, groups: int) -> list[Step]:
    return [each for piece in in_pieces(step.workloads, groups) for each in _steps(step, piece)]


def _narrower(step: Step) -> list[Step]:
    """Its halves or, of a very wide mix, those of the usual width."""
    return _in_groups(step, max(2, math.ceil(len(step.workloads) / WIDEST)))


def _steps(step: Step, parts: Sequence[Workload]) -> list[Step]:
    """For so few parts, a full trial of each costs no more than a mix."""
    if len(parts) <= EFFORT:
        return [step.on(part) for part in parts]
    return [step.on(*parts)]


class Splitter:
    """`alone` takes a step as a hunt always does. `attempt` takes it once, with the given options."""

    def __init__(
        self, options: HuntOptions, alone: Callable[[Step], Taken], attempt: Callable[[Step, HuntOptions], Taken]
    ) -> None:
        self._options = options
        self._alone = alone
        self._attempt = attempt
        self._guilty: set[Workload] = set()
        self._closer_look = options.ops // _CLOSER_LOOK_SHARE
        self._named: Counter[tuple[object, ...]] = Counter()
        """For each kind of trouble, how many locations were found to have it."""

    def take(self, step: Step) -> Iterator[Taken]:
        """The locations that went wrong under an earlier operation are taken alone from the start."""
        if not step.is_mix:
            yield self._alone(step)
            return
        rounds = math.ceil(EFFORT * self._options.ops / min(len(step.workloads), WIDEST))
        apart = [part for part in step.workloads if part in self._guilty][:_MOST_NAMED]
        others = [part for part in step.workloads if part not in apart]
        for each in (*map(step.on, apart), *_steps(step, others)):
            yield from self._take(each, rounds)

    def _take(self, step: Step, rounds: int) -> Iterator[Taken]:
        if not step.is_mix:
            taken = self._alone(step)
            if trouble := _trouble(taken):
                self._guilty.add(step.workload)
                self._named[trouble] += 1
            yield taken
            return

        # In a very wide mix, each location gets as many rounds and as much time as in one of the usual width.
        usual_width = min(len(step.workloads), WIDEST)
        settle = max(FIRST_ROUNDS[-1], self._options.settle // usual_width)
        seconds = self._options.max_seconds * len(step.workloads) / usual_width
        options = replace(self._options, ops=rounds, settle=settle, max_seconds=seconds)
        whole = self._attempt(step, replace(options, no_trace=True))
        if isinstance(whole, NotRun):
            yield whole
        elif _trouble(whole):
            yield from self._split(step, whole, options)
        elif whole.quiet.settled and rounds < self._closer_look:
            # So few rounds cannot tell growth that has stopped from a leak that is rare.
            yield from self._take(step, self._closer_look)
        else:
            yield whole

    def _split(self, step: Step, whole: Observation, options: HuntOptions) -> Iterator[Taken]:
        if self._named[_trouble(whole)] < _MOST_NAMED:
            seen = []
            for each in _narrower(step):
                for taken in self._take(each, options.ops):
                    yield taken
                    if isinstance(taken, Observation):
                        seen.append(taken)
            if _account_for(whole, seen):
                return
        # Every location has it, or it takes two of them together. This time it is traced.
        yield self._attempt(step, options)


def _trouble(taken: Taken) -> tuple[object, ...]:
    """Equal for trials that went wrong in the same way, and empty for one that did not."""
    if not isinstance(taken, Observation):
        return ()
    gauges = frozenset(finding.gauge for finding in taken.findings)
    kinds = frozenset(doubt.kind for doubt in taken.doubts if doubt.kind not in _NOT_WORTH_A_SPLIT)
    if not (gauges or kinds):
        return ()
    return taken.label.operation, gauges or kinds


def _account_for(whole: Observation, halves: Sequence[Observation]) -> bool:
    """Whether what grew in the whole is a bug of one part, or a cache that a part's longer trial saw fill."""
    grew = {finding.gauge for finding in whole.findings}
    settled = {one.key.gauge for half in halves for one in half.quiet.settled}
    return any(half.findings for half in halves) or grew <= settled
