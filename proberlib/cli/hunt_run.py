"""What `proberlib hunt` does once its flags are parsed."""

from __future__ import annotations

import argparse
import sys
from contextlib import ExitStack
from dataclasses import replace

from proberlib.cli import hunt_module, hunt_reports, hunt_suite, request_flags
from proberlib.cli.helper import integer
from proberlib.cli.rerun import hunt_command
from proberlib.errors import ProberError, UsageError
from proberlib.hunting import code, schedule
from proberlib.hunting.campaign import Campaign, excuses_for, with_edits_for
from proberlib.hunting.operations.catalogue import OPERATIONS, choose
from proberlib.hunting.options import MAX_SECONDS, MISSING_FILES, HuntOptions
from proberlib.hunting.plan.discovery import discover
from proberlib.hunting.variety import catalogue as shapes
from proberlib.parsing import parse_list, parse_seconds
from proberlib.process.confinement import Confinement
from proberlib.process.own_heap import reuse_freed_memory
from proberlib.report.progress import Progress
from proberlib.server import advice, hunted, sources
from proberlib.server.binary import builds_checked_once
from proberlib.server.boot import one_supervisor_for_all_boots
from proberlib.server.boot_errors import UnknownName
from proberlib.server.missing_code import MissingCode
from proberlib.server.sources import Taken
from proberlib.server.trial_boot import Bootable, made_bootable, secrets_in, with_helper_modules
from proberlib.settings import Settings
from proberlib.upstream.script import PROTOCOLS
from proberlib.verdict.decide import Policy, decide
from proberlib.verdict.report import Report
from proberlib.verdict.secrets import Secrets, without_query_values

_MOST_WORKERS = 64


def _items(lists: list[str]) -> list[str]:
    return [item for text in lists for item in parse_list(text)]


def _operations(args: argparse.Namespace) -> list[str]:
    """Those that the user asks for. With none, the defaults run."""
    named = _items(args.op)
    if args.op and not named:
        raise UsageError(f"--op names no operation; there are {', '.join(OPERATIONS)}")
    if args.shape and not _items(args.shape):
        raise UsageError("--shape names no shape")
    if args.shape and not named:
        named = ["variety"]
    if args.shape and "variety" not in choose(named):
        raise UsageError("--shape needs --op variety")
    if named and args.insists_on_valgrind:
        named.append("memcheck")
    return named


def _options(args: argparse.Namespace, settings: Settings, default_ops: int) -> HuntOptions:
    if (args.fail_in or args.fail_at) and "faults" not in choose(_items(args.op)):
        raise UsageError("--fail-in and --fail-at need --op faults")
    again = vars(args) | {"op": (), "fail_at": None}
    if hunt_suite.is_asked_for(args):
        again["conf"] = None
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
        shape=[shape.name for shape in shapes.choose(_items(args.shape))] if args.shape else (),
        jobs=settings.jobs,
        named=_operations(args),
        uses_valgrind=args.insists_on_valgrind,
        command=hunt_command(again),
    )


@builds_checked_once()
def run(args: argparse.Namespace) -> int:
    confinement = Confinement.of(args.allow_write, allow_unisolated=args.allow_unisolated)
    named = _operations(args)
    if any(sources.names_a_process(name) for name in (args.conf, *args.tests) if name):
        # A module's folder is built once the server has told which nginx it is for.
        args = hunt_module.with_folders_to_load(args, confinement)
    else:
        args = hunt_module.prepared(args, confinement)
    settings = Settings.resolve(vars(args))
    if hunt_suite.is_asked_for(args):
        if args.workers is not None:
            raise UsageError("--workers is not for a suite, whose files say how many each block has")
        return hunt_suite.run(args, settings, named, _options(args, settings, schedule.BLOCK_OPS), confinement)
    inputs = [args.conf, *request_flags.files(args), *args.load, None if args.backend in PROTOCOLS else args.backend]
    reports = hunt_reports.Reports(args, [str(name) for name in inputs if name])
    if not (args.conf or settings.location or settings.http or settings.load or settings.module):
        raise UsageError("nothing to hunt in: give a module's folder, a CONF, or --load and --location")
    with ExitStack() as resources:
        taken = sources.take(args.conf, settings, confinement, resources)
        reports.root = taken.spec.origin.root
        try:
            return _hunt_one_server(args, settings, confinement, taken, reports, resources)
        except ProberError as error:
            error.args = (reports.as_shown(str(error)),)
            if isinstance(error, UnknownName) and (cure := advice.for_unknown(error, taken.spec.nginx)):
                error.args = (f"{error}\n{cure}",)
            raise


