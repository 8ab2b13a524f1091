"""Passes one of lib.sh's shell functions to the runner, and prints the shell code that completes it."""

from __future__ import annotations

import os
import resource
import shlex
from collections.abc import Sequence

from proberlib import tap
from proberlib.errors import ProberError
from proberlib.probe import procfs
from proberlib.probe.link import RunnerLink
from proberlib.settings import Settings

_RLIMITS = {value for name, value in vars(resource).items() if name.startswith("RLIMIT_")}


def _inherited_state(variables: Sequence[str]) -> dict[str, object]:
    """This process has just inherited all that a command started by the shell would."""
    return {
        # Not os.environ, to which Python may have added a locale.
        "env": procfs.environment(os.getpid()),
        "variables": dict(entry.partition("=")[::2] for entry in variables),
        "cwd": os.getcwd(),
        "rlimits": [[which, *resource.getrlimit(which)] for which in _RLIMITS],
        "umask": os.umask(0),
    }


def _echo(lines: Sequence[str]) -> list[str]:
    return [f"printf '%s\\n' {shlex.quote(line)}" for line in lines]


def ask_runner(words: list[str]) -> int:
    """`words` are NAME=VALUE..., `--`, the function's name and its arguments."""
    split = words.index("--")
    name, *arguments = words[split + 1 :]
    try:
        link = RunnerLink.of(Settings.from_environment())
        if link is None:
            raise ProberError(f"prober_{name} works only under `proberlib run`")
        reply = link.call("shell", name=name, arguments=arguments, state=_inherited_state(words[:split]))
    except ProberError as error:
        code = [*_echo(tap.bail_out(str(error))), "exit 1"]
    else:
        code = [f"{variable}={shlex.quote(value)}" for variable, value in reply["variables"].items()]
        code += [*_echo(tap.comments(*reply["lines"])), f"return {reply['status']}"]
    os.write(1, os.fsencode("\n".join(code)))
    return 0
