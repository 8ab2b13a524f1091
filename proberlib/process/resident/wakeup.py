"""Signals as a descriptor, so that one poll waits for children, requests and deadlines."""

import os
from contextlib import suppress

from proberlib.process.light import signal

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class Wakeup:
    def __init__(self) -> None:
        self.descriptor, writer = os.pipe()
        os.set_blocking(self.descriptor, False)
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        self.told_to_stop = False
        for signum in (signal.SIGCHLD, *_STOP_SIGNALS):
            signal.signal(signum, self._note)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    def _note(self, signum: int, _: object) -> None:
        self.told_to_stop |= signum in _STOP_SIGNALS

    def clear(self) -> None:
        with suppress(BlockingIOError):
            os.read(self.descriptor, 65536)

    def again(self) -> None:
        signal.raise_signal(signal.SIGCHLD)
