"""The command that runs one scenario again, as this run ran it."""

from __future__ import annotations

import argparse
import os
import shlex
import shutil
import sys

from proberlib.scenario.result import Result

_FLAGS = ("nginx", "flavor", "nginx_version", "location", "http", "timeout", "max_memory", "memory_mechanism", "output")
_SUITE_ONLY = ("PROBER_SHARD", "PROBER_JUNIT", "PROBER_JOBS", "PROBER_SCENARIOS", "PROBER_SCENARIO_JOBS")


def rerun_command(args: argparse.Namespace, result: Result) -> str:
    """For bash, in the folder that this run was started in."""
    flags = [("load", module) for module in args.load]
    flags += [(name.replace("_", "-"), getattr(args, name)) for name in _FLAGS if getattr(args, name)]
    # A lane from the environment or setup.cfg would leave it out.
    flags += [("lane", args.lane)] if args.lane and result.scenario.is_weekly else []
    words = [*_program(), "run", str(result.scenario.path)]
    for name, value in flags:
        words += [f"--{name}={value}"] if value.startswith("-") else [f"--{name}", value]
    switches = {"--valgrind": args.valgrind, "--no-tunables": args.tunables, "--no-skips": not result.failed}
    words += [switch for switch, is_on in switches.items() if is_on]
    ours = sorted(name for name in os.environ if name.startswith("PROBER_") and name not in _SUITE_ONLY)
    return " ".join([*(f"{name}={_quoted(os.environ[name])}" for name in ours), *map(_quoted, words)])


def _program() -> list[str]:
    if os.path.basename(sys.argv[0]) != "proberlib":
        return [sys.executable, "-m", "proberlib"]
    return ["proberlib" if shutil.which("proberlib") == sys.argv[0] else sys.argv[0]]


def _quoted(word: str) -> str:
    """On one line even if it holds a newline, so that it stays inside its TAP comment."""
    if word.isprintable():
        return shlex.quote(word)
    escaped = (chr(byte) if 32 <= byte < 127 and byte not in b"\\'" else f"\\x{byte:02x}" for byte in os.fsencode(word))
    return f"$'{''.join(escaped)}'"
