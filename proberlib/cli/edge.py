"""What every command does at its edge: errors without a traceback, signals that unwind the stack, and lost output."""

from __future__ import annotations

import io
import os
import select
import signal
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from proberlib.errors import CheckFailed, ProberError, UsageError

INTERRUPTIONS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Interrupted(KeyboardInterrupt):
    def __init__(self, signum: int) -> None:
        self.signum = signum


def _interrupt(signum: int, _: object) -> NoReturn:
    raise Interrupted(signum)


class _Output(io.FileIO):
    """Stdout or stderr. It remembers a failed write and drops the rest, so that the work and its files get finished."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        while not self.error:
            try:
                return os.write(self.fileno(), data)
            except BlockingIOError:
                select.select([], [self], [])
            except OSError as error:
                self.error = error
                # A reader that leaves, as `head` does, wants no more work done.
                if isinstance(error, BrokenPipeError) and self.fileno() == 1:
                    raise
        return len(data)


def _take_over(name: str, descriptor: int) -> _Output:
    stream = getattr(sys, name)
    if stream is None:
        # It was closed. Holding its number keeps the next file from getting our output; writes still fail.
        placeholder = os.open(os.devnull, os.O_RDONLY)
        if placeholder != descriptor:
            os.dup2(placeholder, descriptor, inheritable=False)
            os.close(placeholder)
    output = _Output(descriptor, "w", closefd=False)
    # A caller that put its own stream there keeps it.
    if stream is getattr(sys, f"__{name}__"):
        encoding, errors = (stream.encoding, stream.errors) if stream else ("utf-8", "replace")
        setattr(sys, name, io.TextIOWrapper(io.BufferedWriter(output), encoding, errors, line_buffering=True))
    return output


def run_command(program: str, command: Callable[[], int], *, error_status: int, usage_status: int) -> int:
    stdout = _take_over("stdout", 1)
    _take_over("stderr", 2)
    for signum in INTERRUPTIONS:
        # A signal that the caller ignores, as nohup does, stays ignored.
        if signal.getsignal(signum) != signal.SIG_IGN:
            signal.signal(signum, _interrupt)
    try:
        status = _status_of(command)
        sys.stdout.flush()
        if isinstance(stdout.error, BrokenPipeError):
            raise stdout.error
        if stdout.error:
            raise ProberError(f"cannot write to stdout: {stdout.error.strerror}")
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except (ProberError, CheckFailed, OSError) as error:
        print(f"{program}: {error}", file=sys.stderr)
        return usage_status if isinstance(error, UsageError) else error_status
    except Interrupted as interruption:
        return 128 + interruption.signum
    return status


def _status_of(command: Callable[[], int]) -> int:
    try:
        return command()
    except SystemExit as ending:
        # argparse exits by itself, and its --help can be lost like any other output.
        return int(ending.code or 0)
