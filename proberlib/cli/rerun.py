"""The command that runs one scenario or block again, as this run ran it."""

from __future__ import annotations

import os
import shlex
import shutil
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from proberlib.settings import Settings

if TYPE_CHECKING:
    from proberlib.scenario.result import ScenarioResult

_FLAGS = (
    *("nginx", "nginx_src", "flavor", "nginx_version", "location", "http"),
    *("timeout", "max_memory", "memory_mechanism", "output"),
)
_HUNT_FLAGS = (
    *("nginx", "nginx_src", "load", "location", "http", "op", "fail_in", "fail_at", "backend", "workers"),
    *("path", "host", "header", "method", "body", "request", "from_log"),
    *("expect_status", "ops", "settle", "max_seconds", "ignore", "accept", "no_trace"),
    *("timeout", "max_memory", "allow_write", "allow_unisolated"),
)


def rerun_command(settings: Settings, result: ScenarioResult) -> str:
    """For bash, in the folder that this run was started in."""
    from proberlib.scenario.compat.variables import for_rerun

    given = settings.flags
    flags = [("load", module) for module in settings.load]
    flags += [(name.replace("_", "-"), str(given[name])) for name in _FLAGS if given.get(name)]
    # A lane from the environment or setup.cfg would leave it out.
    flags += [("lane", settings.lane)] if given.get("lane") and result.scenario.is_weekly else []
    words = [*_program(), "run", str(result.scenario.path)]
    for name, value in flags:
        words += _with_value(f"--{name}", value)
    switches = {
        "--valgrind": settings.valgrind,
        "--no-tunables": given.get("tunables"),
        "--no-skips": not result.failed,
    }
    words += [switch for switch, is_on in switches.items() if is_on]
    variables = [f"{name}={_quoted(value)}" for name, value in for_rerun(settings).items()]
    return " ".join([*variables, *map(_quoted, words)])


def hunt_command(flags: Mapping[str, Any]) -> str:
    """A hunt with those of the flags that bear on a verdict."""
    words = [*_program(), "hunt", *filter(None, [flags.get("conf")])]
    if flags.get("tunables"):
        words.append("--no-tunables")
    for name in _HUNT_FLAGS:
        flag, given = f"--{name.replace('_', '-')}", flags.get(name)
        if given is True:
            words.append(flag)
        elif given:
            values = given if isinstance(given, list | tuple) else [given]
            for value in map(str, values):
                words += _with_value(flag, value if flags.get("show_contents") else _without_secret(name, value))
    return " ".join(map(_quoted, words))


def _without_secret(flag: str, value: str) -> str:
    """The user must put the values back to run the command."""
    # A run of scenarios has no other use for the verdicts' package.
    from proberlib.verdict.secrets import HIDDEN, without_query_values

    if flag == "path":
        return without_query_values(value)
    if flag == "header":
        return f"{value.partition(':')[0]}: {HIDDEN}"
    if flag == "body" and not (value.startswith("@") and os.path.isfile(value[1:])):
        return HIDDEN
    return value


def _with_value(flag: str, value: str) -> list[str]:
    return [f"{flag}={value}"] if value.startswith("-") else [flag, value]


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
