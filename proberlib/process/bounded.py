"""Running one command to its end, bounded and swept."""

from __future__ import annotations

import mmap
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any, NamedTuple

from proberlib.errors import ProberError
from proberlib.parsing import parse_size
from proberlib.process.launcher import RunEnded, command_words
from proberlib.process.limits import Limits
from proberlib.process.outcome import ProcessOutcome
from proberlib.process.sandbox.plan import Plan
from proberlib.process.supervisor import Supervisor
from proberlib.process.tail import Tail
from proberlib.settings import Settings

Stream = int | IO[Any] | None


@dataclass(frozen=True)
class Completed(ProcessOutcome):
    returncode: int | None = None
    """As in subprocess. None only if the time ran out before the command could start."""
    stdout: str = field(default="", repr=False)
    stderr: str = field(default="", repr=False)
    truncated: bool = False
    """More than a MiB went to `stdout` or `stderr`, which hold only the last."""
    mechanism_note: str | None = None


def run_bounded(
    argv: Sequence[str | Path],
    *,
    timeout: float | None = None,
    max_memory: int | str | None = None,
    memory_mechanism: str = "auto",
    env: Mapping[str, str] | None = None,
    cwd: str | Path | None = None,
    stdin: Stream = None,
    stdout: Stream = None,
    stderr: Stream = None,
) -> Completed:
    """Run a command, end whatever it leaves behind, and say how it went.

    Each stream is an open file or a descriptor. Left out, stdin is empty and the last MiB of stdout and of
    stderr is captured. A command that fails, times out or runs out of memory is a result, not an exception.
    Raises ProberError if the command cannot start or the limit cannot be enforced.
    """
    size = parse_size(max_memory) if isinstance(max_memory, str) else max_memory
    limits = Limits(timeout, size, memory_mechanism)
    return run_within(limits, argv, env=env, cwd=cwd, stdin=stdin, stdout=stdout, stderr=stderr)


def run_within(
    limits: Limits,
    argv: Sequence[str | Path],
    *,
    env: Mapping[str, str] | None = None,
    cwd: str | Path | None = None,
    stdin: Stream = None,
    stdout: Stream = None,
    stderr: Stream = None,
    plan: Plan | None = None,
) -> Completed:
    """As `run_bounded`, which is the public form. `plan` confines the command."""
    words = command_words(argv)
    limits = fit_limits(limits, words, os.environ if env is None else env, cwd)
    with ExitStack() as stack:
        out, err = Tail(), Tail()
        if stdout is None:
            stdout = stack.enter_context(out).descriptor
        if stderr is None:
            stderr = stack.enter_context(err).descriptor
        supervisor = stack.enter_context(Supervisor(limits))
        try:
            returncode = supervisor.start(
                words,
                phase="command",
                env=env,
                cwd=cwd,
                stdin=_descriptor(stdin),
                stdout=_descriptor(stdout),
                stderr=_descriptor(stderr),
                plan=plan,
            ).wait()
        except RunEnded:
            returncode = None
    return Completed(
        **vars(ProcessOutcome.of(os.path.basename(words[0]), returncode, supervisor.close())),
        returncode=returncode,
        stdout=out.text(),
        stderr=err.text(),
        truncated=out.truncated or err.truncated,
        mechanism_note=supervisor.mechanism_note,
    )


def _descriptor(stream: Stream) -> int | None:
    return stream if stream is None or isinstance(stream, int) else stream.fileno()


def fit_limits(limits: Limits, argv: Sequence[str], env: Mapping[str, str], cwd: str | Path | None = None) -> Limits:
    """`limits`, marked as instrumented if the command is valgrind or carries a sanitizer."""
    if limits.max_memory and (
        os.path.basename(argv[0]).startswith("valgrind")
        or Settings(env).sanitized
        or re.search(r"lib(hwa|[almt])san|libclang_rt\.", env.get("LD_PRELOAD", ""))
        or _has_sanitizer(argv[0], env, cwd)
    ):
        return replace(limits, instrumented=True)
    return limits


def _has_sanitizer(program: str, env: Mapping[str, str], cwd: str | Path | None) -> bool:
    if cwd and "/" in program:
        program = os.path.join(cwd, program)
    try:
        path = shutil.which(program, path=env.get("PATH", os.defpath)) or ""
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as image:
            return re.search(rb"\0__(hwa|[almt])san_init\0", image) is not None
    except (OSError, ValueError):
        # The attempt to start it will report a missing or unreadable program.
        return False


class MechanismAdvice(NamedTuple):
    mechanism: str | None
    """What `auto` would pick: "cgroup", "rlimit" or "watchdog". None if a run would be refused."""
    note: str
    cure: str | None
    """What to do about it. None if there is a cgroup."""


def describe_mechanism(max_memory: int = 512 << 20) -> MechanismAdvice:
    """Find out by setting up a run as the commands would, with no job in it."""
    try:
        with Supervisor(Limits(max_memory=max_memory, may_move=True)) as supervisor:
            memory = supervisor.close().memory
    except ProberError as error:
        return MechanismAdvice(None, str(error), "use --memory-mechanism watchdog")
    name = memory.mechanism if memory else None
    return MechanismAdvice(name, supervisor.mechanism_note or "", supervisor.mechanism_cure)
