"""Judging what the server logged during one case."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence

from proberlib.errors import CheckFailed
from proberlib.rules.model import LogCheck
from proberlib.rules.pattern import matches
from proberlib.syntax import quoted

# The time, pid and connection number would make two runs differ.
_STAMP = rb"^[0-9/]+ [0-9:]+ (\[\w+\]) \d+#\d+: (?:\*\d+ )?"


class LogWindow:
    """The lines that are written from now on."""

    def __init__(self, path: str | None) -> None:
        if not path:
            raise CheckFailed("this case judges the error log; name it with -e or PROBER_ERROR_LOG")
        self._path = path
        try:
            self._start = os.stat(path).st_size
        except OSError:
            self._start = 0

    def failures(self, checks: Sequence[LogCheck]) -> Iterator[str]:
        try:
            with open(self._path, "rb") as log:
                log.seek(self._start)
                lines = [line.removesuffix(b"\n") for line in log]
        except OSError as error:
            yield f"the error log {self._path} cannot be read: {error.strerror or error}"
            return
        for check in checks:
            found = next((line for line in lines if matches(check.pattern, line)), None)
            if check.wanted and found is None:
                yield f"grep_error_log {quoted(check.text)}: no line that this case logged matches"
            elif not check.wanted and found is not None:
                message = re.sub(_STAMP, rb"\1 ", found)
                yield f"no_error_log {quoted(check.text)}: logged {quoted(message)}"
