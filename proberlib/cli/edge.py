"""What every command does at its edge: errors without a traceback, signals that unwind the stack, and lost output."""

from __future__ import annotations

import errno
import gc
import io
import os
import select
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from proberlib.errors import CheckFailed, ProberError, UsageError
from proberlib.interruptions import Interrupted, interruptions_held, raise_on_interruption
from proberlib.text import one_line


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
                # The reader has left, as `head` does, so stop the command.
                if isinstance(error, BrokenPipeError) and self.fileno() == 1:
                    raise
        return len(data)


def _take_over(name: str, descriptor: int) -> _Output:
    stream = getattr(sys, name)
    if stream is None:
        # The stream was closed. Occupy its descriptor, or the next file that is opened would get our output.
        placeholder = os.open(os.devnull, os.O_RDONLY)
        if placeholder != descriptor:
            os.dup2(placeholder, descriptor, inheritable=False)
            os.close(placeholder)
    output = _Output(descriptor, "w", closefd=False)
    # A caller that put its own stream there keeps it.
    if stream is getattr(sys, f"__{name}__"):
        encoding = stream.encoding if stream else "utf-8"
        # Printing a name must never raise. On a UTF-8 stdout, a file name in another encoding keeps its own bytes.
        errors = "surrogateescape" if (name, encoding) == ("stdout", "utf-8") else "backslashreplace"
        setattr(sys, name, io.TextIOWrapper(io.BufferedWriter(output), encoding, errors, line_buffering=True))
    return output


@contextmanager
def loading_code() -> Iterator[None]:
    """For a command's imports. An interruption in the middle of one can be lost, or turn into another error.

    All that they make stays, so the garbage collector is spared from searching it, now and later.
    """
    gc.disable()
    try:
        with interruptions_held():
            yield
    finally:
        gc.freeze()
        gc.enable()


def run_command(
    program: str, command: Callable[[], int], *, error_status: int, usage_status: int, verbose: bool = False
) -> int:
    """With `verbose`, a bug of ours also prints its traceback."""
    stdout = _take_over("stdout", 1)
    _take_over("stderr", 2)
    raise_on_interruption()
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
        message = f"{program}: {error}"
        if getattr(error, "errno", None) == errno.EMFILE:
            message += "; raise the limit with `ulimit -n 1024`"
        print(message, file=sys.stderr)
        return usage_status if isinstance(error, UsageError) else error_status
    except Interrupted as interruption:
        return 128 + interruption.signum
    except Exception as error:
        # Python would exit with 1, which several commands use for a verdict.
        if verbose:
            sys.excepthook(type(error), error, error.__traceback__)
        print(f"{program}: {_describe_bug(error)}", file=sys.stderr)
        return error_status
    return status


def _describe_bug(error: Exception) -> str:
    where, entry = "", error.__traceback__
    while entry:
        module = entry.tb_frame.f_globals.get("__name__", "")
        if module.startswith("proberlib."):
            where = f" in {module}, line {entry.tb_lineno}"
        entry = entry.tb_next
    return f"internal error{where}: {type(error).__name__}: {one_line(str(error))[:300]}"


def _status_of(command: Callable[[], int]) -> int:
    try:
        return command()
    except SystemExit as ending:
        # argparse exits by itself, and its --help can be lost like any other output.
        return int(ending.code or 0)
