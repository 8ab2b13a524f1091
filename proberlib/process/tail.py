"""Capturing the end of a command's output in constant memory."""

from __future__ import annotations

import fcntl
import os
import threading
from contextlib import suppress

from proberlib.process.channel import readable

KEPT_BYTES = 1 << 20


class Tail:
    """Keeps the last MiB written to `descriptor`, from entering until leaving."""

    def __init__(self) -> None:
        self._kept = bytearray()
        self.truncated = False

    def __enter__(self) -> Tail:
        self._reader, self.descriptor = os.pipe()
        self._finish, self._finisher = os.pipe()
        os.set_blocking(self._reader, False)
        self._thread = threading.Thread(target=self._drain, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        # The pipe's end may never come: a fork of this process can hold it open.
        os.write(self._finisher, b".")
        self._thread.join()
        for descriptor in self._reader, self.descriptor, self._finish, self._finisher:
            os.close(descriptor)

    def text(self) -> str:
        return self._kept.decode(errors="replace")

    def _drain(self) -> None:
        finished = False
        while not finished:
            finished = self._finish in readable([self._reader, self._finish], None)
            with suppress(BlockingIOError):
                self._kept += os.read(self._reader, fcntl.fcntl(self._reader, fcntl.F_GETPIPE_SZ))
            if len(self._kept) > KEPT_BYTES:
                del self._kept[:-KEPT_BYTES]
                self.truncated = True
