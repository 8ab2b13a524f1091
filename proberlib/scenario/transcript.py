"""Carries a scenario's output to its log and, for a lone scenario, on to our own stdout and stderr."""

from __future__ import annotations

import os
import select
import sys
import threading
from contextlib import suppress
from pathlib import Path

from proberlib import tap
from proberlib.scenario.driver_tap import DriverTap

_CHUNK = 1 << 20


class Transcript:
    """Only a chunk is ever held in memory. `stdout` and `stderr` are the descriptors to give to commands."""

    def __init__(self, path: Path, echo: bool) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        self.log = path.open("a+b")
        self.log_error: OSError | None = None
        self.tap = DriverTap()
        """What stdout has said since `restart_tap`."""
        self._echo = echo
        self._mid_line = {1: False, 2: False}
        self._lock = threading.Lock()
        self._closing = False
        (from_stdout, self.stdout), (from_stderr, self.stderr) = os.pipe(), os.pipe()
        self._streams = {from_stdout: 1, from_stderr: 2}
        for pipe in self._streams:
            os.set_blocking(pipe, False)
        self._pump = threading.Thread(target=self._run_pump, name="proberlib-transcript", daemon=True)
        self._pump.start()

    def _run_pump(self) -> None:
        poller = select.poll()
        for pipe in self._streams:
            poller.register(pipe, select.POLLIN)
        while not self._closing:
            poller.poll(200)
            with self._lock:
                self._catch_up()

    def _catch_up(self) -> None:
        for pipe, stream in self._streams.items():
            with suppress(BlockingIOError):
                self._write(stream, os.read(pipe, _CHUNK))

    def _write(self, stream: int, data: bytes) -> None:
        if not data:
            return
        if stream == 1:
            self.tap.feed(data)
        self._mid_line[stream] = not data.endswith(b"\n")
        # A full disk or a reader that went away must not leave the driver blocked on its pipe.
        try:
            unwritten = data
            while unwritten:
                unwritten = unwritten[os.write(self.log.fileno(), unwritten) :]
        except OSError as error:
            self.log_error = error
        if self._echo:
            echo = sys.stdout.buffer if stream == 1 else sys.stderr.buffer
            # The command reports a lost stdout when it ends.
            with suppress(OSError):
                echo.write(data)
                echo.flush()

    def say(self, *lines: str, stream: int = 1) -> None:
        """Add lines of our own, after everything that commands have written so far."""
        with self._lock:
            self._catch_up()
            if self._mid_line[1]:
                # A last line counts even without its line end.
                self.tap.feed(b"\n")
            for line in lines:
                for unfinished in filter(self._mid_line.get, self._mid_line):
                    self._write(unfinished, b"\n")
                self._write(stream, os.fsencode(line) + b"\n")

    def restart_tap(self) -> None:
        self.say()
        self.tap = DriverTap()

    def comment(self, *texts: str, stream: int = 1) -> None:
        self.say(*tap.comments(*texts), stream=stream)

    def finish(self) -> None:
        """Stop copying output. The log stays open for reading."""
        self._closing = True
        os.close(self.stdout)
        os.close(self.stderr)
        self._pump.join()
        self._catch_up()
        for pipe in self._streams:
            os.close(pipe)
