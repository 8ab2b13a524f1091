"""The operation `variety`. In a mix, one operation is a tour, which sends each shape once."""

from __future__ import annotations

import itertools
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from proberlib.conf import hazards, intentions
from proberlib.hunting.measure.sampler import GAUGES, Sampler
from proberlib.hunting.operations import statuses
from proberlib.hunting.operations.base import DoesNotApply, Misbehaved
from proberlib.hunting.operations.request import RequestOperation
from proberlib.hunting.options import HuntOptions
from proberlib.hunting.plan.step import ServerKind, Step
from proberlib.hunting.schedule import Schedule
from proberlib.hunting.variety import caches, long_exchanges, plan, suspects
from proberlib.hunting.variety.clients import MeantToWait, Visitor
from proberlib.hunting.variety.errands import Errands
from proberlib.hunting.variety.long_exchanges import LongExchange
from proberlib.hunting.variety.plan import ShapedWorkload
from proberlib.hunting.variety.request_shapes import PLAIN
from proberlib.hunting.variety.shape import Manner, Shape
from proberlib.probe import procfs
from proberlib.probe.allocators import still_windows
from proberlib.probe.snapshot import NoSnapshot
from proberlib.server.boot import OwnServer
from proberlib.server.target import Target
from proberlib.verdict.coverage import Landing
from proberlib.verdict.doubts import Doubt
from proberlib.verdict.findings import Finding, Key, Label
from proberlib.verdict.observations import NotRun, Settled

_KEPT_WAITING = "clients are kept waiting there, which --op hold is for"
_TIMED_TOURS = 3
# Filling the caches may take this share of --max-seconds.
_SHARE_FOR_CACHES = 4
_LONG = (Manner.TAKES_LONG_REPLY, Manner.SENDS_LONG_UPLOAD)


