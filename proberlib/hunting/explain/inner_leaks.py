"""Traces leaks within an allocator that is not malloc: Lua's, and a module's own arena."""

from __future__ import annotations

from proberlib.hunting.explain.traced_run import TracedRun, perform_if_possible
from proberlib.hunting.operations.base import Operation
from proberlib.probe.allocators.blocks import LARGE
from proberlib.trace.frames import describe_caller
from proberlib.trace.growth import Accumulation, Holdings
from proberlib.trace.lua_ledger import LuaObjects
from proberlib.trace.memory_ledgers import HeapBlocks, Mappings
from proberlib.trace.stack import Leak
from proberlib.verdict.causes import Sighting
from proberlib.verdict.findings import Finding

_LUA_OPS, _LUA_STEP = 96, 8
# A block that lasts this many operations is no request's.
_LASTING_OPS = 16


def lua_lines(operation: Operation, finding: Finding) -> list[Sighting]:
    # The first operation loads modules, which would all be traced.
    perform_if_possible(operation, 1)
    history = Holdings()
    growths: dict[object, Accumulation] = {}
    with TracedRun(operation, [LuaObjects()], ["worker"]) as run:
        # A rare leak may need as long as the trial took to see it.
        while run.ops < (_LUA_OPS if growths else max(_LUA_OPS, finding.ops)):
            if not run.advance(_LUA_STEP if run.ops < _LUA_OPS else run.ops // 2):
                break
            # A table's room doubles, so it is seen to swell only now and then. In the second half, once is enough.
            is_second_half = 2 * run.ops > _LUA_OPS + _LUA_STEP
            growths = {origin: growth for origin, growth in growths.items() if is_second_half and not growth.taken}
            with run.lock:
                growths |= {growth.origin: growth for growth in history.growths(run.survivors(), run.ops)}
    sightings = []
    for growth in growths.values():
        leak = Leak(growth.origin.resource, describe_caller(growth.takings[-1].trail.places), growth.taken, growth.size)
        sightings.append(Sighting(leak, growth.ops, "worker", [finding]))
    return sightings


def arena(operation: Operation, finding: Finding) -> list[Sighting]:
    """Nothing is called as a piece is handed out, so the stack is that of the next large block to be taken."""
    # A first block may be a cache's.
    perform_if_possible(operation, 1)
    block = None
    with TracedRun(operation, [HeapBlocks(), Mappings()], ["worker"]) as run:
        while block is None and run.ops < finding.ops and run.advance(_LASTING_OPS):
            with run.lock:
                lasting = [taking for taking in run.survivors() if taking.op + _LASTING_OPS <= run.ops]
            block = next((taking for taking in lasting if (taking.size or 0) >= LARGE), None)
    if block is None:
        return []
    leak = Leak(block.resource, describe_caller(block.trail.places), 1, block.size, "an arena")
    ops_per_block = round((block.size or 0) / 1024 / finding.per_op)
    return [Sighting(leak, ops_per_block, "worker", [finding])]
