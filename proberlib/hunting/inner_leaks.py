"""Traces leaks within an allocator that is not malloc: Lua's, and a module's own arena."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence

from proberlib.hunting.causes import Traced
from proberlib.hunting.findings import Finding
from proberlib.hunting.leak_search import perform, tracer_for
from proberlib.hunting.operations.base import Operation
from proberlib.probe.allocators.blocks import LARGE
from proberlib.trace.frames import describe_caller
from proberlib.trace.growth import Accumulation, Holdings
from proberlib.trace.ledger import Ledger, Taking
from proberlib.trace.lua_ledger import LuaObjects
from proberlib.trace.memory_ledgers import HeapBlocks, Mappings
from proberlib.trace.stack import Leak
from proberlib.trace.tracer import Tracer
from proberlib.waiting import wait_until

# LuaJIT compiles a function at about its 110th call.
_LUA_OPS, _LUA_STEP = 96, 8
# A block that lasts this many operations is no request's.
_LASTING_OPS = 16


def _steps(operation: Operation, tracer: Tracer, ledgers: Sequence[Ledger], step: int, most: int) -> Iterator[int]:
    """Gives the operations so far after each `step` of them, once the server rests."""
    server, ops = operation.target, 0
    deadline = time.monotonic() + operation.options.max_seconds * server.scale
    while ops < most and time.monotonic() < deadline:
        for ledger in ledgers:
            ledger.op = ops + 1
        if not (done := perform(operation, 1)):
            return
        ops += done
        if ops % step < done:
            wait_until(tracer.is_at_rest, server.timeout, interval=0.0001)
            yield ops


def lua_lines(operation: Operation, finding: Finding) -> list[Traced]:
    # The first operation loads modules, which would all be traced.
    perform(operation, 1)
    ledger, history, growths = LuaObjects(), Holdings(), list[Accumulation]()
    with tracer_for(operation.target, [ledger], ["worker"]) as tracer:
        for ops in _steps(operation, tracer, [ledger], _LUA_STEP, _LUA_OPS):
            with tracer.lock:
                latest = history.growths(ledger.survivors(), ops)
            # A table's room doubles, so that it is seen to swell only now and then.
            swollen = [growth for growth in growths if not growth.taken and 2 * ops > _LUA_OPS + _LUA_STEP]
            growths = list({growth.site: growth for growth in (*swollen, *latest)}.values())
    stacks = [describe_caller(growth.takings[-1].trail.places) for growth in growths]
    return [
        Traced(Leak(growth.site.resource, stack, growth.taken, growth.size), growth.ops, "worker", (finding,))
        for growth, stack in zip(growths, stacks, strict=True)
    ]


def arena(operation: Operation, finding: Finding) -> list[Traced]:
    """Nothing is called as a piece is handed out, so the stack is that of the next large block to be taken."""
    ledgers, blocks = [HeapBlocks(), Mappings()], list[Taking]()
    # A first block may be a cache's.
    perform(operation, 1)
    with tracer_for(operation.target, ledgers, ["worker"]) as tracer:
        for ops in _steps(operation, tracer, ledgers, _LASTING_OPS, finding.ops):
            with tracer.lock:
                held = [one for ledger in ledgers for one in ledger.survivors() if one.op + _LASTING_OPS <= ops]
            if blocks := [taking for taking in held if (taking.size or 0) >= LARGE]:
                break
    return [
        Traced(
            Leak(block.resource, describe_caller(block.trail.places), 1, block.size, "an arena"),
            round((block.size or 0) / 1024 / finding.per_op),
            "worker",
            (finding,),
        )
        for block in blocks[:1]
    ]
