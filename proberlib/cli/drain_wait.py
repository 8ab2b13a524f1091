"""prober_drain_wait MASTER WORKERS TIMEOUT_MS

Waits until the nginx master with pid MASTER is idle and has exactly WORKERS
children, none of them shutting down. WORKERS may count the cache manager and
loader, or leave them out.

    prober_drain_wait "$PROBER_SERVER_PID" 1 5000

Exit status: 0 drained, 1 not drained or the master is dead, 2 /proc does not
show the master, 64 bad arguments.
"""

from __future__ import annotations

import sys

from proberlib.cli.helper import integer, run_helper, seconds
from proberlib.server.drain import CannotObserve, wait_drained
from proberlib.settings import Settings


def _wait(master: str, workers: str, timeout_ms: str) -> int:
    pid, count = integer(master, "MASTER", 2, 2**31 - 1), integer(workers, "WORKERS")
    try:
        wait_drained(pid, count, seconds(timeout_ms) * Settings.from_environment().scale)
    except CannotObserve as error:
        print(f"prober_drain_wait: {error}", file=sys.stderr)
        return 2
    return 0


def main() -> int:
    return run_helper(__doc__, _wait)
