"""Acts out each manner of client."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import NamedTuple, TypeVar

from proberlib.conf import touched, varied
from proberlib.hunting.measure.progress import Hung, patiently
from proberlib.hunting.measure.stuck import WaitingClient, await_quiet
from proberlib.hunting.operations.base import Misbehaved
from proberlib.hunting.operations.request import RequestOperation
from proberlib.hunting.variety.shape import Manner, Shape
from proberlib.server.boot import OwnServer
from proberlib.traffic.client import Client, Http1Client, unless_broken
from proberlib.traffic.connection import Endpoint
from proberlib.traffic.dial import open_client
from proberlib.traffic.http2 import Http2Client
from proberlib.traffic.http2_mishaps import reset_streams
from proberlib.traffic.request import NO_STATUS, Request, Response
from proberlib.verdict.findings import ConfPlace
from proberlib.waiting import wait_until

# After this much silence from workers at rest, a reply is probably waiting for a timer.
_HASTE_SECONDS = 0.01
# With nothing at work for a request, only the kernel can still have something on its way.
_STUCK_SECONDS = 0.25
_MOST_TIMERS = 8
_SMALLEST_HEAD_BUFFER = 1000
_LONGEST_SECOND = 1.1
_PIPELINED, _CROWD, _STREAMS, _PIECES = 3, 6, 3, 5
_SLOW_STEP_BYTES, _SLOW_STEPS = 24 << 10, 5

# A handler that drops the body only once it has begun its reply, as Lua does for each script, makes nginx write
# `100 Continue` into that reply.
_TAKES_ANY_REPLY = (Manner.MALFORMED, Manner.HALF_CLOSES, Manner.AWAITS_CONTINUE)

T = TypeVar("T")


class MeantToWait(Exception):
    """The client got no whole reply, and rightly so, as from a long poll."""


class Errand(NamedTuple):
    """One shape, ready to be sent to one place."""

    shape: Shape
    endpoint: Endpoint
    request: Request
    plain: Request
    places: tuple[ConfPlace, ...]
    is_plain_served: bool

    @property
    def deserves_whole_reply(self) -> bool:
        shape = self.shape
        if shape.manner in _TAKES_ANY_REPLY or (shape.page and not shape.page.is_proper):
            return False
        # Over HTTP/2, nginx answers a head that is too long for its buffers by closing the connection.
        if self.endpoint.protocol == "http2" and _head_bytes(self.request) > _SMALLEST_HEAD_BUFFER:
            return False
        # nginx drops the client if the reply is too long for the variable.
        if shape.route == varied.SUBREQUEST_IN_MEMORY:
            return False
        # A filter that refuses a reply ends the connection at once, with whatever is yet to be sent on it.
        return self.is_plain_served or not (shape.route or shape.manner is Manner.READS_SLOWLY)


class Visitor:
    """Runs errands for an operation, whose workers it watches and whose statuses it counts."""

    def __init__(self, operation: RequestOperation, server: OwnServer) -> None:
        self._operation = operation
        self._server = server
        self._may_hurry = False
        self._has_hurried = False
        self._has_awaited_a_second = False
        self.last = Response(b"")

    def begin_tour(self) -> None:
        self._has_awaited_a_second = False

    def run(self, errand: Errand) -> None:
        self.hurrying(partial(_ACTS[errand.shape.manner], self, errand))

    def hurrying(self, act: Callable[[], T]) -> T:
        """Raises Misbehaved, MeantToWait and Hung.

        A reply that waits for a timer is not waited for: the timer is run at once. That may also be a timeout which
        would never have come, so whatever goes wrong then counts only if it does so again at its own pace.
        """
        replies = self._operation.replies
        self._may_hurry, self._has_hurried = replies is not None and replies.upstreams_behave, False
        try:
            return act()
        except Misbehaved:
            if not self._has_hurried:
                raise
            self._may_hurry = False
            return act()

    @contextmanager
    def connected(self, errand: Errand, *, is_narrow: bool = False) -> Iterator[Client]:
        """Raises ConnectionError if the handshake breaks, as when the worker dies."""
        endpoint, client = errand.endpoint._replace(is_narrow=is_narrow), None
        with unless_broken():
            client = self._operation.shake_hands(lambda seconds: open_client(endpoint, seconds, errand.request.host))
        if client is None:
            self._operation.statuses[NO_STATUS] += 1
            raise ConnectionError("the handshake was broken off")
        with closing(client):
            yield client

    def await_workers(self) -> None:
        self._operation.await_rest()

    def await_quiet(self) -> None:
        await_quiet(self._server, self._operation.workers)

    def wait(self, errand: Errand, client: Client, receive: Callable[[float], object]) -> None:
        """Until `receive(seconds)` no longer times out."""
        operation = self._operation
        waiting = WaitingClient(self._server, operation.workers, client, receive)
        if self._may_hurry:
            if self._comes_soon(receive):
                return
            self._has_hurried = True
            if waiting.hurry(_MOST_TIMERS):
                return
            if errand.shape.manner is not Manner.MALFORMED and waiting.is_awaited():
                waiting.leave()
                raise MeantToWait
        seconds = operation.timeout
        if self._has_hurried and not waiting.has_help_outside():
            seconds = min(seconds, _STUCK_SECONDS * self._server.scale)
        try:
            patiently(receive, seconds, operation.workers, self._server.timeout)
        except Hung:
            raise
        except TimeoutError:
            operation.judge_wait(client, receive, is_malformed=errand.shape.manner is Manner.MALFORMED)
            raise MeantToWait from None

    def _comes_soon(self, receive: Callable[[float], object]) -> bool:
        seconds = _HASTE_SECONDS * self._server.scale
        if _ends(receive, seconds):
            return True
        self.await_workers()
        self.await_quiet()
        return _ends(receive, seconds / 10)

    def take_reply(self, errand: Errand, client: Client, *, may_close: bool = False) -> None:
        """Read it to its end, and judge it. A server `may_close` a connection on which it has answered before."""
        self.wait(errand, client, client.receive)
        self.last = client.response
        self._operation.statuses[client.status] += 1
        page, replies = errand.shape.page, self._operation.replies
        if replies and errand.deserves_whole_reply and (client.response.raw or not may_close):
            replies.check(client, errand.places, is_precompressed=page is not None and page.is_precompressed)

    def plainly(self, errand: Errand) -> None:
        with self.connected(errand) as client:
            if errand.shape.malformation and isinstance(client, Http2Client):
                client.send_fields(errand.shape.malformation.applied_to(client.fields(errand.request)))
            else:
                client.send(errand.request)
            self._end_any_stall(errand)
            self.take_reply(errand, client)
            replies = self._operation.replies
            has_page = errand.deserves_whole_reply and errand.request.method != "HEAD"
            if replies and has_page and isinstance(client, Http1Client):
                self.await_workers()
                replies.check_nothing_follows(client)

    def _end_any_stall(self, errand: Errand) -> None:
        page = errand.shape.page
        if page and page.fault and page.fault.then == "stall":
            self.await_quiet()
            for backend in self._server.backends.running.values():
                backend.resume()

    def pipelining(self, errand: Errand) -> None:
        self._one_after_another(errand, [errand.request] * _PIPELINED, is_pipelined=True)

    def asking_again(self, errand: Errand) -> None:
        self._one_after_another(errand, [errand.request, errand.plain], is_pipelined=False)

    def _one_after_another(self, errand: Errand, requests: list[Request], *, is_pipelined: bool) -> None:
        with self.connected(errand) as client:
            assert isinstance(client, Http1Client)
            messages = [client.encode(request, keep_alive=True) for request in requests]
            if is_pipelined:
                messages = [b"".join(messages), *(b"" for _ in messages[1:])]
            for number, (request, message) in enumerate(zip(requests, messages, strict=True)):
                client.write(message)
                client.expect_reply(request.method)
                self.take_reply(errand, client, may_close=number > 0)
                if not client.parser.complete or "close" in (client.response.header("connection") or "").lower():
                    return

    def in_pieces(self, errand: Errand) -> None:
        """The pieces are those of the body or, without one, of the head."""
        with self.connected(errand) as client:
            assert isinstance(client, Http1Client)
            data = client.encode(errand.request, keep_alive=False)
            piece = (len(errand.request.body) or len(data)) // _PIECES + 1
            self.send_cut_at(client, errand, [len(data) - piece * n for n in range(_PIECES - 1, 0, -1)])
            self.take_reply(errand, client)

    def after_continue(self, errand: Errand) -> None:
        with self.connected(errand) as client:
            assert isinstance(client, Http1Client)
            head_bytes = len(client.encode(errand.request, keep_alive=False)) - len(errand.request.body)
            self.send_cut_at(client, errand, [head_bytes])
            self.take_reply(errand, client)

    def send_cut_at(self, client: Http1Client, errand: Errand, cuts: list[int]) -> None:
        """nginx reads each piece before the next is sent."""
        data = client.encode(errand.request, keep_alive=False)
        client.expect_reply(errand.request.method)
        for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True):
            client.write(data[start:end])
            self.await_workers()

    def leaving_in_body(self, errand: Errand) -> None:
        with self.connected(errand) as client:
            client.send(errand.request, cut="body")
            self.await_quiet()

    def half_closing(self, errand: Errand) -> None:
        with self.connected(errand) as client:
            client.send(errand.request)
            client.half_close()
            self.take_reply(errand, client)

    def reading_slowly(self, errand: Errand) -> None:
        with self.connected(errand, is_narrow=True) as client:
            if isinstance(client, Http2Client):
                client.refuse_bodies()
            client.send(errand.request)
            self.await_quiet()
            if isinstance(client, Http2Client):
                client.take_bodies(_SLOW_STEP_BYTES)
            elif isinstance(client, Http1Client):
                for step in range(1, _SLOW_STEPS + 1):
                    self.wait(errand, client, partial(client.receive_some, step * _SLOW_STEP_BYTES))
                    self.await_workers()
            self.take_reply(errand, client)

    def not_reading(self, errand: Errand) -> None:
        """It stays until nginx's own timeout has come."""
        with self.connected(errand, is_narrow=True) as client:
            client.send(errand.request)
            self.await_quiet()
            if self._may_hurry:
                WaitingClient(self._server, self._operation.workers, client, _never).hurry(2)

    def leaving_in_reply(self, errand: Errand) -> None:
        with self.connected(errand, is_narrow=True) as client:
            client.send(errand.request)
            self.await_quiet()
            if errand.shape.manner is Manner.RESETS_IN_REPLY:
                client.reset()
            elif isinstance(client, Http1Client):
                _ends(partial(client.receive_some, _SLOW_STEP_BYTES), _HASTE_SECONDS)
                client.half_close()
                self.await_workers()

    def in_a_crowd(self, errand: Errand) -> None:
        with ExitStack() as opened:
            count = min(_CROWD, self._operation.most_at_once)
            clients = [opened.enter_context(self.connected(errand)) for _ in range(count)]
            for client in clients:
                client.send(errand.request)
            for client in clients:
                self.take_reply(errand, client)

    def on_several_streams(self, errand: Errand) -> None:
        with self.connected(errand) as client:
            if isinstance(client, Http2Client):
                others = [client.begin(errand.request) for _ in range(_STREAMS - 1)]
                client.send(errand.request)
                self.take_reply(errand, client)
                self.wait(errand, client, partial(client.read_until, lambda: all(one.is_over for one in others)))

    def resetting_a_stream(self, errand: Errand) -> None:
        with self.connected(errand) as client:
            if isinstance(client, Http2Client) and errand.shape.stage:
                client.refuse_bodies()
                # If the reply is slow to come, the client leaves without it.
                client.timeout = _HASTE_SECONDS * self._server.scale
                with suppress(TimeoutError):
                    reset_streams(client, [(errand.shape.stage, errand.request)])

    def after_logs_reopen(self, errand: Errand) -> None:
        master = self._server.master()
        os.kill(master, signal.SIGUSR1)
        await_quiet(self._server, [master, *self._operation.workers])
        self.plainly(errand)

    def after_files_change(self, errand: Errand) -> None:
        touched.touch_files(self._server.folder)
        # Such a module goes by the clock on the wall, which we cannot move. To wait once in a tour is enough.
        if not self._has_awaited_a_second and touched.periods_of_rereading(self._server.conf):
            self._has_awaited_a_second = True
            second = int(time.time())
            wait_until(lambda: int(time.time()) > second, _LONGEST_SECOND)
        # A module may look at its file only as a request ends, so the next one is the first to use what it read.
        for _ in range(2):
            self.plainly(errand)


