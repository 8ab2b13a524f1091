"""The waits around a reload, as checks that fail when the time is up."""

from __future__ import annotations

import signal
from contextlib import suppress

from proberlib.errors import GaugeUnavailable
from proberlib.probe.snapshot import NoSnapshot
from proberlib.server.drain import wait_drained
from proberlib.server.reload import RELOAD_SECONDS, signal_until_answered
from proberlib.server.server import Server, target_of
from proberlib.server.target import Target
from proberlib.waiting import wait_until


def signal_wait(
    server: Server, signum: int = signal.SIGHUP, *, pid: int | None = None, timeout: float = RELOAD_SECONDS
) -> int:
    """Signal the master, or `pid`, and return the pid of the first worker to answer that was born afterwards."""
    target = target_of(server)
    return signal_until_answered(target, signum, server.pid if pid is None else pid, timeout * target.scale)


def drain_wait(server: Server, workers: int = 1, *, timeout: float = RELOAD_SECONDS) -> None:
    """Wait until the master is idle and has exactly `workers` workers, none of them shutting down."""
    wait_drained(server.pid, workers, timeout * target_of(server).scale)


def wait_for_generation(target: Target, was: int, streak: int, timeout: float) -> tuple[int | None, bool]:
    """The generation above `was` that `streak` probes in a row showed, and whether the probe has that field at all."""
    run: list[int] = []
    ever_seen = lacks_field = False

    def confirmed() -> bool:
        nonlocal ever_seen, lacks_field
        lacks_field = False
        # Reads that add to the streak follow one another without a pause.
        with suppress(NoSnapshot):
            for _ in range(streak):
                try:
                    generation = target.probe.snapshot(["config_generation"]).answering.number("config_generation")
                except GaugeUnavailable:
                    lacks_field = True
                    break
                ever_seen = True
                if generation not in run:
                    run.clear()
                if generation <= was:
                    break
                run.append(generation)
                if len(run) == streak:
                    break
        return len(run) == streak

    found = wait_until(confirmed, timeout * target.scale, interval=0.005)
    if found:
        return run[0], True
    return None, ever_seen or not lacks_field
