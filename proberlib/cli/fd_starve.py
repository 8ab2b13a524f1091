"""prober_fd_starve HOST PORT [-- COMMAND...]

Holds connections until accept() fails with EMFILE in the worker, runs COMMAND
while it is starved, then lets go and waits for the server to recover. The conf
needs a low limit, such as `worker_rlimit_nofile 32;`, and more
worker_connections than that.

nginx logs the failure as [crit], so excuse it in the scenario's env:

    PROBER_ALLOW_LOG='accept4?\\(\\) failed \\(24: '

Exit status: 0 starved and recovered, 1 not or COMMAND failed, 64 bad arguments.
"""

from __future__ import annotations

import subprocess

from proberlib import tap
from proberlib.cli.helper import run_helper, server_at
from proberlib.errors import UsageError
from proberlib.oracles.starvation import starve_fds


def _say(text: str) -> None:
    tap.emit(*tap.comments(f"fd-starve: {text}"))


def _starve(host: str, port: str, *rest: str) -> int:
    if rest and (rest[0] != "--" or len(rest) == 1):
        raise UsageError("after HOST and PORT there can only be `--` and a command")
    with starve_fds(server_at(host, port)) as starved:
        _say(f"{starved.held} connections held; {starved.log_line}")
        status = subprocess.run(rest[1:], check=False).returncode if rest else 0
    _say(f"recovered {starved.recovery_s * 1000:.0f} ms after release")
    if status:
        _say(f"the command failed with status {status}")
    return int(status != 0)


def main() -> int:
    return run_helper(__doc__, _starve)
