"""The signals by which a user stops a command, and how they unwind its stack."""

from __future__ import annotations

import _thread
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Interrupted(KeyboardInterrupt):
    def __init__(self, signum: int) -> None:
        self.signum = signum


def raise_on_interruption() -> None:
    """Each of the signals then raises Interrupted. One that the caller ignores, as nohup does, stays ignored."""
    for signum in _SIGNALS:
        if signal.getsignal(signum) != signal.SIG_IGN:
            signal.signal(signum, _interrupt)
    sys.unraisablehook = _send_again


def _interrupt(signum: int, _: object) -> NoReturn:
    raise Interrupted(signum)


def _send_again(unraisable: Any) -> None:
    """Python drops an exception that is raised in a finalizer or in a hook of `fork`, and the command would go on."""
    if isinstance(unraisable.exc_value, Interrupted):
        # If this thread sent it, the exception would be raised in here, and be dropped again.
        _thread.start_new_thread(os.kill, (os.getpid(), unraisable.exc_value.signum))
    else:
        sys.__unraisablehook__(unraisable)


@contextmanager
def interruptions_held() -> Iterator[None]:
    """A signal that comes during the block takes effect at its end."""
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
