"""Run scenarios against a real nginx and print TAP.

DIR is a scenario's folder, a folder of scenarios, the name of a bundled scenario
such as fd-starve, or `bundled` for all of those.

    proberlib run fd-starve
    proberlib run bundled --load ./ngx_http_foo_module.so --location 'foo on;'
    proberlib run t/scenarios --jobs 4 --junit results.xml

Exit status: 0 passed, 1 failed, 2 bad usage or output that could not be written.
"""

from __future__ import annotations

import argparse
import resource
from functools import partial

from proberlib.cli import flags
from proberlib.cli.rerun import rerun_command
from proberlib.process.outcome import write_outcomes
from proberlib.report.batch import BatchReporter, remark
from proberlib.report.files import refuse_foreign
from proberlib.report.progress import Progress
from proberlib.scenario.batch import run_batch
from proberlib.scenario.compat.variables import fixes_port_or_prefix
from proberlib.scenario.directory import discover, passed_over, select
from proberlib.scenario.output import OUTCOMES, claim_output
from proberlib.scenario.result import ScenarioResult, SkipPolicy
from proberlib.scenario.run import ScenarioRun, output_folder
from proberlib.settings import Settings

_MAX_JOBS = 128
_DESCRIPTORS_PER_JOB = 32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", metavar="DIR", nargs="+", help="what to run")
    server = flags.add_server(parser)
    server.add_argument(
        "--flavor", metavar="nginx|angie", help="with --nginx-version, names the build under PROBER_ROOT"
    )
    server.add_argument("--nginx-version", metavar="VERSION", help="as in PROBER_ROOT/.build/FLAVOR-VERSION")
    server.add_argument("--valgrind", action="store_true", help="run the server under memcheck, with longer timeouts")

    group = parser.add_argument_group(
        "several scenarios", "Each can also be a variable, such as PROBER_JOBS, or a setup.cfg key."
    )
    group.add_argument("--jobs", "-j", metavar="N", help="run this many scenarios at a time (1)")
    group.add_argument("--lane", metavar="pr|weekly", help="pr leaves out the scenarios marked weekly (weekly: all)")
    group.add_argument("--shard", metavar="I/N", help="run the Ith of N shares, counting from 1")
    group.add_argument("--junit", metavar="FILE", help="also write JUnit XML")
    group.add_argument("--no-skips", action="store_true", help="fail if a scenario or one of its checks is skipped")
    group.add_argument("--allow-skip", metavar="NAME", action="append", help="except this scenario; repeatable")
    flags.add_limits(parser)
    # For bin/run-scenario.sh, whose callers get the driver's own status.
    parser.add_argument("--driver-status", action="store_true", help=argparse.SUPPRESS)


def _jobs(settings: Settings) -> int:
    if fixes_port_or_prefix(settings):
        return 1
    # If the runner ran out of descriptors, it would fail scenarios that are healthy.
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return min(settings.jobs or 1, _MAX_JOBS, descriptors // _DESCRIPTORS_PER_JOB)


def run(args: argparse.Namespace) -> int:
    settings = Settings.resolve(vars(args))
    jobs = _jobs(settings)
    found, is_batch = discover(args.folders)
    scenarios = select(found, settings.lane, settings.shard)
    is_batch = is_batch or settings.shard is not None or not scenarios
    runs = [ScenarioRun(scenario, settings, echo=not is_batch, may_move=True) for scenario in scenarios]
    for folder in passed_over(args.folders, found):
        remark(f"the scenarios in {folder} are not run; name that folder too")

    report = BatchReporter(
        SkipPolicy(settings.no_skips, settings.allow_skip), settings.junit, partial(rerun_command, settings), is_batch
    )
    progress = Progress(len(scenarios), wanted=is_batch)

    def show(result: ScenarioResult) -> None:
        with progress.hidden():
            report.add(result)

    with claim_output(output_folder(settings), remark) as output:
        refuse_foreign(output / OUTCOMES, "outcomes")
        report.begin(len(scenarios))
        try:
            with progress:
                run_batch(runs, output, show, jobs=jobs, onlooker=progress)
        except BaseException:
            report.cut_short()
            raise
        report.end()
        write_outcomes(output / OUTCOMES, [result.outcome for result in report.results])
    if args.driver_status and not is_batch and (status := report.results[0].outcome.exit_code):
        return status
    return int(report.failed)
