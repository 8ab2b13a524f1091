"""Find and name leaks, with no scenario: boot nginx, repeat each operation, and see what stays.

    proberlib hunt .
    proberlib hunt . --location 'foo on;'
    proberlib hunt --load ./ngx_http_foo_module.so --location 'foo on;'
    proberlib hunt /etc/nginx/nginx.conf
    proberlib hunt /run/nginx.pid
    nginx -T | proberlib hunt -
    proberlib hunt nginx.conf --path /a --path /b --request upload.http --op get,abort,reload
    proberlib hunt t/ --load ./ngx_http_foo_module.so

CONF is a production conf, of which a copy runs on loopback ports with fake
upstreams. It may also be the output of `nginx -T`, the pid or pid file of a
running nginx, which is only read, or a template with `listen 127.0.0.1:@PORT@;`
in it. With no --path or --request, every location gets a request. Without a CONF,
--location and --http fill a minimal one. TESTS take the place of a CONF: each
block of each .t file is hunted with its own conf and requests. A folder with
nginx's `config` file is a module, which is built and loaded; with nothing else to
hunt, its t/ is hunted.

Exit status: 0 clean, 1 a finding, 2 no verdict.
"""

from __future__ import annotations

import argparse

from proberlib.cli import flags, hunt_reports, hunt_suite, request_flags
from proberlib.cli.edge import loading_code
from proberlib.hunting import schedule
from proberlib.hunting.operations.catalogue import OPERATIONS
from proberlib.hunting.options import MAX_SECONDS, NOT_GAUGES
from proberlib.upstream.script import PROTOCOLS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "conf",
        metavar="CONF",
        nargs="?",
        help="a module's folder, a conf, the output of nginx -T, or a running nginx's pid",
    )
    parser.add_argument(
        "--show-diff", action="store_true", help="first print each line that differs in the conf's copy"
    )
    flags.add_server(parser)

    add = parser.add_argument_group("what to do").add_argument
    defaults = ",".join(name for name, entry in OPERATIONS.items() if entry.is_default)
    add(
        "--op",
        metavar="LIST",
        action="append",
        default=[],
        help=f"some of {', '.join(OPERATIONS)}, or all ({defaults})",
    )
    add("--valgrind", dest="insists_on_valgrind", action="store_true", help="run memcheck, and with valgrind")
    add("--shape", metavar="LIST", action="append", default=[], help="under variety, send only these shapes")
    add(
        "--max-memory",
        metavar="SIZE",
        help="what a worker may gain at one go (1/8 of what is free), or all processes of a block may use (2G)",
    )
    add("--workers", metavar="N", help="the number of workers (the conf's own; with --location 1, and 2 for variety)")
    add(
        "--jobs",
        "-j",
        metavar="N",
        help="hunt this many blocks of a suite at a time (the cores), or shares of a very large conf (up to 4 cores)",
    )
    add(
        "--backend",
        metavar="PROTOCOL|FILE",
        help=f"the script of the fake upstream on @BACKEND_PORT@, or one of {', '.join(PROTOCOLS)}"
        " (what the conf speaks to it)",
    )
    add(
        "--fail-in",
        metavar="OBJECT",
        action="append",
        default=[],
        help="under faults, fail the calls of this object, function or source file (a glob), such as nginx; repeatable",
    )
    add("--fail-at", metavar="ID", help="under faults, fail only this call site, as the command in a report does")
    request_flags.add_arguments(parser)

    add = parser.add_argument_group("the verdict").add_argument
    add(
        "--expect-status",
        metavar="LIST",
        action="append",
        default=[],
        help="error statuses that are meant, such as 404",
    )
    add(
        "--ops",
        metavar="N",
        help=f"operations without growth that make clean ({schedule.QUIET_OPS}; for a block, {schedule.BLOCK_OPS})",
    )
    add(
        "--settle",
        metavar="N",
        help=f"operations a worker's caches get to fill ({schedule.SETTLE_OPS})",
    )
    add(
        "--max-seconds",
        metavar="S",
        help=f"give up on an operation after this ({MAX_SECONDS})",
    )
    add(
        "--ignore",
        metavar="LIST",
        action="append",
        default=[],
        help=f"gauges that are meant to grow, such as shm_bytes; or {', '.join(NOT_GAUGES)}",
    )
    add(
        "--accept",
        metavar="PATTERN",
        action="append",
        help="let a cause pass, by its id, a function (a glob) or, for a leak, its owner; repeatable",
    )
    add("--min-coverage", metavar="PERCENT", help="the share of the module's lines that must run for a verdict")
    add("--no-trace", action="store_true", help="trace nothing: find no stacks, and count no lines")

    add = parser.add_argument_group(
        "confinement", "The server can change nothing outside a temporary folder."
    ).add_argument
    add(
        "--allow-write", metavar="DIR", action="append", default=[], help="let it really change this folder; repeatable"
    )
    add("--allow-unisolated", action="store_true", help="go on even where the kernel cannot confine it")
    hunt_suite.add_arguments(parser)
    hunt_reports.add_arguments(parser, "json", "html", "junit", "sarif", "lcov")
    parser.add_argument("--tap", action="store_true", help="print TAP, with a line for each trial or block")


def run(args: argparse.Namespace) -> int:
    # --help and a mistake in the flags need none of the hunt itself, which takes long to load.
    with loading_code():
        from proberlib.cli import hunt_run

    return hunt_run.run(args)
