"""What a failed test shows: the user's frames, the evidence, and the server's log."""

from __future__ import annotations

import contextlib
from collections import deque
from pathlib import Path
from types import TracebackType

import pytest

from proberlib.errors import CheckFailed, ProberError
from proberlib.server.logs import read_lines
from proberlib.server.server import Server

_PACKAGE = Path(__file__).parents[1]
_LOG_LINES = 50


def explain(item: pytest.Item, when: str, failure: pytest.ExceptionInfo[BaseException]) -> None:
    if isinstance(failure.value, CheckFailed | ProberError) and not item.config.getoption("fulltrace", False):
        failure.traceback = type(failure.traceback)(_without_our_frames(failure.tb) or failure.tb)
    # A server from a fixture of the user's own counts too.
    for value in (getattr(item, "funcargs", None) or {}).values():
        if isinstance(value, Server):
            attach_logs(item, when, value)


def _without_our_frames(entry: TracebackType | None) -> TracebackType | None:
    """Build a new traceback, since pytest would undo a filter when it cuts off its own frames."""
    entries = []
    while entry:
        file = entry.tb_frame.f_code.co_filename
        if not Path(file).is_relative_to(_PACKAGE) and file != contextlib.__file__:
            entries.append(entry)
        entry = entry.tb_next
    for kept in reversed(entries):
        entry = TracebackType(entry, kept.tb_frame, kept.tb_lasti, kept.tb_lineno)
    return entry


def attach_logs(item: pytest.Item, when: str, server: Server) -> None:
    with contextlib.suppress(ProberError):
        for name in ("error.log", "server.err"):
            numbered = deque(enumerate(read_lines(server.error_log.with_name(name))), _LOG_LINES)
            lines = [line for _, line in numbered]
            if numbered and (left_out := numbered[0][0]):
                lines.insert(0, f"({left_out} earlier lines are left out)")
            item.add_report_section(when, f"nginx {name}", "\n".join(lines))
