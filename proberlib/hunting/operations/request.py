"""Requests on a connection of their own: `get`, `post`, and those that the user gave."""

from __future__ import annotations

import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cached_property
from typing import ClassVar, TypeVar

from proberlib.errors import GaugeUnavailable
from proberlib.hunting.measure.progress import Hung, at_work, hung, patiently
from proberlib.hunting.measure.replies import ReplyJudge
from proberlib.hunting.measure.stuck import WaitingClient
from proberlib.hunting.operations.base import DoesNotApply, Operation
from proberlib.hunting.operations.handshakes import handshakes_with
from proberlib.hunting.operations.statuses import refusal
from proberlib.hunting.options import HuntOptions
from proberlib.hunting.plan.step import Step
from proberlib.hunting.plan.workload import PathWorkload
from proberlib.probe import procfs
from proberlib.probe.snapshot import ProcessSnapshot
from proberlib.server.boot import OwnServer
from proberlib.server.error_log import LogCursor
from proberlib.server.target import Target
from proberlib.traffic.client import Client, Http1Client, unless_broken
from proberlib.traffic.connection import Protocol
from proberlib.traffic.dial import open_client
from proberlib.traffic.request import NO_STATUS, Request
from proberlib.traffic.usual import PROMPT_SECONDS, UsualExchange, can_repeat
from proberlib.verdict.coverage import Landing
from proberlib.verdict.doubts import Doubt, DoubtKind
from proberlib.verdict.observations import Settled
from proberlib.waiting import wait_until

# Requests go one at a time, which keeps pools and caches at one size, unless that would take minutes.
SLOW_SECONDS = 0.004
_WIDE = 16
_BRIEF_SECONDS = 0.05
_TIMED = 9
# A part of a mix never chooses how many requests go at a time, so it need not know its latency so well.
TIMED_IN_A_MIX = 3
# Room left for each request in flight, so that we never exhaust the server ourselves. A proxied one holds three.
_HELD_PER_REQUEST = 6
# One count for all trials: they share a server, whose caches remember the keys of the earlier ones.
_numbers = itertools.count(1)

T = TypeVar("T")
Sending = list[tuple[Client, Request]]


