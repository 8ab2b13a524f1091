"""Prints each group's figures as the rows of a Markdown table."""

import argparse
import importlib
import os
import sys

from tests import support

GROUPS = (
    "helpers",
    "bounded",
    "confinement",
    "rules",
    "hunt",
    "tls",
    "code",
    "memcheck",
    "detectors",
    "error_paths",
    "many",
    "watch",
    "memory",
    "large_heaps",
    "steady_scenarios",
    "steady_hunts",
)

parser = argparse.ArgumentParser(prog="ci/bench", description=__doc__)
parser.add_argument("groups", metavar="GROUP", nargs="*", help=f"some of {', '.join(GROUPS)} (all)")
groups = parser.parse_args().groups or GROUPS
if unknown := set(groups) - set(GROUPS):
    parser.error(f"no group {', '.join(unknown)}")

os.environ["PROBER_NGINX"] = str(support.NGINX)
missed = False
print("| Figure | Measured | Target |\n|---|---|---|")
for group in groups:
    for figure in importlib.import_module(f"benchmarks.{group}").figures():
        missed |= figure.met is False
        print(f"| {figure.name} | {figure.measured} | {figure.target}{' MISSED' * (figure.met is False)} |", flush=True)
sys.exit(missed)
