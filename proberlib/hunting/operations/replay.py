"""The operation `request` for a workload whose requests are exact exchanges, each with the status that it must get."""

from __future__ import annotations

import re
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from proberlib.errors import ProberError
from proberlib.hunting.measure.progress import patiently
from proberlib.hunting.operations.base import Operation
from proberlib.hunting.operations.request import SLOW_SECONDS, RequestOperation
from proberlib.hunting.options import HuntOptions
from proberlib.hunting.plan.step import Step
from proberlib.hunting.plan.workload import BlockWorkload
from proberlib.hunting.schedule import Schedule
from proberlib.server.error_log import LogCursor
from proberlib.server.target import Target
from proberlib.traffic.client import Client, Http1Client, receive_together
from proberlib.traffic.dial import open_client
from proberlib.traffic.exchange import Exchange, Expected
from proberlib.traffic.request import NO_STATUS, SESSION_STATUS, Request
from proberlib.verdict.doubts import Doubt, DoubtKind
from proberlib.verdict.observations import Settled
from proberlib.waiting import pause

_WIDEST = 64
_LEAST_HELD = 6
_LAST_LOOK_SECONDS = 0.001
# So many are timed before any go together, unless they take so long that no noise could account for it.
_TIMED, _PLAINLY_SLOW_SECONDS = 5, 0.1
_NO_SERVICE = re.compile(
    r"(connect|send|recv)\(\)( to \S+)? failed \((2|99|101|111|113): [^)]*\)|\S+ could not be resolved"
)


class NoService(ProberError):
    """nginx needs another server that is not there, so repeating would test only how it gives up."""


class _Got(NamedTuple):
    status: int
    body: bytes = b""


