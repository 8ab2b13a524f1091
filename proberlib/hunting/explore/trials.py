"""Gives what the search finds to the leak trial, and to `faults`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from proberlib.hunting.course import Course
from proberlib.hunting.explore.explorer import Explorer
from proberlib.hunting.explore.needs import needed_flags
from proberlib.hunting.explore.operation import NAME
from proberlib.hunting.plan.step import Step
from proberlib.hunting.plan.workload import Workload
from proberlib.hunting.variety import suspects
from proberlib.verdict.observations import NotRun, Observation

_BRIEF_OPS = 50


def explore(course: Course, workloads: Sequence[Workload], *, fails_calls: bool) -> list[Step]:
    """Return the steps that it took, for the passes to go over."""
    spoiled = suspects.spoiled_places(course.observations)
    # Where each plain request leaks, every set of flags would only show that again.
    is_leaking = any(one.operation == "get" for cause in course.failing_causes() for one in cause.findings)
    explorer = Explorer(course.spec, [one for one in workloads if one.name not in spoiled], course.options)
    steps = []
    course.retire_last_server()
    for step in explorer.steps(tries_flags=not is_leaking):
        if isinstance(step, NotRun):
            course.record(step)
            continue
        steps.append(step)
        # These requests run different code, so two that leak alike may well do so in different places.
        for taken in suspects.take(step, partial(_take, course), may_hide_a_leak=True):
            course.record(taken)
        course.retire_last_server()

    if fails_calls:
        # A failure at such a request can be repeated only after the search has found the request again.
        course.options = replace(course.options, command=f"{course.options.command} --op {NAME}")
        for step in explorer.for_faults:
            course.record(course.take_where_it_belongs(step))
    return steps


def _take(course: Course, step: Step) -> Observation | NotRun:
    return course.take_where_it_belongs(needed_flags(step, partial(_symptoms, course)))


def _symptoms(course: Course, step: Step) -> frozenset[str]:
    """The gauges and incidents that a brief trial of it finds."""
    if course.move_to(step):
        return frozenset()
    taken = course.attempt(step, replace(course.options, no_trace=True, ops=_BRIEF_OPS, settle=_BRIEF_OPS))
    if isinstance(taken, NotRun):
        return frozenset()
    return frozenset(finding.gauge for finding in taken.findings)
