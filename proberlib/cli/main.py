"""proberlib: prove that nginx and its modules do not leak or fall over under resource pressure."""

from __future__ import annotations

import argparse
import gc
import importlib
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from proberlib.cli.edge import loading_code, run_command
from proberlib.errors import UsageError

# Each is a module here with `add_arguments` and `run`, imported only when it is chosen.
COMMANDS = {
    "run": "run scenarios and print TAP",
    "hunt": "find and name leaks, with no scenario",
    "watch": "watch a running nginx, and name what grows in it",
    "memory": "say what fills each process of a running nginx, or a core file",
    "snapshot": "print every gauge of a running nginx",
    "bound": "run any command with a time and memory limit, and sweep up after it",
    "doctor": "say what this host can measure and enforce",
}
# The exit status for an error, where it is not 2. It must be known even if the command's module cannot be imported.
_ERROR_STATUS = {"bound": 125, "doctor": 1}
_BOOT_SERVERS = ("run", "hunt")
_VERBOSE = ("-v", "--verbose")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}\n{self.format_usage().rstrip()}")


def _overview() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="proberlib", description=__doc__)
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser


def _without_a_command(words: Sequence[str]) -> int:
    overview = _overview()
    if not overview.parse_args(words).version:
        overview.print_help(sys.stderr)
        return 2
    from importlib.metadata import version

    print("proberlib", version("proberlib"))
    return 0


def _show_log() -> None:
    import logging

    # Each line is a TAP comment, for those who read stderr and stdout as one.
    logging.basicConfig(format="# %(relativeCreated)6.0f ms %(module)s: %(message)s")
    logging.getLogger("proberlib").setLevel(logging.DEBUG)


def _parse(parser: argparse.ArgumentParser, name: str, words: Sequence[str]) -> argparse.Namespace:
    args, left_over = parser.parse_known_args(words)
    if not left_over:
        return args
    if name == "bound":
        # Its command takes all the words that follow, so whatever is left over is a mistake.
        return parser.parse_args(words)
    # Files may stand on both sides of a flag, as in `hunt a.t --ops 20 b.t`.
    return parser.parse_intermixed_args(words)


def _run(name: str, words: Sequence[str]) -> int:
    with loading_code():
        from proberlib.cli import earlier_reports, preconditions

        earlier_reports.withdraw(name, words)
        module = importlib.import_module(f"proberlib.cli.{name}")
    parser = _Parser(
        prog=f"proberlib {name}",
        description=module.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        # An abbreviation that works today would break when a later release adds a similar flag.
        allow_abbrev=False,
    )
    parser.add_argument(*_VERBOSE, action="store_true", help="log each step, command and wait on stderr")
    module.add_arguments(parser)
    args = _parse(parser, name, words)
    if args.verbose:
        _show_log()
    if name in _BOOT_SERVERS:
        return preconditions.run_checked(parser.prog, lambda: int(module.run(args)))
    return int(module.run(args))


def main() -> int:
    # numpy would start a spinning thread for each core. The programs that we run get `os.environ`, which lacks this.
    os.putenv("OPENBLAS_NUM_THREADS", "1")
    # Code that is loaded late makes many objects and no garbage, and by default every 700 of them start a search.
    gc.set_threshold(20_000)
    status = _dispatch(sys.argv[1:])
    # This spares the last collections, which Python makes as it exits.
    gc.freeze()
    return status


def _dispatch(words: list[str]) -> int:
    if words[1:] and words[0] in _VERBOSE:
        words[:2] = words[1], words[0]
    if not words or words[0] not in COMMANDS:
        return run_command("proberlib", lambda: _without_a_command(words), error_status=2, usage_status=2)

    name, *rest = words
    status = _ERROR_STATUS.get(name, 2)
    verbose = any(word in _VERBOSE for word in rest)
    return run_command(
        f"proberlib {name}", lambda: _run(name, rest), error_status=status, usage_status=status, verbose=verbose
    )
