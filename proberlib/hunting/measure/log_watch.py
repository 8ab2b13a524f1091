"""Follows the error log during a trial, and counts its incidents and errors."""

from __future__ import annotations

import os
import re
from itertools import chain

from proberlib.server.error_log import LogCursor, LogLine, parse_lines, read_lines
from proberlib.text import printable
from proberlib.verdict.findings import Incident, Occurrence

_INCIDENTS = {
    "sanitizer": Incident.CRASH,
    "crash": Incident.CRASH,
    "exhaustion": Incident.EXHAUSTION,
    "open_socket": Incident.OPEN_SOCKETS,
}
_MAX_QUOTED = 3
_MAX_QUOTE_LENGTH = 300


class LogWatch:
    """Counts from now on."""

    def __init__(self, path: str) -> None:
        self._cursor = LogCursor(path)
        self._found: dict[Incident, Occurrence] = {}
        self.other_severe: list[str] = []
        self.errors = 0
        """The lines of the level `error` or a graver one."""
        self.last_error = ""
        self.script_errors = 0
        self.first_script_error = ""
        self.startup_error = ""
        """What a script said as it failed to set a worker up, or in a timer that no request set."""
        self._unfinished_error = ""
        """The script error whose message may go on in the next line."""
        # Some things are logged only once, so on a server of ours an earlier line counts too.
        stderr = os.path.join(os.path.dirname(path), "server.err")
        if os.path.isfile(stderr):
            for line in parse_lines(chain(read_lines(stderr), read_lines(path)), only_notable=True):
                if line.is_undefined_behavior:
                    self._count(line)
                else:
                    self._look_for_startup_error(line)

    def poll(self) -> list[Occurrence]:
        """All incidents so far."""
        for line in self._cursor.take_notable():
            self._count(line)
        return list(self._found.values())

    def _count(self, line: LogLine) -> None:
        text = printable(line.summary)
        if line.is_undefined_behavior:
            self._count_incident(Incident.UNDEFINED_BEHAVIOR, text)
        elif line.is_misuse_of_memory:
            self._count_incident(Incident.MEMORY_ERROR, text)
        elif line.kind == "crash" and Incident.MEMORY_ERROR in self._found:
            # ASan ends the process of which it has complained.
            pass
        elif line.kind:
            # A sanitizer names itself on several lines of one report.
            if line.kind != "sanitizer" or re.search("(?:ERROR|WARNING): ", text):
                self._count_incident(_INCIDENTS[line.kind], text)
        elif line.is_severe:
            is_new = text not in self.other_severe and line.message != "aborting"
            if is_new and len(self.other_severe) < _MAX_QUOTED:
                self.other_severe.append(text)
        if line.level == "error" or line.is_severe:
            self.errors += 1
            self.last_error = text[:_MAX_QUOTE_LENGTH]
        self._look_for_startup_error(line)
        if line.is_script_error:
            self.script_errors += 1
            self.first_script_error = self.first_script_error or text[:_MAX_QUOTE_LENGTH]

    def _look_for_startup_error(self, line: LogLine) -> None:
        """Only the last line of a message says that it comes from a timer, and a traceback takes several."""
        if line.level:
            is_failure = line.is_script_error or line.is_startup_error
            self._unfinished_error = printable(line.summary)[:_MAX_QUOTE_LENGTH] if is_failure else ""
        if line.is_startup_error or line.ends_a_background_message:
            self.startup_error = self.startup_error or self._unfinished_error

    def _count_incident(self, incident: Incident, text: str) -> None:
        earlier = self._found.get(incident, Occurrence(incident, 0, []))
        quoted = list(earlier.evidence)
        if len(quoted) < _MAX_QUOTED and _without_numbers(text) not in map(_without_numbers, quoted):
            quoted.append(text)
        self._found[incident] = Occurrence(incident, earlier.times + 1, quoted)


def _without_numbers(text: str) -> str:
    return re.sub(r"\d+", "", text)
