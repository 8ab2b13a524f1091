"""Find and name leaks, with no scenario: boot nginx, repeat each operation, and see what stays.

    proberlib hunt --load ./ngx_http_foo_module.so --location 'foo on;'
    proberlib hunt /etc/nginx/nginx.conf
    proberlib hunt nginx.conf --path /a --path /b --request upload.http --op get,abort,reload
    proberlib hunt t/ --load ./ngx_http_foo_module.so

CONF is a production conf, of which a copy runs on loopback ports with fake
upstreams, or a template with `listen 127.0.0.1:@PORT@;` in it. With no --path or
--request, every location gets a request. Without a CONF, --location and --http
fill a minimal one. TESTS take the place of a CONF: each block of each .t file is
hunted with its own conf and requests.

Exit status: 0 clean, 1 a finding, 2 no verdict.
"""

from __future__ import annotations

import argparse
import sys

from proberlib.cli import flags, hunt_reports, hunt_suite, request_flags
from proberlib.cli.helper import integer
from proberlib.cli.rerun import hunt_command
from proberlib.errors import UsageError
from proberlib.hunting import schedule
from proberlib.hunting.campaign import Campaign
from proberlib.hunting.exploration import explore
from proberlib.hunting.operations import OPERATIONS, choose
from proberlib.hunting.options import MAX_SECONDS, HuntOptions
from proberlib.hunting.workload import Workload
from proberlib.parsing import parse_seconds
from proberlib.process.confinement import Confinement
from proberlib.report.progress import Progress
from proberlib.server import hunted
from proberlib.server.spec import ServerSpec
from proberlib.settings import Settings
from proberlib.upstream.script import PROTOCOLS

ERROR_STATUS = hunt_reports.NO_VERDICT


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("conf", metavar="CONF", nargs="?", help="a production conf, or a template with @PORT@")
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
    add(
        "--backend",
        metavar="http|memcached|redis|echo|FILE",
        help="the protocol or the script of the fake upstream on @BACKEND_PORT@ (what the conf speaks to it)",
    )
    add(
        "--fail-in",
        metavar="OBJECT",
        action="append",
        default=[],
        help="under faults, fail the calls of this object, function or source file (a glob), such as nginx; repeatable",
    )
    add("--fail-at", metavar="ID", help="under faults, fail only this site, as the command in a report does")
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
        "--ignore", metavar="LIST", action="append", default=[], help="gauges that are meant to grow, such as shm_bytes"
    )
    add(
        "--accept",
        metavar="PATTERN",
        action="append",
        help="let a known cause pass, by its id, owner or function (a glob); repeatable",
    )
    add("--no-trace", action="store_true", help="do not look for the stack of what was found")

    add = parser.add_argument_group(
        "confinement", "The server can change nothing outside a temporary folder."
    ).add_argument
    add(
        "--allow-write", metavar="DIR", action="append", default=[], help="let it really change this folder; repeatable"
    )
    add("--allow-unisolated", action="store_true", help="go on even where the kernel cannot confine it")
    hunt_suite.add_arguments(parser)
    hunt_reports.add_arguments(parser, "json", "html", "junit", "sarif")


def _items(lists: list[str]) -> list[str]:
    return [item.strip() for text in lists for item in text.split(",")]


def _campaign(args: argparse.Namespace, settings: Settings, confinement: Confinement) -> Campaign:
    if not (args.conf or settings.location or settings.http or settings.load or settings.module):
        raise UsageError("nothing to hunt in: give a CONF, or --load and --location")
    spec = ServerSpec.from_settings(settings, args.conf)
    given, options = request_flags.workloads(args), _options(args, settings, schedule.QUIET_OPS)
    spec = hunted.confined(spec, confinement)
    given = _sendable(given, spec, args.method)
    if args.show_diff:
        hunted.show_diff(Campaign(spec, given, _items(args.op), options).spec, print)
    workloads, coverage, width = explore(spec, given, options.expect_status, derives=not request_flags.are_given(args))
    return Campaign(spec, workloads, _items(args.op), options, coverage=coverage, width=width)


def _sendable(given: list[Workload], spec: ServerSpec, asked_method: str | None) -> list[Workload]:
    """Without the logged requests that could do harm. A method that the user asked for is sent or refused."""
    kept, left_out = [], set()
    for workload in given:
        methods = {request.method for request in workload.requests or [workload.shaped()]}
        is_logged = workload.seen is not None and asked_method is None
        if is_logged and not all(hunted.is_harmless(spec, method) for method in methods):
            left_out |= methods
            continue
        for method in methods:
            hunted.check_method(spec, method)
        kept.append(workload)
    if left_out:
        note = f"{', '.join(sorted(left_out)[:9])} left out, which could change real data; send one with --request"
        if not kept:
            raise UsageError(f"the access log has no request to send; {note}")
        print(f"proberlib hunt: {note}", file=sys.stderr)
    return kept


def _options(args: argparse.Namespace, settings: Settings, default_ops: int) -> HuntOptions:
    if (args.fail_in or args.fail_at) and "faults" not in choose(_items(args.op)):
        raise UsageError("--fail-in and --fail-at need --op faults")
    again = vars(args) | {"op": (), "fail_at": None} | ({"conf": None} if hunt_suite.is_asked_for(args) else {})
    return HuntOptions(
        ops=default_ops if args.ops is None else integer(args.ops, "--ops", 1),
        settle=schedule.SETTLE_OPS if args.settle is None else integer(args.settle, "--settle", 1),
        max_seconds=MAX_SECONDS if args.max_seconds is None else parse_seconds(args.max_seconds),
        ignore=_items(args.ignore),
        expect_status=[integer(status, "--expect-status", 100, 999) for status in _items(args.expect_status)],
        show_contents=args.show_contents,
        accept=settings.accept,
        no_trace=args.no_trace,
        fail_in=args.fail_in,
        fail_at=args.fail_at,
        command=hunt_command(again),
    )


def run(args: argparse.Namespace) -> int:
    settings = Settings.resolve(vars(args))
    confinement = Confinement.of(args.allow_write, allow_unisolated=args.allow_unisolated)
    if hunt_suite.is_asked_for(args):
        return hunt_suite.run(
            args, settings, _items(args.op), _options(args, settings, schedule.BLOCK_OPS), confinement
        )
    inputs = [args.conf, *request_flags.files(args), *args.load, None if args.backend in PROTOCOLS else args.backend]
    reports = hunt_reports.Reports(args, [str(name) for name in inputs if name])
    campaign = _campaign(args, settings, confinement)
    if not (args.conf or settings.location):
        print("proberlib hunt: with no --location, requests reach only a plain `return 200`", file=sys.stderr)

    with Progress(len(campaign.steps)) as progress:
        report = campaign.run(progress.started, progress.finished)
    return reports.deliver(report)
