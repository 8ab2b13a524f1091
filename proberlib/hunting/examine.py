"""Takes one step on one server: the gauges convict, and only then does the tracer explain."""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import closing
from dataclasses import replace

from proberlib.hunting.measure.trial import Trial
from proberlib.hunting.operations.base import DoesNotApply, Operation
from proberlib.hunting.operations.catalogue import OPERATIONS
from proberlib.hunting.operations.mix import Mix
from proberlib.hunting.options import TRACING_IS_OFF, HuntOptions
from proberlib.hunting.plan.step import Step
from proberlib.hunting.servers import Rig, ServerSupply
from proberlib.server.target import Target
from proberlib.trace.stack import Untraceable
from proberlib.verdict.findings import Incident, Key
from proberlib.verdict.observations import NotRun, Observation

_KEEP_A_WORKER_ALIVE = (Incident.HANG, Incident.RETIRING_WORKER, Incident.STUCK_REQUEST)

Notify = Callable[[Observation], object]


def take_step(
    supply: ServerSupply, step: Step, options: HuntOptions, familiar: Collection[Key] = (), so_far: Notify = id
) -> Observation | NotRun:
    """`so_far` is given the findings as soon as there are some, since the rest may be interrupted."""
    kind = OPERATIONS[step.operation].load()
    if step.is_mix and not kind.mixes_itself:
        kind = Mix
    try:
        if step.operation == "faults":
            from proberlib.hunting.faults.sweep import FaultSweep

            return FaultSweep(supply, step, options, so_far).run()
        return examine(supply, lambda server: kind.for_step(server, step, options), familiar, so_far)
    except DoesNotApply as reason:
        if reason.shapes is not None:
            return NotRun(step.operation, None, str(reason), reason.shapes)
        return NotRun(step.operation, step.label().path, str(reason))


def examine(
    supply: ServerSupply, set_up: Callable[[Target], Operation], familiar: Collection[Key] = (), so_far: Notify = id
) -> Observation:
    with closing(Rig(supply, set_up)) as rig:
        seen = Trial(rig.operation, familiar).run()
        is_held_up = any(finding.incident in _KEEP_A_WORKER_ALIVE for finding in seen.findings)
        supply.can_quit = supply.can_quit and not is_held_up
        if seen.findings and (suspects := rig.operation.suspects(seen.findings)) is not None:
            return replace(seen, suspects=suspects)
        if not seen.findings:
            return seen
        if rig.operation.options.no_trace:
            return replace(seen, untraced=TRACING_IS_OFF)
        if not seen.is_provisional:
            so_far(replace(seen, untraced="the run was interrupted first"))

        # A healthy hunt never loads the tracer.
        from proberlib.hunting.explain.explain import explain

        try:
            return replace(seen, sightings=explain(rig, seen.findings))
        except Untraceable as reason:
            return replace(seen, untraced=str(reason))
        finally:
            # The tracer may have brought the same about on a new server.
            supply.can_quit = supply.can_quit and not is_held_up
