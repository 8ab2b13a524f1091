"""Runs the detectors on one server after another, and turns what they saw into observations."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from itertools import chain

from proberlib.errors import ProberError
from proberlib.hunting import once
from proberlib.hunting.detectors.blocking import BlockingCalls
from proberlib.hunting.detectors.detector import Detector, Offence
from proberlib.hunting.detectors.locks import MissingLocks
from proberlib.hunting.explain.traced_run import TracedRun, perform_if_possible
from proberlib.hunting.measure import progress
from proberlib.hunting.operations.base import Operation
from proberlib.hunting.options import HuntOptions
from proberlib.hunting.plan.step import Step
from proberlib.probe import procfs
from proberlib.server.boot import OwnServer
from proberlib.trace.frames import describe_caller
from proberlib.trace.stack import Halt
from proberlib.verdict.causes import Sighting, blamed
from proberlib.verdict.findings import Incident, Label, Occurrence
from proberlib.verdict.observations import Observation

_DETECTORS: tuple[type[Detector], ...] = (MissingLocks, BlockingCalls)


class Patrol:
    def __init__(self, options: HuntOptions, passed_over: Collection[str], *, has_built_in_modules: bool) -> None:
        """`passed_over` are the labels of the operations that are not to be sent."""
        self._options = options
        self._passed_over = passed_over
        self._has_built_in_modules = has_built_in_modules
        self._offences: defaultdict[type[Detector], list[Offence]] = defaultdict(list)
        self._ops = 0
        self._began = time.monotonic()

    def send(self, server: OwnServer, steps: Sequence[Step], sought: Collection[Incident]) -> None:
        """Raises ProberError if not all could be sent and watched. What was seen by then is kept."""
        kinds = [kind for kind in _DETECTORS if kind.incident in sought]
        detectors = [kind(has_built_in_modules=self._has_built_in_modules) for kind in kinds]
        try:
            with closing(once.operations(server, steps, self._options)) as operations:
                if first := next(operations, None):
                    with TracedRun(first, detectors, ["worker"]):
                        self._perform(chain([first], operations), detectors)
        except (OSError, procfs.Gone) as error:
            raise ProberError(f"the traced run ended with {type(error).__name__}: {error}") from error
        finally:
            for detector in detectors:
                self._offences[type(detector)] += detector.offences()

    def _perform(self, operations: Iterator[Operation], detectors: Sequence[Detector]) -> None:
        for operation in operations:
            label, server = operation.label, operation.target
            if str(label) in self._passed_over:
                continue
            if time.monotonic() - self._began > self._options.max_seconds * server.scale:
                raise ProberError(f"the time ran out before {label.operation}; raise --max-seconds")
            for detector in detectors:
                detector.during = label
            perform_if_possible(operation, 1)
            self._ops += 1
            # What a worker does after its reply belongs to the same operation.
            workers = procfs.workers_of(server.master()) or [server.master()]
            if progress.hung(lambda: progress.at_work(workers), server.timeout):  # noqa: B023
                raise ProberError(f"a worker hung under {label.operation}, so the rest was not sent")

    def results(self) -> Iterator[Observation]:
        for kind, offences in self._offences.items():
            if sightings := _sightings(kind, offences):
                findings = [sighting.findings[0] for sighting in sightings]
                seconds = time.monotonic() - self._began
                yield Observation(Label(kind.kind), self._ops, seconds, findings, sightings=sightings)


def _sightings(kind: type[Detector], offences: Sequence[Offence]) -> list[Sighting]:
    """For each line of a module and each path, the first operation that came to it, which is the plainest."""
    distinct: dict[object, Offence] = {}
    for offence in offences:
        distinct.setdefault((offence.places, offence.during.path), offence)
    sightings: dict[object, Sighting] = {}
    for places, words, during in distinct.values():
        stack = describe_caller(places)
        is_built_in = not any(frame.object_kind == "module" for frame in stack)
        halt = Halt(kind.kind, stack, detail=words, is_owner_unknown=is_built_in)
        finding = during.occurrence(Occurrence(kind.incident, 1, [words]), 1)
        sightings.setdefault((blamed(stack), during.path), Sighting(halt, 1, "worker", [finding]))
    return list(sightings.values())
