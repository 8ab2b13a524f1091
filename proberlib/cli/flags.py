"""The flags that several commands share. Each is a setting, so it defaults to None: see `settings.py`."""

from __future__ import annotations

import argparse

from proberlib.settings import MECHANISMS


def add_server(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("the server")
    group.add_argument("--nginx", metavar="BIN", help="else PROBER_NGINX, the PROBER_BUILD layout, or the system's")
    group.add_argument(
        "--load",
        metavar="MODULE",
        action="append",
        default=[],
        help="load a .so file, or build and load a module's folder; repeatable",
    )
    group.add_argument("--nginx-src", metavar="DIR", help="nginx's sources, to build with (its development package)")
    group.add_argument("--location", metavar="DIRECTIVES", help="what `location /` holds, such as 'foo on;'")
    group.add_argument("--http", metavar="DIRECTIVES", help="directives for the http block")
    group.add_argument(
        "--no-tunables",
        dest="tunables",
        action="store_const",
        const="0",
        help="leave glibc's allocator as it is; the heap gauges are then unavailable",
    )
    return group


def add_limits(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "limits and results",
        "Each can also be a variable, such as PROBER_MAX_MEMORY, or a key,\n"
        "such as max_memory, in the [proberlib] section of ./setup.cfg.",
    )
    group.add_argument("--timeout", metavar="SECONDS", help="end a run that takes longer: 90, 0.5, 10m")
    group.add_argument("--max-memory", metavar="SIZE", help="for all of a run's processes together: 512M, 1.5G")
    group.add_argument("--memory-mechanism", metavar="|".join(MECHANISMS), help="how to enforce it (auto)")
    group.add_argument("--output", metavar="DIR", help="the folder for outcomes.json")
