"""Looks for memory that grows within one long reply or upload. It is freed at the end, so no sample ever sees it.

The client stops several times along the way, and the heap is read while nginx waits for it. Buffers fill at the start,
and a filter that needs the whole body has it before the client gets any. What matters is growth that keeps pace with
the traffic, from stop to stop. Two stops are enough to rule that out. To show it takes more, over a longer reply.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from proberlib.hunting.operations.base import Misbehaved
from proberlib.hunting.variety.clients import Errand, Visitor
from proberlib.hunting.variety.pages import ServedPage
from proberlib.hunting.variety.shape import Manner
from proberlib.server.boot import OwnServer
from proberlib.traffic.client import Http1Client
from proberlib.verdict.findings import Incident, Occurrence

# A module that takes a new ngx_buf_t for each buffer of 4 kB, as many do, stays below one byte in this many. So
# does nginx's own sub_filter with a short pattern, which keeps a byte or two of each chunk.
_TOLERATED_SHARE = 16
_TIMES_LONGER = 8
# Each stop is after that many eighths of the body. The last eighths may be in the kernel's buffers already.
_TO_RULE_OUT, _TO_SHOW = (2, 6), (1, 2, 3, 4, 5, 6)
_UPLOAD_PIECE_BYTES = 4 << 10


class Stop(NamedTuple):
    passed: int
    heap_bytes: int


def keeps_pace(stops: Sequence[Stop], expected: int) -> bool:
    """Fewer stops than `expected` mean that the exchange was not long after all."""
    growths = [(b.heap_bytes - a.heap_bytes, b.passed - a.passed) for a, b in pairwise(stops)]
    return len(stops) == expected and all(grown * _TOLERATED_SHARE > passed for grown, passed in growths)


def lengthened(page: ServedPage) -> ServedPage:
    """Past the window of a compressor, and past the limit up to which a firewall keeps a body."""
    return replace(page, size=_TIMES_LONGER * page.size)


class LongExchange:
    def __init__(self, visitor: Visitor, server: OwnServer) -> None:
        self._visitor = visitor
        self._server = server

    def is_suspect(self, errand: Errand) -> bool:
        return keeps_pace(self._stops(errand, _TO_RULE_OUT), len(_TO_RULE_OUT))

    def judge(self, errand: Errand) -> None:
        """Raises Misbehaved."""
        stops = self._stops(errand, _TO_SHOW)
        if keeps_pace(stops, len(_TO_SHOW)):
            grown, passed = stops[-1].heap_bytes - stops[0].heap_bytes, stops[-1].passed - stops[0].passed
            what = "reply" if errand.shape.manner is Manner.TAKES_LONG_REPLY else "upload"
            evidence = f"the heap grew by {grown >> 10} kB while {passed >> 10} kB of one {what} passed"
            raise Misbehaved(Occurrence(Incident.GROWTH_WITHIN, 1, [evidence]))

    def _stops(self, errand: Errand, eighths: Sequence[int]) -> list[Stop]:
        return self._visitor.hurrying(partial(self._exchange, errand, eighths))

    def _exchange(self, errand: Errand, eighths: Sequence[int]) -> list[Stop]:
        with self._visitor.connected(errand, is_narrow=errand.shape.page is not None) as client:
            assert isinstance(client, Http1Client)
            if page := errand.shape.page:
                return self._download(errand, client, [page.size * n // 8 for n in eighths])
            return self._upload(errand, client, [len(errand.request.body) * n // 8 for n in eighths])

    def _download(self, errand: Errand, client: Http1Client, marks: Sequence[int]) -> list[Stop]:
        stops = []
        client.send(errand.request)
        for mark in marks:
            self._visitor.wait(errand, client, partial(client.receive_some, mark))
            if client.parser.complete or client.parser.received < mark:
                break
            stops.append(self._stop(client.parser.received))
        self._visitor.take_reply(errand, client)
        return stops

    def _upload(self, errand: Errand, client: Http1Client, marks: Sequence[int]) -> list[Stop]:
        data, stops, sent = client.encode(errand.request, keep_alive=False), [], 0
        client.expect_reply(errand.request.method)
        for mark in marks:
            while sent < mark:
                client.write(data[sent : sent + _UPLOAD_PIECE_BYTES])
                sent += _UPLOAD_PIECE_BYTES
                self._visitor.await_workers()
            stops.append(self._stop(sent))
        client.write(data[sent:])
        self._visitor.take_reply(errand, client)
        return stops

    def _stop(self, passed: int) -> Stop:
        self._visitor.await_quiet()
        heap_bytes = self._server.snapshot(["rough_heap_bytes"])["rough_heap_bytes"]
        # The trial says so if the heap cannot be read.
        return Stop(passed, heap_bytes if isinstance(heap_bytes, int) else 0)
