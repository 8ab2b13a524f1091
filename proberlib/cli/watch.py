"""Watch a running nginx, and name what grows in it. nginx is only read.

PID is the master, any of its workers, or a pid file. The server may be busy, and
needs no restart. Ctrl-C ends the watch and still gives the report.

    proberlib watch /run/nginx.pid --for 10m
    proberlib watch /run/nginx.pid --jsonl watch.jsonl --prometheus nginx.prom

Exit status: 0 flat, 1 growth or a crash, 2 too little to tell.
"""

from __future__ import annotations

import argparse
import itertools
import os

from proberlib.cli import hunt_reports
from proberlib.errors import UsageError
from proberlib.parsing import parse_list, parse_seconds
from proberlib.report.watch import live_table
from proberlib.watching.watch import EVERY_SECONDS, watch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("pid", metavar="PID")
    add("--for", dest="time", metavar="TIME", help="how long to watch: 90, 10m, 1d (until Ctrl-C)")
    add("--every", metavar="TIME", help=f"between readings ({EVERY_SECONDS}, or longer if a reading takes long)")
    add("--ignore", metavar="LIST", action="append", default=[], help="gauges that are meant to grow")
    add("--jsonl", metavar="FILE", help="append the readings and the verdict so far, as lines of JSON")
    add("--prometheus", metavar="FILE", help="keep them in a file for node_exporter's textfile collector")
    hunt_reports.add_arguments(parser, "json", "html")


def run(args: argparse.Namespace) -> int:
    seconds, every = (None if text is None else parse_seconds(text) for text in (args.time, args.every))
    _refuse_shared_files(args)
    reports = hunt_reports.Reports(args, [args.pid])
    ignore = [name for text in args.ignore for name in parse_list(text)]
    with live_table() as show:
        report = watch(
            args.pid,
            seconds,
            every=every,
            ignore=ignore,
            show_contents=args.show_contents,
            check=False,
            jsonl=args.jsonl,
            prometheus=args.prometheus,
            until=show,
        )
    return reports.deliver(report)


def _refuse_shared_files(args: argparse.Namespace) -> None:
    """A report at the end would replace what was written during the watch."""
    for feed, report in itertools.product(("jsonl", "prometheus"), ("json", "html")):
        path, other = getattr(args, feed), getattr(args, report)
        if path and other and os.path.realpath(path) == os.path.realpath(other):
            raise UsageError(f"--{feed} and --{report} both name {path}")