def _hunt_one_server(
    args: argparse.Namespace,
    settings: Settings,
    confinement: Confinement,
    taken: Taken,
    reports: hunt_reports.Reports,
    resources: ExitStack,
) -> int:
    spec, named = taken.spec, _operations(args)
    # The setting of the same name is for scenarios and blocks.
    if args.max_memory is not None:
        spec = replace(spec, memory_allowance=settings.max_memory)
    if args.workers is not None:
        spec = replace(spec, workers=integer(args.workers, "--workers", 1, _MOST_WORKERS))
    asked, options = request_flags.read(args), _options(args, settings, schedule.QUIET_OPS)
    spec = hunted.confined(spec, confinement)
    resources.enter_context(one_supervisor_for_all_boots())
    reuse_freed_memory()
    asked = request_flags.without_harm(asked, spec, args.method)
    if spec.is_real_conf and not args.show_contents:
        reports.secrets = secrets_in(spec)
    bootable = Bootable(spec)
    try:
        if spec.is_real_conf:
            bootable = made_bootable(spec)
    finally:
        if args.show_diff:
            hunted.show_diff(with_edits_for(named, bootable.spec), lambda diff: print(reports.as_shown(diff)))
    if not (args.conf or settings.location):
        print("proberlib hunt: with no --location, requests reach only a plain `return 200`", file=sys.stderr)

    def hunt(ready: Bootable) -> int:
        ready = ready._replace(remarks=[*taken.remarks, *ready.remarks])
        return _run_campaign(ready, asked, options, settings, reports)

    try:
        return hunt(bootable)
    except UnknownName:
        if spec.is_real_conf:
            raise
    # Few other confs lack a module, so they are spared the trial boot until one does.
    return hunt(with_helper_modules(spec))


def _run_campaign(
    ready: Bootable, asked: request_flags.Asked, options: HuntOptions, settings: Settings, reports: hunt_reports.Reports
) -> int:
    spec, remarks, gaps = ready
    named = options.named
    missing_code = MissingCode()
    if spec.is_real_conf:
        spec = replace(spec, missing_code=missing_code)
    discovered = discover(spec, asked.given, asked.root, options.expect_status)
    spec = code.counting(spec, options)
    campaign = Campaign(spec, discovered, named, options)

    secrets = None if options.show_contents else Secrets(asked.requests)
    policy = Policy(
        excuses_for(spec, options.accept),
        needs_call_sites="faults" in named,
        secrets=secrets,
        min_coverage=settings.min_coverage,
    )

    def report() -> Report:
        seen = campaign.observed()
        said, missing = [*seen.remarks, *remarks], [*gaps, *missing_code.gaps]
        if missing and MISSING_FILES in options.ignore:
            said, missing = [*said, f"Missing here, and left out: {', '.join(missing)}."], []
        return decide(replace(seen, code=code.counted(spec), remarks=said, gaps=missing), policy)

    try:
        with Progress(campaign.step_count) as progress:
            campaign.run(
                lambda name: progress.started(without_query_values(name)),
                lambda name: progress.finished(without_query_values(name)),
            )
    except KeyboardInterrupt:
        reports.deliver(report())
        raise
    return reports.deliver(report())
