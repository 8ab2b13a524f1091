"""Stops a hunted worker that takes memory in an endless loop, before it takes the machine's.

Such a loop gains gigabytes in the seconds that it takes to call it a hang. A worker that is stopped keeps its stack, so
the hunt goes on as for any other hang, and names the line.
"""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress

import psutil

from proberlib.probe import procfs

_POLL_SECONDS = 0.02
_SHARE_OF_THE_MACHINE, _LEAST_ALLOWANCE = 8, 256 << 20


class RunawayGuard:
    """Watches the workers of whichever process `master` names, from now until `close`. They must be at rest now.

    `allowance` is the bytes that one may gain before it comes to rest again.
    """

    def __init__(self, master: Callable[[], int], is_ours: Callable[[int], bool], allowance: int | None) -> None:
        usual = max(_LEAST_ALLOWANCE, psutil.virtual_memory().available // _SHARE_OF_THE_MACHINE)
        self._allowance_kb = (allowance or usual) >> 10
        self._master = master
        self._is_ours = is_ours
        self._most_at_rest_kb = 0
        for pid in self._workers():
            with suppress(procfs.Gone):
                self._most_at_rest_kb = max(self._most_at_rest_kb, procfs.anonymous_kb(pid))
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="proberlib-runaways", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _workers(self) -> list[int]:
        with suppress(procfs.Gone, OSError):
            master = self._master()
            return procfs.children(master) or [master]
        return []

    def _watch(self) -> None:
        while not self._closed.wait(_POLL_SECONDS):
            for pid in self._workers():
                with suppress(procfs.Gone, OSError):
                    self._look_at(pid)

    def _look_at(self, pid: int) -> None:
        size_kb = procfs.anonymous_kb(pid)
        if size_kb <= self._most_at_rest_kb:
            return
        if procfs.are_at_rest([pid]):
            self._most_at_rest_kb = size_kb
        # After a reload, a new worker may hold the memory of two confs.
        elif size_kb > 2 * self._most_at_rest_kb + self._allowance_kb and self._is_ours(pid):
            os.kill(pid, signal.SIGSTOP)
