"""The flags of `run` that choose scenarios and judge their skips."""

from __future__ import annotations

import argparse
import re

from proberlib.cli.server_options import parse_switch
from proberlib.cli.settings import setting
from proberlib.errors import UsageError
from proberlib.scenario.directory import LANES
from proberlib.scenario.result import SkipPolicy

_MAX_JOBS = 128


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("suites", "Each can also be a variable, such as PROBER_JOBS, or a setup.cfg key.")
    group.add_argument("--jobs", "-j", metavar="N", help="run this many scenarios at a time (1)")
    group.add_argument("--lane", metavar="pr|weekly", help="pr leaves out the scenarios marked weekly (weekly: all)")
    group.add_argument("--shard", metavar="I/N", help="run the Ith of N shares, counting from 1")
    group.add_argument("--junit", metavar="FILE", help="also write JUnit XML")
    group.add_argument(
        "--no-skips", action="store_const", const="1", help="fail if a scenario or one of its checks is skipped"
    )
    group.add_argument("--allow-skip", metavar="NAME", action="append", help="except this scenario; repeatable")


def jobs(args: argparse.Namespace) -> int:
    return setting(args, "jobs", _parse_jobs) or 1


def lane(args: argparse.Namespace) -> str:
    return setting(args, "lane", _parse_lane) or "weekly"


def shard(args: argparse.Namespace) -> tuple[int, int] | None:
    return setting(args, "shard", _parse_shard)


def skip_policy(args: argparse.Namespace) -> SkipPolicy:
    lists = args.allow_skip or [setting(args, "allow_skip", str) or ""]
    allowed = {name.strip() for names in lists for name in (names, *names.split(","))}
    return SkipPolicy(bool(setting(args, "no_skips", parse_switch)), allowed)


def _parse_jobs(text: str) -> int:
    if not (re.fullmatch("[0-9]{1,9}", text) and int(text)):
        raise UsageError(f"must be a whole number above 0, not {text!r}")
    return min(int(text), _MAX_JOBS)


def _parse_lane(text: str) -> str:
    if text not in LANES:
        raise UsageError(f"must be {' or '.join(LANES)}, not {text!r}")
    return text


def _parse_shard(text: str) -> tuple[int, int]:
    match = re.fullmatch("([0-9]{1,9})/([0-9]{1,9})", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise UsageError(f"must be I/N with I from 1 to N, such as 2/4, not {text!r}")
    return int(match[1]), int(match[2])
