"""Run scenarios against a real nginx and print TAP.

DIR is a scenario's folder, a folder of scenarios, the name of a bundled scenario
such as fd-starve, or `bundled` for all of those.

    proberlib run fd-starve
    proberlib run bundled --load ./ngx_http_foo_module.so --location 'foo on;'
    proberlib run t/scenarios --jobs 4 --junit results.xml

Exit status: 0 passed, 1 failed, 2 bad usage.
"""

from __future__ import annotations

import argparse
import sys
from functools import partial
from pathlib import Path

from proberlib.cli import limits, server_options, suite_options
from proberlib.cli.rerun import rerun_command
from proberlib.cli.settings import setting
from proberlib.report.progress import Progress
from proberlib.report.suite import Report
from proberlib.report.tap import one_line
from proberlib.scenario.directory import discover, passed_over, select
from proberlib.scenario.plan import Options, make_plan
from proberlib.scenario.result import Result
from proberlib.scenario.suite import run_suite

ERROR_STATUS = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", metavar="DIR", nargs="+", help="what to run")
    server = server_options.add_arguments(parser)
    server.add_argument(
        "--flavor", metavar="nginx|angie", help="with --nginx-version, names the build under PROBER_ROOT"
    )
    server.add_argument("--nginx-version", metavar="VERSION", help="as in PROBER_ROOT/.build/FLAVOR-VERSION")
    server.add_argument("--valgrind", action="store_true", help="run the server under memcheck, with longer timeouts")
    suite_options.add_arguments(parser)
    limits.add_arguments(parser)
    # For bin/run-scenario.sh, whose callers get the driver's own status.
    parser.add_argument("--driver-status", action="store_true", help=argparse.SUPPRESS)


def options(args: argparse.Namespace) -> Options:
    return Options(
        output=setting(args, "output", Path) or Path("prober.out"),
        limits=limits.from_arguments(args),
        nginx=server_options.named_nginx(args),
        flavor=args.flavor,
        version=args.nginx_version,
        load=args.load,
        location=args.location,
        http=args.http,
        tunables=server_options.wants_tunables(args),
        valgrind=args.valgrind,
    )


def run(args: argparse.Namespace) -> int:
    shard, jobs = suite_options.shard(args), suite_options.jobs(args)
    found, is_suite = discover(args.folders)
    scenarios = select(found, suite_options.lane(args), shard)
    is_suite = is_suite or shard is not None or not scenarios
    plan = make_plan(options(args))
    for folder in passed_over(args.folders, found):
        print(f"# the scenarios in {one_line(str(folder))} are not run; name that folder too", file=sys.stderr)

    report = Report(
        suite_options.skip_policy(args), setting(args, "junit", Path), partial(rerun_command, args), is_suite
    )
    progress = Progress(len(scenarios), wanted=is_suite)

    def show(result: Result) -> None:
        with progress.hidden():
            report.add(result)

    report.begin(len(scenarios))
    try:
        with progress:
            run_suite(scenarios, plan, show, jobs=jobs, echo=not is_suite, watcher=progress)
    except BaseException:
        report.cut_short()
        raise
    report.end()
    drivers_own = args.driver_status and not is_suite and report.results[0].outcome.exit_code
    return drivers_own or int(report.failed)
