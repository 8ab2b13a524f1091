"""Choosing the best mechanism that applies here, or saying what to do about there being none."""

from __future__ import annotations

import resource
import sys

from proberlib.errors import ProberError
from proberlib.process.resident.cgroup import Cgroup
from proberlib.process.resident.mechanism import Mechanism
from proberlib.process.resident.placement import NoCgroup
from proberlib.text import format_size


def choose(limit: int, wanted: str, instrumented: bool, may_move: bool) -> Mechanism:
    note = f"memory is limited to {format_size(limit)}"
    if wanted not in ("auto", "cgroup"):
        return _without_cgroup(limit, wanted, instrumented, note, "")
    try:
        return Cgroup.create(limit, may_move or wanted == "cgroup", note)
    except NoCgroup as obstacle:
        if wanted == "cgroup":
            raise ProberError(
                f"cannot limit memory with a cgroup: {obstacle}. Use --memory-mechanism auto, or {obstacle.cure}"
            ) from None
        mechanism = _without_cgroup(limit, wanted, instrumented, note, f" (no cgroup: {obstacle})")
        mechanism.cure = obstacle.cure
        return mechanism


def _without_cgroup(limit: int, wanted: str, instrumented: bool, note: str, why: str) -> Mechanism:
    # This is imported late, since it brings in psutil.
    from proberlib.process.resident.watchdog import AddressLimit, Watchdog

    unfit = _why_rlimit_is_unfit(instrumented)
    if unfit and wanted == "rlimit":
        raise ProberError(f"cannot limit memory with RLIMIT_AS: {unfit}. Use --memory-mechanism watchdog")
    if wanted == "watchdog":
        return Watchdog(limit, f"{note} by the watchdog alone")
    if unfit:
        return Watchdog(limit, f"{note} by the watchdog alone{why}; warning: {unfit}")
    hard = resource.getrlimit(resource.RLIMIT_AS)[1]
    if hard != resource.RLIM_INFINITY and hard < limit:
        raise ProberError(
            f"cannot limit memory to {format_size(limit)}: the hard RLIMIT_AS is {format_size(hard)}{why}. "
            "Lower --max-memory to that, raise `ulimit -Hv`, or use --memory-mechanism watchdog"
        )
    return AddressLimit(limit, f"{note} by RLIMIT_AS and the watchdog{why}")


def _why_rlimit_is_unfit(instrumented: bool) -> str | None:
    if instrumented:
        return "RLIMIT_AS would stop a sanitizer or valgrind at start"
    if sys.platform == "darwin":
        return "macOS ignores RLIMIT_AS"
    return None
