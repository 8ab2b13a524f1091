"""prober_slope_check HOST PORT FIELD PATH WARMUP OPS MAX

Sends WARMUP requests for PATH, then OPS more, and passes if FIELD grew by at
most MAX per request over those. MAX may be a decimal such as 0.5.

    prober_slope_check 127.0.0.1 8080 cycle_used / 10 60 0

Exit status: 0 within the bound, 1 over it or not measured, 64 bad arguments.
"""

from __future__ import annotations

import sys

from proberlib import tap
from proberlib.cli.helper import integer, run_helper, server_at
from proberlib.errors import CheckFailed
from proberlib.oracles.slope import slope_check


def _check(host: str, port: str, field: str, path: str, warmup: str, ops: str, most: str) -> int:
    counts = {"warmup": integer(warmup, "WARMUP"), "ops": integer(ops, "OPS", least=-(10**15))}
    server = server_at(host, port)
    try:
        tap.emit(*tap.comments(str(slope_check(server, field, path, max_per_op=most, **counts))))
    except CheckFailed as failure:
        tap.emit(*tap.comments(failure.summary))
        tap.emit(*tap.comments(*failure.evidence), file=sys.stderr)
        return 1
    return 0


def main() -> int:
    return run_helper(__doc__, _check)
