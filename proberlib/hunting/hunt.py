"""A hunt on a server that the caller holds, with an operation of the caller's."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection
from contextlib import closing
from dataclasses import replace

from proberlib.errors import UsageError
from proberlib.hunting.campaign import excuses_for
from proberlib.hunting.examine import examine, take_step
from proberlib.hunting.operations import catalogue
from proberlib.hunting.operations.call import Call
from proberlib.hunting.options import MAX_SECONDS, HuntOptions
from proberlib.hunting.plan.step import Step
from proberlib.hunting.plan.workload import PathWorkload
from proberlib.hunting.schedule import QUIET_OPS, SETTLE_OPS
from proberlib.hunting.servers import ServerSupply
from proberlib.hunting.variety import plan as variety
from proberlib.hunting.variety import suspects
from proberlib.server.boot import OwnServer
from proberlib.server.server import Server, target_of
from proberlib.verdict.decide import Policy, decide
from proberlib.verdict.observations import NotRun, Observation, Run
from proberlib.verdict.report import Report
from proberlib.verdict.secrets import Secrets


def hunt(
    server: Server,
    operation: Callable[[], object] | Callable[[Server], object] | str = "get",
    *,
    path: str = "/",
    ops: int = QUIET_OPS,
    settle: int = SETTLE_OPS,
    max_seconds: float = MAX_SECONDS,
    ignore: Collection[str] = (),
    expect_status: Collection[int] = (),
    show_contents: bool = False,
    check: bool = True,
    accept: Collection[str] | str = (),
    trace: bool = True,
    concurrency: int = 1,
    fail_in: Collection[str] | str = (),
    fail_at: str | None = None,
    shape: Collection[str] | str = (),
) -> Report:
    """Repeat `operation` until it is clear whether it leaks, and fail with the evidence unless it is clean.

    `operation` is a callable, which may take the server, or the name of a built-in one to aim at `path`.
    With `concurrency`, that many threads call it at a time.
    With `check=False` the report is returned whatever its `.verdict`.
    """
    if concurrency < 1 or (concurrency > 1 and not callable(operation)):
        raise UsageError("concurrency is for a callable, and must be at least 1")
    target = target_of(server)
    patterns = [*target.accepted_causes, *_listed(accept)]
    options = HuntOptions(ops, settle, max_seconds, ignore, expect_status, show_contents, patterns, no_trace=not trace)
    options = replace(options, fail_in=_listed(fail_in), fail_at=fail_at, shape=_listed(shape))
    workload = PathWorkload.of_path(path)
    taken: list[Observation | NotRun] = []
    if isinstance(operation, str):
        _refuse_what_needs_the_command(operation)

        def take(step: Step) -> Observation | NotRun:
            with closing(ServerSupply.lending(target)) as supply:
                return take_step(supply, step, options)

        chosen = catalogue.choose([operation])
        taken += map(take, catalogue.steps_for(chosen, [workload]))
        if "variety" in chosen:
            for step in variety.steps_for([workload], options.shape)[0]:
                taken += suspects.take(step, take, may_hide_a_leak=bool(patterns))
    elif callable(operation):
        name = getattr(operation, "__name__", "<lambda>").replace("<lambda>", "operation")
        step, function = Step(name, (replace(workload, name=""),)), _without_arguments(operation, server)
        taken.append(examine(ServerSupply.lending(target), lambda on: Call(on, step, options, function, concurrency)))
    else:
        raise UsageError(f"the operation must be a callable or the name of a built-in one, not {operation!r}")

    run = Run([one for one in taken if isinstance(one, Observation)], [one for one in taken if isinstance(one, NotRun)])
    excuses = excuses_for(target.spec if isinstance(target, OwnServer) else None, patterns)
    report = decide(run, Policy(excuses, secrets=None if show_contents else Secrets(workload.requests)))
    if check:
        report.check()
    return report


def _refuse_what_needs_the_command(name: str) -> None:
    entry = catalogue.OPERATIONS.get(name)
    if entry and entry.runs_on in (catalogue.RunsOn.LINES, catalogue.RunsOn.STEPS):
        raise UsageError(f"{name} boots servers of its own, so it needs the command: proberlib hunt --op {name}")


def _listed(patterns: Collection[str] | str) -> Collection[str]:
    return [patterns] if isinstance(patterns, str) else patterns


def _without_arguments(function: Callable[..., object], server: Server) -> Callable[[], object]:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return functools.partial(function, server)
    except ValueError:
        pass
    return function
