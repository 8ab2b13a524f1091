"""The flags that say which nginx to boot and with what, shared by `run` and `hunt`."""

from __future__ import annotations

import argparse

from proberlib.cli.settings import setting
from proberlib.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("the server")
    group.add_argument("--nginx", metavar="BIN", help="else PROBER_NGINX, the PROBER_BUILD layout, or the system's")
    group.add_argument("--load", metavar="MODULE.so", action="append", default=[], help="load a module; repeatable")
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


def parse_switch(text: str) -> bool:
    if text.lower() not in ("1", "on", "yes", "true", "0", "off", "no", "false"):
        raise UsageError(f"must be 1 or 0, not {text!r}")
    return text.lower() in ("1", "on", "yes", "true")


def wants_tunables(args: argparse.Namespace) -> bool:
    return setting(args, "tunables", parse_switch) is not False


def named_nginx(args: argparse.Namespace) -> str | None:
    return setting(args, "nginx", str)
