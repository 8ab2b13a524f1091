"""What a pass sends: each operation of each step once, and each shape once."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from proberlib.hunting.operations.base import DoesNotApply, Operation
from proberlib.hunting.operations.catalogue import OPERATIONS
from proberlib.hunting.options import HuntOptions
from proberlib.hunting.plan.step import ServerKind, Step
from proberlib.server import hunted
from proberlib.server.spec import ServerSpec
from proberlib.server.target import Target


def spec_for(kind: ServerKind, spec: ServerSpec) -> ServerSpec:
    if kind is ServerKind.SEALED:
        return hunted.for_changing_shapes(spec)
    if kind is ServerKind.VARIED:
        return hunted.for_variety(spec)
    return spec


def operations(server: Target, steps: Sequence[Step], options: HuntOptions) -> Iterator[Operation]:
    """One for each workload of each step, so that its label names one place and one shape. Each is closed in turn."""
    options = replace(options, no_trace=True)
    for step in steps:
        if step.operation == "faults":
            continue
        for workload in step.workloads:
            try:
                operation = OPERATIONS[step.operation].load().for_step(server, step.on(workload), options)
            except DoesNotApply:
                continue
            try:
                yield operation
            finally:
                operation.close()
