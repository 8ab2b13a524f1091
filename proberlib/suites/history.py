"""What earlier blocks leave behind for a later one, which is hunted without them."""

from __future__ import annotations

import re
from contextlib import suppress

from proberlib.suites.block import Block, Skip
from proberlib.suites.program import Program
from proberlib.suites.requests import exchanges
from proberlib.traffic.connection import Endpoint
from proberlib.traffic.dial import ask
from proberlib.traffic.request import Request
from proberlib.upstream.listener import LOOPBACK

_MOST_FILLERS = 4
_EMPTIES_A_STORE = re.compile(rb"(?i)flush_?(all|db)")


def fillers_of_stores(block: Block, program: Program) -> list[Block]:
    """In a file that keeps its order, the blocks since Redis or memcached was last emptied."""
    if not block.settings.get("no_shuffle"):
        return []
    found: list[Block] = []
    conf = block.text("config")
    for line in reversed(program.lines_before(block.line)):
        if len(found) == _MOST_FILLERS or _EMPTIES_A_STORE.search(conf):
            break
        with suppress(Skip):
            earlier = program.block_at(line)
            conf = earlier.text("config")
            found.insert(0, earlier)
    return found


def send_once(block: Block) -> None:
    """Whatever comes of it. If the later block needed it, its own replies will show that."""
    with suppress(Skip, OSError):
        for exchange in exchanges(block):
            request = exchange.http2 or Request(method=exchange.replies[0].method, raw=exchange.data)
            endpoint = Endpoint(LOOPBACK, block.port, protocols=("http2",) if exchange.http2 else ("http1",))
            if not exchange.stream_port:
                ask(endpoint, request, exchange.timeout)
