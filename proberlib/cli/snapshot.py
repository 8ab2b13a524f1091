"""Print every gauge of a running nginx, read from outside. nginx is not disturbed.

PID is the master, any of its workers, or a pid file. A gauge that cannot be read
is shown as unavailable, with the reason.

    proberlib snapshot /run/nginx.pid --json > before.json
    proberlib snapshot /run/nginx.pid --since before.json

Exit status: 0, or 2 if PID is not a running nginx.
"""

from __future__ import annotations

import argparse

from proberlib.probe import running
from proberlib.probe.snapshot import as_json, load
from proberlib.report import snapshot as report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("pid", metavar="PID")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument("--since", metavar="FILE", help="print only what has changed since this saved --json")


def run(args: argparse.Namespace) -> int:
    before = None if args.since is None else load(args.since)
    now = running.snapshot(args.pid)
    if before is None:
        print(as_json(now) if args.json else report.as_table(now))
    elif args.json:
        print(report.changes_as_json(before, now))
    else:
        print(report.changes_as_table(before, now))
    return 0