def _head_bytes(request: Request) -> int:
    return len(request.path) + sum(len(name) + len(value) for name, value in request.headers)


def _ends(receive: Callable[[float], object], seconds: float) -> bool:
    try:
        receive(seconds)
    except TimeoutError:
        return False
    return True


def _never(_: float) -> None:
    raise TimeoutError


_ACTS: dict[Manner, Callable[[Visitor, Errand], None]] = {
    Manner.PLAIN: Visitor.plainly,
    Manner.MALFORMED: Visitor.plainly,
    Manner.PIPELINES: Visitor.pipelining,
    Manner.ASKS_AGAIN: Visitor.asking_again,
    Manner.SENDS_IN_PIECES: Visitor.in_pieces,
    Manner.AWAITS_CONTINUE: Visitor.after_continue,
    Manner.LEAVES_IN_BODY: Visitor.leaving_in_body,
    Manner.HALF_CLOSES: Visitor.half_closing,
    Manner.READS_SLOWLY: Visitor.reading_slowly,
    Manner.STOPS_READING: Visitor.not_reading,
    Manner.LEAVES_IN_REPLY: Visitor.leaving_in_reply,
    Manner.RESETS_IN_REPLY: Visitor.leaving_in_reply,
    Manner.COMES_IN_A_CROWD: Visitor.in_a_crowd,
    Manner.OPENS_STREAMS: Visitor.on_several_streams,
    Manner.RESETS_STREAM: Visitor.resetting_a_stream,
    Manner.TAKES_LONG_REPLY: Visitor.plainly,
    Manner.SENDS_LONG_UPLOAD: Visitor.plainly,
    Manner.AFTER_LOGS_REOPEN: Visitor.after_logs_reopen,
    Manner.AFTER_FILES_CHANGE: Visitor.after_files_change,
}
