"""Says on stderr what is running: on a terminal in one line that changes, and elsewhere in a new line now and then."""

from __future__ import annotations

import os
import stat
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from proberlib.interruptions import interruptions_held
from proberlib.text import format_duration, one_line

if TYPE_CHECKING:
    from rich.progress import Progress as Display

_SECONDS_BETWEEN_LINES = 20
_LONGEST_NAMES = 200


def has_terminal_to_itself() -> bool:
    """The reader of a pipe, such as prove or tee, would write into the middle of the line."""
    piped = stat.S_ISFIFO(os.fstat(sys.stdout.fileno()).st_mode)
    return sys.stderr.isatty() and not piped and os.environ.get("TERM") not in ("dumb", "unknown")


class Progress:
    def __init__(self, total: int, *, wanted: bool = True) -> None:
        self._total, self._done = total, 0
        self._running: list[str] = []
        self._began = time.monotonic()
        self._is_over, self._printing = threading.Event(), threading.Lock()
        self._announcer: threading.Thread | None = None
        self._display: Display | None = None
        if wanted and has_terminal_to_itself():
            from rich import progress
            from rich.console import Console
            from rich.table import Column

            self._display = progress.Progress(
                progress.SpinnerColumn(),
                progress.MofNCompleteColumn(),
                progress.TimeElapsedColumn(),
                progress.TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=1)),
                console=Console(stderr=True),
                expand=True,
                transient=True,
                redirect_stdout=False,
                refresh_per_second=5,
            )
            self._task = self._display.add_task("", total=total)
        elif wanted:
            self._announcer = threading.Thread(target=self._announce_until_over, daemon=True)

    def started(self, name: str) -> None:
        self._running.append(name)
        self._update()

    def finished(self, name: str) -> None:
        self._running.remove(name)
        self._done += 1
        self._update()

    def _update(self) -> None:
        if self._display:
            self._display.update(self._task, completed=self._done, description=self._names())

    def _names(self) -> str:
        return one_line(", ".join(self._running))[:_LONGEST_NAMES]

    def _announce_until_over(self) -> None:
        """Each line is a comment to a reader of TAP, in case stderr goes to the same place as stdout."""
        while not self._is_over.wait(_SECONDS_BETWEEN_LINES):
            line = f"# {self._done} of {self._total} done after {format_duration(time.monotonic() - self._began)}"
            if names := self._names():
                line += f"; running {names}"
            with self._printing:
                print(line, file=sys.stderr, flush=True)

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """While results are printed to the same place."""
        if self._display:
            self._display.stop()
        with self._printing:
            yield
        if self._display:
            with interruptions_held():
                self._display.start()

    def __enter__(self) -> Progress:
        # A thread inherits the held signals. If it took one, the main thread could no longer put an interruption off.
        with interruptions_held():
            if self._display:
                self._display.start()
            if self._announcer:
                self._announcer.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._display:
            self._display.stop()
        if self._announcer:
            self._is_over.set()
            self._announcer.join()
