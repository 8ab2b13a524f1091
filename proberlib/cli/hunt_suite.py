"""`proberlib hunt` on Test::Nginx files."""

from __future__ import annotations

import argparse
import logging
import math
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from proberlib.cli import hunt_reports
from proberlib.errors import UsageError
from proberlib.hunting.options import HuntOptions
from proberlib.probe.evidence import counted
from proberlib.process.confinement import Confinement
from proberlib.report.progress import Progress
from proberlib.settings import Settings
from proberlib.suites import outline
from proberlib.suites.stores import STORES
from proberlib.upstream.script import Script
from proberlib.verdict.decide import MIN_BLOCKS, decide
from proberlib.verdict.doubts import Doubt, DoubtKind
from proberlib.verdict.observations import BlockRun, Run
from proberlib.verdict.report import Report

_OWN_FLAGS: tuple[str, ...] = ("block", "shard", "min_blocks", "timeout")
# A block brings its own conf and requests.
_NOT_FOR_BLOCKS = ("location", "http", "path", "host", "header", "method", "body", "request", "from_log", "show_diff")
_MOST_SAMPLES = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("tests", metavar="TESTS", nargs="*", help="Test::Nginx files: a folder, FILE.t or FILE.t:LINE")
    add = parser.add_argument_group("Test::Nginx files").add_argument
    add("--block", metavar="PATTERN", action="append", help="only blocks with this in their name (a glob); repeatable")
    add("--shard", metavar="I/N", help="hunt the Ith of N shares of the blocks, counting from 1")
    add("--timeout", metavar="SECONDS", help="give up on a block after this (ten times --max-seconds)")
    add("--min-blocks", metavar="PERCENT", help=f"the share of the blocks that must reach a verdict ({MIN_BLOCKS})")


def is_asked_for(args: argparse.Namespace) -> bool:
    """Raises UsageError for a flag that would have no effect."""
    named = [name for name in (args.conf, *args.tests) if name is not None]
    is_suite = any(map(outline.names_tests, named))
    if (is_suite or args.tests) and (others := [name for name in named if not outline.names_tests(name)]):
        raise UsageError(f"{others[-1]} is neither a folder nor a .t file; a CONF is hunted on its own")
    unfit, why = _OWN_FLAGS, "is only for .t files"
    if is_suite:
        unfit, why = _NOT_FOR_BLOCKS, "does not go with .t files, whose blocks bring their own"
    for name in unfit:
        if getattr(args, name, None) not in (None, False, []):
            raise UsageError(f"--{name.replace('_', '-')} {why}")
    return is_suite


def run(
    args: argparse.Namespace, settings: Settings, operations: list[str], options: HuntOptions, confinement: Confinement
) -> int:
    from proberlib.hunting import code
    from proberlib.suites.pool import Pool, brief_for

    headings = outline.select([args.conf, *args.tests], args.block or ())
    files = list(dict.fromkeys(heading.file for heading in headings))
    reports = hunt_reports.Reports(args, [*files, *args.load])
    if settings.shard:
        headings = headings[settings.shard[0] - 1 :: settings.shard[1]]
    brief = brief_for(settings, operations, options, confinement)
    brief = replace(brief, spec=code.counting(brief.spec, options))
    if not operations:
        brief = replace(brief, samples=_spread_over(headings))
    policy = brief.policy(settings.min_blocks, settings.min_coverage)
    done: dict[outline.Heading, BlockRun] = {}

    def report() -> Report:
        not_reached = Doubt(DoubtKind.INTERRUPTED, "the run was interrupted first")
        blocks = [done.get(heading) or heading.without_a_hunt(not_reached) for heading in headings]
        run = Run(blocks=blocks, code=code.counted(brief.spec), is_partial=len(done) < len(headings))
        remarks = _about_stand_ins(blocks, brief.spec.backend)
        if not operations:
            remarks += _about_samples(blocks)
        return decide(replace(run, remarks=remarks), policy)

    try:
        with closing(Pool(brief, settings.jobs)) as pool, Progress(len(headings)) as progress:
            for heading, block in pool.hunt(headings, progress.started):
                done[heading] = block
                logging.getLogger(__name__).debug("%s is done", heading.place)
                progress.finished(heading.place)
    except KeyboardInterrupt:
        reports.deliver(report())
        raise
    return reports.deliver(report())


def _spread_over(headings: Sequence[outline.Heading]) -> list[outline.Heading]:
    """A search or a boot under valgrind takes many times as long as a block, so by default only a few get them."""
    return list(headings[:: math.ceil(len(headings) / _MOST_SAMPLES) or 1])


def _about_stand_ins(blocks: Sequence[BlockRun], chosen: Script | None) -> list[str]:
    users = Counter(protocol for block in blocks for protocol in block.stand_ins)
    remarks = []
    for store in STORES:
        if users[store.protocol]:
            remarks.append(
                f"The fake upstream stood in for {store.protocol} in {counted(users[store.protocol], 'block')}."
            )
    if chosen and not users[chosen.proto]:
        remarks.append(f"--backend went unused: no block spoke {chosen.proto} to a TEST_NGINX_*_PORT.")
    return remarks


def _about_samples(blocks: Sequence[BlockRun]) -> list[str]:
    remarks = []
    explored = sum(any(seen.label.operation == "explore" for seen in block.observations) for block in blocks)
    if 0 < explored < len(blocks):
        remarks.append(f"Explored: {explored} of the {len(blocks)} blocks; --op explore does each.")
    tools = [{seen.checker.name for seen in block.observations if seen.checker} for block in blocks]
    if only_asan := tools.count({"ASan"}):
        remarks.append(
            f"Under ASan alone: {counted(only_asan, 'block')}; with valgrind installed, --op memcheck gives each both."
        )
    return remarks
