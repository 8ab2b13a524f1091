"""`proberlib hunt` on Test::Nginx files."""

from __future__ import annotations

import argparse
import sys
import time
from contextlib import closing

from proberlib.cli import hunt_reports
from proberlib.cli.rerun import hunt_command
from proberlib.errors import UsageError
from proberlib.hunting.options import HuntOptions
from proberlib.process.confinement import Confinement
from proberlib.report.progress import Progress
from proberlib.settings import Settings
from proberlib.suites import outline

_OWN_FLAGS = ("block", "jobs", "shard", "tap", "timeout", "max_memory")
# A block brings its own conf and requests.
_NOT_FOR_BLOCKS = ("location", "http", "path", "host", "header", "method", "body", "request", "from_log", "show_diff")
_SECONDS_BETWEEN_LINES = 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("tests", metavar="TESTS", nargs="*", help="Test::Nginx files: a folder, FILE.t or FILE.t:LINE")
    add = parser.add_argument_group("Test::Nginx files").add_argument
    add("--block", metavar="PATTERN", action="append", help="only blocks with this in their name (a glob); repeatable")
    add("--jobs", "-j", metavar="N", help="hunt this many blocks at a time, besides those that sleep (the cores)")
    add("--shard", metavar="I/N", help="hunt the Ith of N shares of the blocks, counting from 1")
    add("--timeout", metavar="SECONDS", help="give up on a block after this (ten times --max-seconds)")
    add("--max-memory", metavar="SIZE", help="for all the processes of a block together (2G)")
    add("--tap", action="store_true", help="print TAP, with a line for each block")


def is_asked_for(args: argparse.Namespace) -> bool:
    """Raises UsageError for a flag that would have no effect."""
    named = [name for name in (args.conf, *args.tests) if name is not None]
    is_suite = any(map(outline.names_tests, named))
    if (is_suite or args.tests) and (others := [name for name in named if not outline.names_tests(name)]):
        raise UsageError(f"{others[-1]} is neither a folder nor a .t file; a CONF is hunted on its own")
    for name in _NOT_FOR_BLOCKS if is_suite else _OWN_FLAGS:
        if getattr(args, name, None) not in (None, False, []):
            fault = "does not go with .t files, whose blocks bring their own" if is_suite else "is only for .t files"
            raise UsageError(f"--{name.replace('_', '-')} {fault}")
    return is_suite


def run(
    args: argparse.Namespace, settings: Settings, operations: list[str], options: HuntOptions, confinement: Confinement
) -> int:
    from proberlib.suites.pool import Pool, brief_for
    from proberlib.suites.results import SuiteReport

    headings = outline.select([args.conf, *args.tests], args.block or ())
    files = list(dict.fromkeys(heading.file for heading in headings))
    reports = hunt_reports.Reports(args, [*files, *args.load])
    if settings.shard:
        headings = headings[settings.shard[0] - 1 :: settings.shard[1]]
    brief = brief_for(settings, operations, options, confinement)
    with closing(Pool(brief, settings.jobs)) as pool, _Counter(len(headings)) as progress:
        hunted = pool.hunt(headings, progress.started, progress.finished)
    return reports.deliver(SuiteReport.of(hunted, options, hunt_command(vars(args) | {"conf": None}), operations))


class _Counter(Progress):
    """Where there is no terminal, as in CI, a long run says now and then how far it is."""

    def __init__(self, total: int) -> None:
        super().__init__(total)
        self._total, self._done, self._said_at = total, 0, time.monotonic()

    def finished(self, name: str) -> None:
        super().finished(name)
        self._done += 1
        if not self._display and time.monotonic() - self._said_at >= _SECONDS_BETWEEN_LINES:
            self._said_at = time.monotonic()
            print(f"# {self._done} of {self._total} blocks done", file=sys.stderr, flush=True)
