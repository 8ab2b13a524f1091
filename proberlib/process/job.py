"""The caller's handle on one command and all that it starts."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from proberlib.errors import ProberError
from proberlib.process.channel import Channel, readable
from proberlib.process.outcome import Reaped


class Job:
    def __init__(self, pid: int, phase: str, keeper: Channel) -> None:
        self.pid = pid
        self.phase = phase
        self.warnings: list[str] = []
        self._keeper = keeper
        # A thread that is interrupted just as it has taken the lock still holds it when it comes to sweep.
        self._listening = threading.RLock()
        self._returncode: int | None = None
        self._reaped: list[Reaped] = []
        self._over = False

    def wait(self, timeout: float | None = None) -> int | None:
        """The command's returncode, as in subprocess, or None while it runs. Its descendants live on."""
        self._listen(lambda: self._returncode is not None, timeout)
        if self._over and self._returncode is None:
            cause = "; ".join(self.warnings) or "the process that watched it was killed"
            raise ProberError(f"the exit status of pid {self.pid} ({self.phase}) is lost: {cause}")
        return self._returncode

    def sweep(self) -> list[Reaped]:
        """End the command and all that it started. Returns what was still running, each time it is called."""
        self._keeper.hang_up()
        self._listen(lambda: False, None)
        return list(self._reaped)

    def _listen(self, satisfied: Callable[[], bool], timeout: float | None) -> None:
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while not (self._over or satisfied()):
            # Only one thread reads the keeper's messages. The others wait, then check what it stored.
            if self._listening.acquire(timeout=max(0, min(deadline - time.monotonic(), 0.02))):
                try:
                    if self._over or satisfied() or self._take_message(deadline - time.monotonic()):
                        continue
                finally:
                    self._listening.release()
            if time.monotonic() >= deadline:
                return

    def _take_message(self, timeout: float) -> bool:
        if not readable([self._keeper.socket.fileno()], timeout):
            return False
        message = self._keeper.receive()
        if "returncode" in message:
            self._returncode = message["returncode"]
        else:
            self._reaped = [Reaped(pid, text, sent, self.phase) for pid, text, sent in message.get("reaped", ())]
            self.warnings = message.get("warnings", [])
            self._over = True
            self._keeper.socket.close()
        return True
