"""A hunt on a server that the caller holds, with an operation of the caller's."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection

from proberlib.errors import UsageError
from proberlib.hunting.findings import Report
from proberlib.hunting.operations import Call, built_in
from proberlib.hunting.pace import MAX_SECONDS, QUIET_OPS, SETTLE_OPS, Effort
from proberlib.hunting.sampler import check_gauges
from proberlib.hunting.statuses import judge_statuses
from proberlib.hunting.trial import run_trial
from proberlib.server.server import Server, target_of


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
) -> Report:
    """Repeat `operation` until it is clear whether it leaks, and fail with the evidence unless it is clean.

    `operation` is a callable, which may take the server, or the name of a built-in one to aim at `path`.
    With `check=False` the report is returned whatever its `.verdict`.
    """
    target = target_of(server)
    check_gauges(ignore)
    if isinstance(operation, str):
        repeated = built_in(target, operation, path)
    elif callable(operation):
        name = getattr(operation, "__name__", "<lambda>")
        repeated = Call(target, "operation" if name == "<lambda>" else name, _without_arguments(operation, server))
    else:
        raise UsageError(f"the operation must be a callable or the name of a built-in one, not {operation!r}")
    trial = run_trial(repeated, Effort(ops, settle, max_seconds), ignore, "contents" if show_contents else "inventory")
    judge_statuses([trial], expect_status)
    report = Report([trial])
    if check:
        report.check()
    return report


def _without_arguments(function: Callable[..., object], server: Server) -> Callable[[], object]:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return functools.partial(function, server)
    except ValueError:
        pass
    return function
