"""Watch a running nginx, and name what grows in it. nginx is only read.

PID is the master, any of its workers, or a pid file. The server may be busy, and
needs no restart. Ctrl-C ends the watch and still gives the report.

    proberlib watch /run/nginx.pid --for 10m

Exit status: 0 flat, 1 growth or a crash, 2 too little to tell.
"""

from __future__ import annotations

import argparse

from proberlib.cli import hunt_reports
from proberlib.parsing import parse_list, parse_seconds
from proberlib.report.watch import live_table
from proberlib.verdict.decide import Policy, decide
from proberlib.watching.watch import EVERY_SECONDS, Watch

ERROR_STATUS = hunt_reports.NO_VERDICT


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("pid", metavar="PID")
    add("--for", dest="time", metavar="TIME", help="how long to watch: 90, 10m, 1d (until Ctrl-C)")
    add("--every", metavar="TIME", help=f"between readings ({EVERY_SECONDS}, or longer if a reading takes long)")
    add("--ignore", metavar="LIST", action="append", default=[], help="gauges that are meant to grow")
    hunt_reports.add_arguments(parser, "json", "html")


def run(args: argparse.Namespace) -> int:
    seconds, every = (None if text is None else parse_seconds(text) for text in (args.time, args.every))
    reports = hunt_reports.Reports(args, [args.pid])
    ignore = [name for text in args.ignore for name in parse_list(text)]
    watch = Watch(args.pid, ignore, show_contents=args.show_contents)
    with live_table() as show:
        observed = watch.run(seconds, every, show)
    return reports.deliver(decide(observed, Policy()))
