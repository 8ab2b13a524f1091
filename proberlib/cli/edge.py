"""What every command does at its edge: errors without a traceback, and signals that unwind the stack."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

from proberlib.errors import CheckFailed, ProberError, UsageError


class Interrupted(KeyboardInterrupt):
    def __init__(self, signum: int) -> None:
        self.signum = signum


def _interrupt(signum: int, _: object) -> NoReturn:
    raise Interrupted(signum)


def run_command(program: str, command: Callable[[], int], *, error_status: int, usage_status: int) -> int:
    for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # A signal that the caller ignores, as nohup does, stays ignored.
        if signal.getsignal(signum) != signal.SIG_IGN:
            signal.signal(signum, _interrupt)
    try:
        status = command()
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader is gone; without this the interpreter complains again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (ProberError, CheckFailed, OSError) as error:
        print(f"{program}: {error}", file=sys.stderr)
        return usage_status if isinstance(error, UsageError) else error_status
    except Interrupted as interruption:
        return 128 + interruption.signum
    return status