class Replay(RequestOperation):
    """Requests that wait, as on a timer, go many at a time. Those that block the worker get a shorter trial."""

    def __init__(self, target: Target, step: Step, options: HuntOptions) -> None:
        super().__init__(target, step, options)
        assert isinstance(step.workload, BlockWorkload)
        self._exchanges = step.workload.exchanges
        self._ops = 0
        self._log = LogCursor(target.log_path(target.master()))
        self._alone: list[float] = []
        """How long each took that went on its own."""
        self._overlapping = 0
        """How many may go together, once two were seen to take no longer than one."""
        self._goes_alone = any(exchange.goes_alone for exchange in self._exchanges)
        self._is_recovering = False
        """Whether the last round was the one that showed that they must go alone."""
        self._most_open = self._open_at_rest = self.open_descriptors()
        self._unexpected: Counter[tuple[int, int]] = Counter()
        """By the reply's place in the operation, and its status."""
        self._complaints: dict[int, tuple[int, str]] = {}
        """By the reply's place: how many bodies in a row were wrong, and what was wrong with the latest."""

    def perform(self, count: int) -> int:
        count, began = min(count, self.width), time.monotonic()
        was_sound = not (self._unexpected or self._complaints)
        try:
            self._play(count)
        except TimeoutError:
            self._require_services()
            raise
        seconds = time.monotonic() - began
        self._ops += count
        if count > 1 and was_sound and (self._unexpected or self._complaints):
            self._go_on_alone()
        elif self._is_recovering:
            # This one met what the others had left half done.
            self._is_recovering = False
            self._unexpected.clear()
        elif count == 1:
            self._alone = [*self._alone[-_TIMED:], seconds]
            self.latency = min(self._alone)
        elif not self._overlapping and seconds < 1.5 * self.latency:
            held = max(_LEAST_HELD, self._most_open - self._open_at_rest)
            self._overlapping = max(2, min(_WIDEST, self.room // held))
        return count

    def _go_on_alone(self) -> None:
        """Requests that share a session, a lock or a key disturb each other, which no test means them to."""
        self._goes_alone, self._overlapping = True, 0
        self._is_recovering = True
        self._unexpected.clear()
        self._complaints.clear()

    @property
    def width(self) -> int:
        slow_seconds = SLOW_SECONDS if len(self._alone) >= _TIMED else _PLAINLY_SLOW_SECONDS
        if self._goes_alone or self.latency <= slow_seconds:
            return 1
        # At first two go together, to see whether they overlap.
        return self._overlapping or 2

    def _play(self, count: int) -> None:
        replies: list[tuple[Expected, list[_Got]]] = []
        for exchange in self._exchanges:
            if exchange.prepare:
                exchange.prepare()
            replies += zip(exchange.replies, self._replies_to(exchange, count), strict=True)
        for place, (expected, got) in enumerate(replies):
            self._check_bodies(place, expected, got)
            statuses = [one.status for one in got]
            self.statuses.update(statuses)
            wrong = [one for one in statuses if one not in expected.statuses and one not in self.options.expect_status]
            self._unexpected.update((place, status) for status in wrong)

    def _check_bodies(self, place: int, expected: Expected, got: list[_Got]) -> None:
        for one in got:
            in_a_row, _ = self._complaints.pop(place, (0, ""))
            if expected.complaint and (complaint := expected.complaint(one.body)):
                self._complaints[place] = (in_a_row + 1, complaint)

    def _replies_to(self, exchange: Exchange, count: int) -> list[list[_Got]]:
        """For each of the exchange's replies, what came on each of `count` connections."""
        if exchange.http2:
            return [self._ask_over_http2(exchange, exchange.http2, count)]
        endpoint = self.endpoint.preferring("http1")
        if exchange.stream_port:
            endpoint = endpoint._replace(port=exchange.stream_port)
        with ExitStack() as opened:
            try:
                socks = [opened.enter_context(self.shake_hands(endpoint.connect)) for _ in range(count)]
            except ConnectionError:
                # The server has died, which the trial learns from the log.
                return [[_Got(NO_STATUS)] * count for _ in exchange.replies]
            clients = [Http1Client(sock, self.timeout, None) for sock in socks]
            self._send(exchange, clients)
            if count > 1 and not self._overlapping:
                self.await_workers()
                self._most_open = max(self._most_open, self.open_descriptors())
            return [self._receive(exchange, reply, clients) for reply in exchange.replies]

    def _ask_over_http2(self, exchange: Exchange, request: Request, count: int) -> list[_Got]:
        dial = partial(open_client, self.endpoint.preferring("http2"))
        with ExitStack() as opened:
            try:
                clients: list[Client] = [opened.enter_context(closing(self.shake_hands(dial))) for _ in range(count)]
            except ConnectionError:
                return [_Got(NO_STATUS)] * count
            for client in clients:
                client.send(request)
            given_up_at = time.monotonic() + exchange.timeout
            for client in clients:
                if exchange.may_give_up:
                    with suppress(TimeoutError):
                        client.receive(max(given_up_at - time.monotonic(), _LAST_LOOK_SECONDS))
                else:
                    patiently(client.receive, self._patience(exchange, count), self.workers, self.target.timeout)
            return [_Got(client.status, client.response.content) for client in clients]

    def _patience(self, exchange: Exchange, count: int) -> float:
        return max(exchange.timeout * self.target.scale, self.timeout) + count * self.latency

    def _send(self, exchange: Exchange, clients: list[Http1Client]) -> None:
        for index, piece in enumerate(exchange.pieces):
            if index:
                # nginx must have read the last piece, or it would get both in one read.
                self.await_workers()
            if piece.delay:
                pause(piece.delay)
            for client in clients:
                client.write(piece.data)
        if exchange.half_closes:
            for client in clients:
                client.half_close()

    def _receive(self, exchange: Exchange, reply: Expected, clients: list[Http1Client]) -> list[_Got]:
        for client in clients:
            client.expect_reply(reply.method)
        is_session = bool(exchange.stream_port)
        if exchange.may_give_up:
            with suppress(TimeoutError):
                receive_together(clients, exchange.timeout, until_close=is_session)
        else:
            receive = partial(receive_together, clients, until_close=is_session)
            patiently(receive, self._patience(exchange, len(clients)), self.workers, self.target.timeout)
        if is_session:
            said = [client.response.raw for client in clients]
            return [_Got(SESSION_STATUS if data else NO_STATUS, data) for data in said]
        return [_Got(client.status, client.response.content) for client in clients]

    def _require_services(self) -> None:
        if not any(exchange.may_miss_upstream for exchange in self._exchanges):
            for line in self._log.lines():
                if failure := _NO_SERVICE.search(line.message):
                    upstream = re.search(r', upstream: "(?:\w+://)?([^"/]+)', line.text)
                    raise NoService(failure[0] + (f" for {upstream[1]}" if upstream else ""))

    def schedule(self, workers: int) -> Schedule:
        self._require_services()
        full = super().schedule(workers)
        if self.latency <= _PLAINLY_SLOW_SECONDS:
            return full
        self._learn_overlap()
        in_time = self.options.max_seconds * self.target.scale / 3 / self.latency * (self._overlapping or 1)
        fitting = [ops for ops in full.first_checkpoints if ops + full.warmup <= in_time] or full.first_checkpoints[:1]
        if in_time >= full.quiet or fitting[-1] >= full.quiet:
            return full
        return replace(full, quiet=fitting[-1], is_shortened=True)

    def _learn_overlap(self) -> None:
        """The first may have been slow only because it was the first."""
        self.perform(1)
        if self.width > 1:
            self.perform(2)

    def review(self, lately: Counter[int], settled: Sequence[Settled]) -> list[Doubt]:
        if not self._unexpected:
            for in_a_row, complaint in self._complaints.values():
                if 2 * in_a_row > self._ops:
                    return [Doubt(DoubtKind.REFUSED, f"{complaint}, so the code meant may not have run")]
            return super().review(lately, settled)
        (place, status), times = self._unexpected.most_common(1)[0]
        replies = [reply for exchange in self._exchanges for reply in exchange.replies]
        meant = " or ".join(map(_in_words, sorted(replies[place].statuses, reverse=True)[:3])) or "another"
        which = f"request {place + 1}" if len(replies) > 1 else "its request"
        got = _in_words(status)
        if times < self._ops:
            got += f" {times} of {self._ops} times"
        return [Doubt(DoubtKind.REFUSED, f"{which} got {got}, not {meant}, so the code meant may not have run")]


def traffic_for(target: Target, step: Step, options: HuntOptions) -> RequestOperation:
    """The operation that sends the step's workload as it is."""
    if isinstance(step.workload, BlockWorkload):
        return Replay(target, step, options)
    return RequestOperation(target, step, options)


class GivenRequests(RequestOperation):
    """The operation `request`."""

    @classmethod
    def for_step(cls, target: Target, step: Step, options: HuntOptions) -> Operation:
        return traffic_for(target, step, options)


def _in_words(status: int) -> str:
    return "no answer" if status == NO_STATUS else str(status)
