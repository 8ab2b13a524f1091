"""Gives what the search finds to the leak trial, and to `faults`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from proberlib.hunting.explore.explorer import Explorer
from proberlib.hunting.explore.needs import needed_flags
from proberlib.hunting.explore.operation import NAME
from proberlib.hunting.ground import Ground
from proberlib.hunting.options import REFUSED_WRITES
from proberlib.hunting.plan.step import Step
from proberlib.hunting.plan.workload import Workload
from proberlib.hunting.variety import plan, suspects
from proberlib.verdict.observations import NotRun, Observation

_BRIEF_OPS = 50


def explore(ground: Ground, workloads: Sequence[Workload], toured: list[Step], *, fails_calls: bool) -> None:
    """Each step that it takes is added to `toured` at once, for the passes to go over."""
    spoiled = suspects.spoiled_places(ground.observations)
    for seen in ground.observations:
        if seen.label.operation == "request" and (seen.doubts or any(finding.incident for finding in seen.findings)):
            spoiled.add(seen.label.path)
    # The search begins with the shapes of `variety`, and one that has shown its bug there need not do so again.
    findings = [finding for seen in ground.observations for finding in seen.findings]
    guilty = {(finding.path, finding.way) for finding in findings if finding.operation == plan.NAME}
    # Where each plain request leaks, every set of flags would only show that again.
    is_leaking = any(one.operation == "get" for cause in ground.failing_causes() for one in cause.findings)
    explorer = Explorer(ground.spec, [one for one in workloads if one.name not in spoiled], ground.options)
    ground.retire_last_server()
    # A request that we made up may try to change what the user never meant to open.
    ground.options = replace(ground.options, ignore=[*ground.options.ignore, REFUSED_WRITES])
    for step in explorer.steps(tries_flags=not is_leaking):
        if isinstance(step, NotRun):
            ground.record(step)
            continue
        step = step.on(*(part for part in plan.parts_of(step) if (part.name, part.shape.name) not in guilty))
        if not step.workloads:
            continue
        toured.append(step)
        # A leak that many requests share may hide one that only a few of them have.
        may_hide_a_leak = not step.flags or bool(ground.options.accept)
        for taken in suspects.take(step, partial(_take, ground), may_hide_a_leak=may_hide_a_leak):
            ground.record(taken)
        ground.retire_last_server()

    if fails_calls:
        # A failure at such a request can be repeated only after the search has found the request again.
        ground.options = replace(ground.options, command=f"{ground.options.command} --op {NAME}")
        for step in explorer.for_faults:
            ground.record(ground.take_where_it_belongs(step))


def _take(ground: Ground, step: Step) -> Observation | NotRun:
    return ground.take_where_it_belongs(needed_flags(step, partial(_symptoms, ground)))


def _symptoms(ground: Ground, step: Step) -> frozenset[str]:
    """The gauges and incidents that a brief trial of it finds."""
    if ground.move_to(step):
        return frozenset()
    taken = ground.attempt(step, replace(ground.options, no_trace=True, ops=_BRIEF_OPS, settle=_BRIEF_OPS))
    if isinstance(taken, NotRun):
        return frozenset()
    return frozenset(finding.gauge for finding in taken.findings)
