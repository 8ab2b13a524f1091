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
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

from proberlib.cli import limits, server_options
from proberlib.cli.settings import setting
from proberlib.errors import UsageError
from proberlib.report import suite as suite_report
from proberlib.report.junit import JUnit
from proberlib.report.progress import Progress
from proberlib.report.tap import one_line
from proberlib.scenario.directory import LANES, Scenario, discover, select
from proberlib.scenario.plan import Options, make_plan
from proberlib.scenario.result import Result
from proberlib.scenario.suite import run_suite

ERROR_STATUS = 2
_MAX_JOBS = 128
_RERUN_FLAGS = ("nginx", "flavor", "nginx_version", "location", "http", "timeout", "max_memory", "memory_mechanism")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", metavar="DIR", nargs="+", help="what to run")
    server = server_options.add_arguments(parser)
    server.add_argument(
        "--flavor", metavar="nginx|angie", help="with --nginx-version, names the build under PROBER_ROOT"
    )
    server.add_argument("--nginx-version", metavar="VERSION", help="as in PROBER_ROOT/.build/FLAVOR-VERSION")
    server.add_argument("--valgrind", action="store_true", help="run the server under memcheck, with longer timeouts")
    suite = parser.add_argument_group("suites")
    suite.add_argument("--jobs", "-j", metavar="N", help="run this many scenarios at a time (1)")
    suite.add_argument("--lane", metavar="pr|weekly", help="pr leaves out the scenarios marked weekly (weekly: all)")
    suite.add_argument("--shard", metavar="I/N", help="run the Ith of N shares, counting from 1")
    suite.add_argument("--junit", metavar="FILE", help="also write JUnit XML")
    suite.add_argument("--no-skips", action="store_true", help="fail if a scenario or one of its checks is skipped")
    suite.add_argument("--allow-skip", metavar="NAME", action="append", default=[], help="except this one; repeatable")
    limits.add_arguments(parser)
    # For bin/run-scenario.sh, whose callers get the driver's own status.
    parser.add_argument("--driver-status", action="store_true", help=argparse.SUPPRESS)


def _jobs(text: str) -> int:
    if not (re.fullmatch("[0-9]{1,9}", text) and int(text)):
        raise UsageError(f"must be a whole number above 0, not {text!r}")
    return min(int(text), _MAX_JOBS)


def _lane(text: str) -> str:
    if text not in LANES:
        raise UsageError(f"must be {' or '.join(LANES)}, not {text!r}")
    return text


def _shard(text: str) -> tuple[int, int]:
    match = re.fullmatch("([0-9]{1,9})/([0-9]{1,9})", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise UsageError(f"must be I/N with I from 1 to N, such as 2/4, not {text!r}")
    return int(match[1]), int(match[2])


def _options(args: argparse.Namespace) -> Options:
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
    shard, jobs = setting(args, "shard", _shard), setting(args, "jobs", _jobs) or 1
    found, is_suite = discover(args.folders)
    scenarios = select(found, setting(args, "lane", _lane) or "weekly", shard)
    is_suite = is_suite or shard is not None or not scenarios
    plan = make_plan(_options(args))
    junit_path, junit = setting(args, "junit", Path), JUnit()
    results: list[Result] = []

    def report(result: Result) -> None:
        results.append(result)
        forbidden = _forbidden_skip(args, result)
        junit.add(result, forbidden)
        with progress.hidden():
            if is_suite:
                sys.stdout.writelines(f"{line}\n" for line in suite_report.nested(len(results), result, forbidden))
            elif forbidden is not None:
                print(f"# skipped but not allowlisted: {one_line(forbidden)}")
            if result.failed:
                print(f"# rerun: {_rerun_command(args, result.scenario)}", file=sys.stdout if is_suite else sys.stderr)
            sys.stdout.flush()

    if is_suite and scenarios:
        print(f"1..{len(scenarios)}", flush=True)
    nothing_ran = False
    try:
        with Progress(len(scenarios), wanted=is_suite) as progress:
            run_suite(scenarios, plan, report, jobs=jobs, echo=not is_suite, watcher=progress)
        if nothing_ran := is_suite and all(result.outcome.status == "skipped" for result in results):
            junit.add_failure("suite", "nothing ran")
    finally:
        if junit_path:
            junit.write(junit_path)

    if is_suite:
        print(f"# {suite_report.summary(results)}")
    if nothing_ran:
        print(f"Bail out! nothing ran: {'every scenario was skipped' if results else 'no scenario was selected'}")
    elif args.driver_status and results[0].outcome.exit_code:
        return results[0].outcome.exit_code
    return int(nothing_ran or any(result.failed or _forbidden_skip(args, result) is not None for result in results))


def _forbidden_skip(args: argparse.Namespace, result: Result) -> str | None:
    allowed = {name for names in args.allow_skip for name in (names, *names.split(","))}
    if not args.no_skips or result.failed or result.outcome.name in allowed:
        return None
    return (
        result.outcome.reason or "" if result.outcome.status == "skipped" else next(iter(result.skipped_checks), None)
    )


def _rerun_command(args: argparse.Namespace, scenario: Scenario) -> str:
    program = [sys.executable, "-m", "proberlib"] if sys.argv[0].endswith("__main__.py") else [sys.argv[0]]
    words = ["proberlib"] if shutil.which("proberlib") == sys.argv[0] else program
    words += ["run", str(scenario.path), *(word for module in args.load for word in ("--load", module))]
    for name in _RERUN_FLAGS:
        words += [f"--{name.replace('_', '-')}", getattr(args, name)] if getattr(args, name) else []
    words += ["--valgrind"] * args.valgrind + ["--no-tunables"] * bool(args.tunables)
    suite_only = ("PROBER_SHARD", "PROBER_LANE", "PROBER_JUNIT")
    ours = sorted(name for name in os.environ if name.startswith("PROBER_") and name not in suite_only)
    return " ".join([*(f"{name}={_quoted(os.environ[name])}" for name in ours), *map(_quoted, words)])


def _quoted(word: str) -> str:
    """On one line even if it holds a newline, so that it stays inside its TAP comment."""
    if word.isprintable():
        return shlex.quote(word)
    return (
        "$'" + "".join(chr(b) if 32 <= b < 127 and b not in b"\\'" else f"\\x{b:02x}" for b in os.fsencode(word)) + "'"
    )