class Variety(RequestOperation):
    mixes_itself = True
    provokes_errors = True
    connects_each_time = False

    def __init__(self, target: Target, step: Step, options: HuntOptions) -> None:
        if not isinstance(target, OwnServer):
            raise DoesNotApply("shapes are sent only to a server that this process started")
        super().__init__(target, step, options)
        self._server = target
        self._visitor = Visitor(self, target)
        self._errands = Errands(target, self.workers)
        self._parts: dict[int, ShapedWorkload] = {}
        """Those that are sent, by their numbers in the step."""
        self._left_out: defaultdict[str, list[ShapedWorkload]] = defaultdict(list)
        """By the reason."""
        for number, part in enumerate(plan.parts_of(step)):
            if self._errands.only_repeats(part):
                continue
            if reason := self._errands.why_left_out(part):
                self._left_out[reason].append(part)
            else:
                self._parts[number] = part
        self._plain_statuses: defaultdict[str, Counter[int]] = defaultdict(Counter)
        """By the name of the place."""
        self._latest: list[int] = []
        """The part that is being sent or was the last, and the one before it."""
        self._is_between_tours = True
        self._tours = 0
        self._tour_seconds = 0.0
        self._require_parts()

    def _require_parts(self) -> None:
        if not self._parts:
            names = dict.fromkeys(part.shape.name for parts in self._left_out.values() for part in parts)
            reason = "; ".join(self._left_out) or "its shapes would only repeat the plain request"
            raise DoesNotApply(reason, tuple(names))

    @property
    def label(self) -> Label:
        return plan.label_of(self.step, list(self._parts.values()), self.options)

    def perform(self, count: int) -> int:
        if self.step.is_mix or self._tours or plan.parts_of(self.step)[0].shape.manner in _LONG:
            self._tour_seconds = self._tour()
            if self._tours == 1 and self.step.is_mix and self.options.has_caches:
                self._fill_caches()
            return 1
        # The schedule depends on this time. It is the median, since the first request is never a usual one.
        self._tour_seconds = statistics.median(self._tour() for _ in range(_TIMED_TOURS))
        return _TIMED_TOURS

    def _tour(self) -> float:
        """Return the seconds that it took."""
        began, self._is_between_tours = time.monotonic(), False
        self.workers = self._living_workers()
        self._visitor.begin_tour()
        for number in list(self._parts):
            if number in self._parts:
                self._latest = [number, *self._latest[:1]]
                self._send(number)
        self._require_parts()
        self._tours, self._is_between_tours = self._tours + 1, True
        return time.monotonic() - began

    def _fill_caches(self) -> None:
        """Only after the first tour, so that each shape also meets the caches while they have room."""
        options = self.options
        places = itertools.cycle({part.name: part for part in self._parts.values()}.values())
        sampler = Sampler(self.target, options.ignore, "numbers", self.watches)
        seconds = options.max_seconds * self.target.scale / _SHARE_FOR_CACHES

        def send() -> None:
            with self._errands.prepared(next(places), PLAIN) as errand, self._visitor.connected(errand) as client:
                self.exchange([(client, errand.request)])

        caches.fill(send, lambda: sampler.look(0), len(self.workers), options.settle, seconds)

    def _living_workers(self) -> list[int]:
        if all(map(procfs.is_alive, self.workers)):
            return self.workers
        return [worker.pid for worker in self.target.snapshot(["pid"]).workers]

    def _send(self, number: int) -> None:
        part = self._parts[number]
        if part.name not in self._errands.plain_replies:
            if not self._send_shape(part, PLAIN):
                self._leave_out_place(part.name)
                return
            self._errands.plain_replies[part.name] = self._visitor.last
        for earlier in part.requests[:-1]:
            with self.connected([earlier]) as sending:
                self.exchange(sending)
        if part.shape.after:
            self._send_shape(part, part.shape.after)
        if not self._send_shape(part, part.shape):
            self._left_out[_KEPT_WAITING].append(self._parts.pop(number))

    def send_alone(self, part: ShapedWorkload) -> bool:
        """Send a part that is none of the step's own. False if it cannot be sent, or its client is meant to wait."""
        if self._errands.only_repeats(part) or self._errands.why_left_out(part):
            return False
        self.workers = self._living_workers()
        self._parts = {0: part}
        self._send(0)
        return bool(self._parts)

    @property
    def last_status(self) -> int:
        return self._visitor.last.status

    def _leave_out_place(self, name: str) -> None:
        self._left_out[_KEPT_WAITING] += [part for part in self._parts.values() if part.name == name]
        self._parts = {number: part for number, part in self._parts.items() if part.name != name}

    def _send_shape(self, part: ShapedWorkload, shape: Shape) -> bool:
        """False if the client was meant to wait."""
        try:
            if shape.manner in _LONG and not self._tours:
                self._look_within(part, shape)
            elif shape.manner not in _LONG or all(one.shape.manner in _LONG for one in self._parts.values()):
                with self._errands.prepared(part, shape) as errand:
                    self._visitor.run(errand)
        except MeantToWait:
            return False
        # What the worker does after its reply belongs to this shape, and not to the next.
        self.await_rest()
        if not all(map(procfs.is_alive, self.workers)):
            raise ConnectionError("a worker has died")
        if shape is PLAIN:
            self._plain_statuses[part.name][self._visitor.last.status] += 1
        return True

    def _look_within(self, part: ShapedWorkload, shape: Shape) -> None:
        if shape.page and intentions.keeps_whole_replies(self._server.conf):
            return
        exchange = LongExchange(self._visitor, self._server)
        # With the kernel's own buffers, nginx is done with the shorter reply before the client has had much of it.
        if self._server.spec.has_small_buffers:
            with self._errands.prepared(part, shape) as errand:
                if not exchange.is_suspect(errand):
                    return
        if shape.page:
            shape = replace(shape, page=long_exchanges.lengthened(shape.page))
        with self._errands.prepared(part, shape) as errand:
            exchange.judge(errand)

    def schedule(self, workers: int) -> Schedule:
        return plan.schedule_for(self.step, len(self._parts), self.options, workers, self._tour_seconds)

    def watches(self, key: Key) -> bool:
        """A module with a store is meant to keep what is uploaded to it."""
        return key.gauge != "temp_files" or not self._has_a_store

    @cached_property
    def _has_a_store(self) -> bool:
        return any(hazards.stores(self._server.conf, self._server.folder))

    def review(self, lately: Counter[int], settled: Sequence[Settled]) -> list[Doubt]:
        """Many a shape deserves its 4xx, so only the plain request must be served, and only where the user named it."""
        doubts = []
        for part in {part.name: part for part in self._parts.values()}.values():
            answers, meant = self._plain_statuses[part.name], {*self.options.expect_status, *part.expected}
            if refusal := statuses.refusal(answers, meant):
                # Once it is sealed off, a handler may fail for lack of a real service. That is our doing.
                is_guessed = part.is_guessed or self.step.server is ServerKind.SEALED
                doubts.append(statuses.doubt_of(refusal, answers, is_guessed=is_guessed))
        return doubts if len(doubts) == len(self._plain_statuses) else []

    def landings(self, *, reached_the_code: bool) -> list[Landing]:
        found = []
        for part in {part.name: part for part in self._parts.values()}.values():
            answers, meant = self._plain_statuses[part.name], {*self.options.expect_status, *part.expected}
            is_served = bool(answers) and not statuses.refusal(answers, meant)
            is_reached = is_served or (reached_the_code and not self.step.is_mix)
            found += [Landing(place, answers.copy(), is_reached) for place in part.places]
        return found

    def left_out(self) -> Sequence[NotRun]:
        found, places = [], {part.name for part in plan.parts_of(self.step)}
        for reason, parts in self._left_out.items():
            names = dict.fromkeys(part.name for part in parts)
            where = ", ".join(names) if set(names) != places or self.step.workload.seen else None
            found.append(plan.not_sent([part.shape.name for part in parts], reason, where))
        if self._server.foreign_upstreams:
            directive = self._server.foreign_upstreams[0]
            reason = f"the {directive.name} of line {directive.line} is not ours, and could be to blame"
            found.append(NotRun("the check for broken replies", None, reason))
        return found

    @property
    def only_seeks_suspects(self) -> bool:
        return self.step.is_mix and self.step.seeks_suspects

    def suspects(self, findings: Sequence[Finding]) -> Sequence[Sequence[int]] | None:
        if not self.only_seeks_suspects:
            return None
        if not self._is_between_tours:
            # A worker may also die a moment after the shape that harmed it.
            return [[number] for number in self._latest]
        growing = {finding.gauge for finding in findings if not finding.incident}
        if not growing:
            return ()
        sampler = Sampler(self.target, (), "numbers", only=[name for name in GAUGES if name in growing])
        try:
            return still_windows.left_out_during(
                lambda: suspects.that_grow(list(self._parts), self._send_if_still_there, lambda: sampler.look(0))
            )
        except (OSError, NoSnapshot, Misbehaved):
            return ()

    def _send_if_still_there(self, number: int) -> None:
        # Each shape is judged by itself here, as if it were a whole tour.
        self._visitor.begin_tour()
        if number in self._parts:
            self._send(number)
