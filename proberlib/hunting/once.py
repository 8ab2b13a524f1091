"""What a pass sends: each operation of each step once, and each shape once."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial

from proberlib.hunting.operations.base import DoesNotApply, Operation
from proberlib.hunting.operations.catalogue import OPERATIONS, PLAIN_OPERATIONS
from proberlib.hunting.operations.replay import traffic_for
from proberlib.hunting.operations.request import TIMED_IN_A_MIX
from proberlib.hunting.options import HuntOptions
from proberlib.hunting.plan.step import Step
from proberlib.hunting.variety import plan
from proberlib.server.target import Target
from proberlib.verdict.findings import Label

# A second request may be the first to use what the module has kept of an earlier one.
_TWICE = ("get", "post", "request", "faults", "explore")
# These vary from one operation to the next, and have done all that they do after so many. The first two begin with
# nine plain requests.
_ROUND = dict.fromkeys(_TWICE, 2) | {"abort": 25, "http2": 16, "websocket": 4, "keepalive": 4, "timers": 3, "hold": 2}
_ROUND_OF_A_PART = _ROUND | {"abort": TIMED_IN_A_MIX + 16, "http2": TIMED_IN_A_MIX + 7}
_WITH_FULL_HANDSHAKES = (*PLAIN_OPERATIONS, "faults")


def operations(server: Target, steps: Sequence[Step], options: HuntOptions) -> Generator[Operation, None, None]:
    """One for each workload of each step, so that its label and its `step` name one place and one shape.

    A single `perform(1)` does all that there is to do with it. Each is closed in turn.
    """
    options = replace(options, no_trace=True)
    for step in steps:
        if step.operation in ("variety", "explore"):
            yield from _shapes(server, step, options)
            continue
        for part in step.parts():
            with suppress(DoesNotApply), closing(_set_up(server, part, options)) as operation:
                if step.operation not in _WITH_FULL_HANDSHAKES:
                    operation.resume_sessions()
                yield _Once(operation, operation.step, operation.label, partial(_go_round, operation))


def _set_up(server: Target, step: Step, options: HuntOptions) -> Operation:
    if step.operation != "faults":
        return OPERATIONS[step.operation].load().for_step(server, step, options)
    if step.is_of_server:
        raise DoesNotApply("a pass makes no call fail")
    return traffic_for(server, step, options)


def _go_round(operation: Operation) -> None:
    step, done = operation.step, 0
    rounds = _ROUND_OF_A_PART if step.is_part else _ROUND
    while done < rounds.get(step.operation, 1):
        done += operation.perform(1)


def _shapes(server: Target, step: Step, options: HuntOptions) -> Iterator[Operation]:
    # The shapes take long to load, and a hunt with --op may have none.
    from proberlib.hunting.tours import tour_for

    times = _ROUND.get(step.operation, 1)
    with suppress(DoesNotApply), closing(tour_for(server, step, options)) as tour:
        for number, part in enumerate(plan.parts_of(step)):
            if tour.sends(number):
                yield _Once(tour, step.on(part), tour.label_of(number), partial(tour.send, number, times))


class _Once(Operation):
    """So much of another operation as `act` does."""

    def __init__(self, whole: Operation, step: Step, label: Label, act: Callable[[], None]) -> None:
        super().__init__(whole.target, step, whole.options)
        self.statuses = whole.statuses
        self.provokes_errors = whole.provokes_errors
        self._label = label
        self._act = act

    @property
    def label(self) -> Label:
        return self._label

    def perform(self, count: int) -> int:
        self._act()
        return 1