class RequestOperation(Operation):
    """The workload's own requests or, for a path, the one that its base gives.

    If the listener takes two protocols, the connections use them in turn.
    """

    connects_each_time: ClassVar[bool] = True
    """Whether one operation is one exchange, on a new connection."""

    def __init__(self, target: Target, step: Step, options: HuntOptions) -> None:
        super().__init__(target, step, options)
        self.timeout = target.timeout
        """The silence, from workers at rest, after which a client gives up."""
        self.room = 0
        """How many more descriptors and connections each worker can take. The parts of a mix have none to spare."""
        if step.is_part:
            self.workers = target.workers()
        else:
            workers = target.snapshot(["connections.free", "fds"]).workers
            self.workers = [worker.pid for worker in workers]
            self.room = min((_room(worker) for worker in workers), default=0)
        self.most_at_once = max(1, min(_WIDE, self.room // _HELD_PER_REQUEST))
        self._handshakes = handshakes_with(target, step.workload.endpoint_on(target), self.workers)
        self.endpoint = self._handshakes.full
        self.requests = self.build()
        self._protocols = itertools.cycle(self.endpoint.protocols)
        self._timings: list[float] = []
        self._statuses_by_request: list[Counter[int]] = [Counter() for _ in self.requests]
        """Kept up only where there are several requests."""
        self._usual: UsualExchange | None = None

    def build(self) -> Sequence[Request]:
        workload = self.step.workload
        if isinstance(workload, PathWorkload):
            return [compressed(workload.requests[0])]
        return workload.requests

    def perform(self, count: int) -> int:
        if self._usual and self._repeat(self._usual):
            return 1
        numbers = [next(_numbers) for _ in range(min(count, self.width))]
        protocols = [next(self._protocols) for _ in numbers]
        for request, statuses in zip(self.requests, self._statuses_by_request, strict=True):
            with self.connected([request.numbered(number) for number in numbers], protocols) as sending:
                self.exchange(sending)
                statuses.update(client.status for client, _ in sending)
        if sending and self._is_always_alike():
            self._take_as_usual(sending[0][0])
        return len(numbers)

    def _is_always_alike(self) -> bool:
        """Whether each operation from now on is one and the same exchange."""
        if self.provokes_errors or not self.is_timed or self.width > 1 or len(self.requests) > 1:
            return False
        return can_repeat(self.endpoint, self.requests[0])

    def _take_as_usual(self, client: Client) -> None:
        assert isinstance(client, Http1Client)
        self._usual = UsualExchange.of(client, self.requests[0])

    def _repeat(self, usual: UsualExchange) -> bool:
        """Any reply but the usual one is judged in full. Returns False if there was no connection to be had at once."""
        try:
            sock = self.endpoint.connect_tcp(PROMPT_SECONDS)
        except OSError:
            return False
        with sock:
            arrived = usual.repeat_on(sock)
            if arrived == usual.reply:
                self.statuses[usual.status] += 1
                return True
            client = Http1Client(sock, self.timeout, self.endpoint.server_name)
            client.expect_reply(self.requests[0].method)
            client.parser.feed(arrived)
            self._take_reply(client, keep_alive=False)
        self._take_as_usual(client)
        return True

    def review(self, lately: Counter[int], settled: Sequence[Settled]) -> list[Doubt]:
        """One request of a sequence may be refused every time, while most of all the replies are good."""
        doubts = super().review(lately, settled)
        if len(self.requests) > 1:
            for request, statuses in zip(self.requests, self._statuses_by_request, strict=True):
                if refused := refusal(statuses, self.meant_statuses):
                    doubts.append(Doubt(DoubtKind.REFUSED, f"{request.method} {request.path}: {refused}"))
        return doubts

    def resume_sessions(self) -> None:
        self.endpoint = self._handshakes.resumed

    @property
    def repeats_full_handshakes(self) -> bool:
        return self.connects_each_time and self.endpoint.tls and self.endpoint.sessions is None

    @property
    def is_timed(self) -> bool:
        return len(self._timings) == (TIMED_IN_A_MIX if self.step.is_part else _TIMED)

    @property
    def width(self) -> int:
        """How many requests go at a time."""
        return self.most_at_once if self.is_timed and self.latency > SLOW_SECONDS else 1

    def connect(self, request: Request, protocol: Protocol | None = None) -> Client | None:
        """None if the handshake breaks, as when the worker dies or has no slot, which the log will tell."""
        protocol = protocol or next(self._protocols)
        endpoint = self.endpoint.preferring("http1" if request.raw else protocol)
        with unless_broken():
            client = self.shake_hands(lambda seconds: open_client(endpoint, seconds, request.host))
            client.timeout = self.timeout
            return client
        self.statuses[NO_STATUS] += 1
        return None

    def shake_hands(self, attempt: Callable[[float], T]) -> T:
        """A handshake that timed out cannot go on, so each further attempt begins anew and needs all its time."""
        return patiently(attempt, self.timeout, self.workers, self.target.timeout, last_look=self.timeout)

    @contextmanager
    def connected(self, requests: Sequence[Request], protocols: Sequence[Protocol] = ()) -> Iterator[Sending]:
        """A connection for each request, for as long as the block runs."""
        with ExitStack() as opened:
            sending = []
            for request, protocol in itertools.zip_longest(requests, protocols):
                if client := self.connect(request, protocol):
                    sending.append((opened.enter_context(closing(client)), request))
            yield sending

    def exchange(self, sending: Sending, *, keep_alive: bool = False) -> None:
        """Send all, then read each reply and count its status."""
        began = time.monotonic()
        for client, request in sending:
            client.send(request, keep_alive=keep_alive)
        for client, _ in sending:
            self._take_reply(client, keep_alive=keep_alive)
        if not self.is_timed:
            # The median, since a busy machine makes any single request look slow.
            self._timings.append(time.monotonic() - began)
            self.latency = sorted(self._timings)[(len(self._timings) - 1) // 2]

    def _take_reply(self, client: Client, *, keep_alive: bool) -> None:
        """Read one reply, count its status and judge it."""
        try:
            patiently(client.receive, self.timeout, self.workers, self.target.timeout)
        except Hung:
            raise
        except TimeoutError as error:
            if not self.provokes_errors:
                self.judge_wait(client, client.receive)
            cure = "if clients are meant to wait here, use --op hold"
            if self.endpoint.protocol == "stream":
                cure = f"give a message that gets an answer with --body; {cure}"
            raise TimeoutError(f"{error}; {cure}") from None
        self.statuses[client.status] += 1
        # nginx may close a connection that it has kept just as the next request is on its way.
        if self.replies and not self.provokes_errors and (client.response.raw or not keep_alive):
            self.replies.check(client, self.step.workload.places)

    @cached_property
    def replies(self) -> ReplyJudge | None:
        """Only with the conf at hand can we tell which replies are meant. A stream has none."""
        if isinstance(self.target, OwnServer) and self.endpoint.protocol != "stream":
            return ReplyJudge(self.target, self.meant_statuses)
        return None

    def judge_wait(self, client: Client, receive: Callable[[float], object], *, is_malformed: bool = False) -> None:
        """For a client that has waited a whole timeout in vain. Raises Misbehaved unless it was meant to wait."""
        if isinstance(self.target, OwnServer) and self.replies:
            WaitingClient(self.target, self.workers, client, receive).judge(self.replies, is_malformed=is_malformed)

    def await_workers(self) -> None:
        """Return once nginx has read what was sent: a request that it has not read never reaches the module."""
        wait_until(lambda: not at_work(self.workers), self.target.timeout, interval=0.0001)

    def await_rest(self) -> None:
        """As `await_workers`, for as long as that takes. Raises Hung."""
        if wait_until(lambda: not at_work(self.workers), _BRIEF_SECONDS, interval=0.0001):
            return
        if stuck := hung(lambda: at_work(self.workers), self.target.timeout):
            raise Hung(stuck)

    def open_descriptors(self) -> int:
        with suppress(procfs.Gone, PermissionError):
            return sum(len(procfs.descriptors(pid)) for pid in self.workers)
        return 0


def fresh(request: Request) -> Request:
    """With a number for @N@ that no request had before."""
    return request.numbered(next(_numbers))


def compressed(request: Request) -> Request:
    """As a browser asks, or a compression filter would never run."""
    return request.with_default("Accept-Encoding", "gzip, deflate, br, zstd")


def _room(worker: ProcessSnapshot) -> int:
    with suppress(GaugeUnavailable, procfs.Gone):
        return min(worker.number("connections.free"), procfs.descriptor_limit(worker.pid) - worker.number("fds"))
    return 0


class Get(RequestOperation):
    def build(self) -> Sequence[Request]:
        workload = self.step.path_workload
        base = workload.base
        if base.method is None and self.endpoint.protocol != "stream":
            base = base._replace(body=None)
        return [compressed(base.for_path(workload.path))]


class Post(RequestOperation):
    def __init__(self, target: Target, step: Step, options: HuntOptions) -> None:
        super().__init__(target, step, options)
        self._log = LogCursor(target.log_path(target.master()))

    def build(self) -> Sequence[Request]:
        if self.endpoint.protocol == "stream":
            raise DoesNotApply("a stream listener has no methods")
        return [self.step.path_workload.with_body()]

    def review(self, lately: Counter[int], settled: Sequence[Settled]) -> list[Doubt]:
        doubts = super().review(lately, settled)
        # When every handler of a folder's path declines the method, nginx answers 403 instead of 405.
        seen = set(self.statuses)
        if doubts and (seen == {405} or (seen == {403} and self._log.first("directory index of"))):
            return [
                Doubt(DoubtKind.UNEXERCISED, doubts[0].text, brief=f"the handler takes no {self.requests[0].method}")
            ]
        return doubts

    def landings(self, *, reached_the_code: bool) -> list[Landing]:
        """Only a GET was followed through its redirects, so only the first place is certain."""
        return super().landings(reached_the_code=reached_the_code)[:1]
