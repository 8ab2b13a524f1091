"""A line on the terminal that says what is running. Nothing is written anywhere else."""

from __future__ import annotations

import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from proberlib.text import one_line

if TYPE_CHECKING:
    from rich.progress import Progress as Display


def has_terminal_to_itself() -> bool:
    """The reader of a pipe, such as prove or tee, would write into the middle of the line."""
    piped = stat.S_ISFIFO(os.fstat(sys.stdout.fileno()).st_mode)
    return sys.stderr.isatty() and not piped and os.environ.get("TERM") not in ("dumb", "unknown")


class Progress:
    def __init__(self, total: int, *, wanted: bool = True) -> None:
        self._running: list[str] = []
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

    def started(self, name: str) -> None:
        self._running.append(name)
        self._update(0)

    def finished(self, name: str) -> None:
        self._running.remove(name)
        self._update(1)

    def _update(self, advance: int) -> None:
        if self._display:
            self._display.update(self._task, advance=advance, description=one_line(", ".join(self._running)))

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """While results are printed on the same terminal."""
        self.__exit__()
        yield
        self.__enter__()

    def __enter__(self) -> Progress:
        if self._display:
            self._display.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._display:
            self._display.stop()
