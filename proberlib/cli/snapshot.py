"""Print every gauge of a running nginx, read from outside. nginx is not disturbed.

PID is the master or any of its workers. A gauge that cannot be read is shown
as unavailable, with the reason.

    proberlib snapshot "$(cat /run/nginx.pid)"

Exit status: 0, or 2 if PID is not a running nginx.
"""

from __future__ import annotations

import argparse

from proberlib.cli.helper import integer
from proberlib.errors import ProberError
from proberlib.probe import procfs
from proberlib.probe.link import RunnerLink
from proberlib.probe.outside import SETTLE_SECONDS, OutsideReader, is_nginx, master_of
from proberlib.report import snapshot as report
from proberlib.server.drain import require_pid
from proberlib.settings import Settings

ERROR_STATUS = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("pid", metavar="PID")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def run(args: argparse.Namespace) -> int:
    pid = integer(args.pid, "PID")
    require_pid(pid)
    try:
        if not is_nginx(pid):
            raise ProberError(f"process {pid} is not an nginx")
        master = master_of(pid)
    except procfs.Gone:
        raise ProberError(f"there is no process {pid}") from None
    settings = Settings.from_environment()
    # Inside a driver the runner reads for us: it may under Yama, and it has counted the reloads.
    source = RunnerLink.of(settings) or OutsideReader(lambda: master, SETTLE_SECONDS * settings.scale)
    snapshot = source.snapshot(worker=pid)
    print(report.as_json(snapshot) if args.json else report.as_table(snapshot))
    return 0
