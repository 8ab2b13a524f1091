"""The flags that `bound` and `run` share."""

from __future__ import annotations

import argparse

from proberlib.cli.settings import setting
from proberlib.process.limits import MECHANISMS, Limits, parse_mechanism, parse_seconds, parse_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "limits and results",
        "Each can also be a variable, such as PROBER_MAX_MEMORY, or a key,\n"
        "such as max_memory, in the [proberlib] section of ./setup.cfg.",
    )
    group.add_argument("--timeout", metavar="SECONDS", help="end a run that takes longer: 90, 0.5, 10m")
    group.add_argument("--max-memory", metavar="SIZE", help="for all of a run's processes together: 512M, 1.5G")
    group.add_argument("--memory-mechanism", metavar="|".join(MECHANISMS), help="how to enforce it (auto)")
    group.add_argument("--output", metavar="DIR", help="the folder for outcomes.json")


def from_arguments(args: argparse.Namespace) -> Limits:
    return Limits(
        timeout=setting(args, "timeout", parse_seconds),
        max_memory=setting(args, "max_memory", parse_size),
        mechanism=setting(args, "memory_mechanism", parse_mechanism) or "auto",
        # This process is our own, which cannot be said of a library's caller.
        may_move=True,
    )
