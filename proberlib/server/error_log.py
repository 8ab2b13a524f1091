"""nginx's error log: what each line says, and a cursor that follows the file as it grows."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

Kind = Literal["sanitizer", "crash", "exhaustion", "open_socket"]

_MAX_LINE_BYTES = 64 << 10
_LEVEL = r"\[(?P<level>debug|info|notice|warn|error|crit|alert|emerg)\]"
_PROCESS = r"(?: \d+#\d+:)?(?: \*(?P<connection>\d+))? ?"
_STAMP = re.compile(rf"\d{{4}}/\d\d/\d\d \d\d:\d\d:\d\d(?:\.\d+)? {_LEVEL}{_PROCESS}")
# This is how nginx writes to stderr while it starts.
_SHORT_STAMP = re.compile(rf"(?:[\w.-]+: )?{_LEVEL}{_PROCESS}")
_CLIENT = re.compile(r", client: \S+, server: ")
_SIGNS: dict[Kind, str] = {
    "crash": r"^[\w ]+ \d+ exited (?:on signal|with (?:fatal )?code [1-9])",
    "open_socket": r"^open socket #\d+ left in connection",
    "exhaustion": "Too many open files|Cannot allocate memory|failed: no memory"
    "|worker_connections are not enough(?!.*reusing connections)",
}
_SANITIZER = r"(?:Address|Leak|Thread|Memory|UndefinedBehavior)Sanitizer|SUMMARY: .*Sanitizer"
# ASan also reports a fatal signal, by its name in capitals, and a stack that has run out.
_MISUSE_OF_MEMORY = re.compile(r"ERROR: AddressSanitizer: (?!stack-overflow)[a-z]")
# UBSan begins with a place in compiled code. Lua also says "runtime error:", but never there.
_UNDEFINED_BEHAVIOR = r"^\S.*?(?:(?<!\.lua)(?<!\)):\d+|0x[0-9a-f]+\)|<unknown>): runtime error: "
# How the modules for Lua, njs and Perl say that a script did not run to its end.
_STARTUP_ERROR = re.compile(r"init_worker_by_lua\S* error")
_SCRIPT_ERROR = re.compile(
    r"failed to (?:run|load) [\w ]*lua|lua (?:entry thread|user thread) aborted|js (?:vm start )?exception|call_sv\("
    r"|\w+_by_lua\S* error|lua failed to run timer|\d+ lua_max_running_timers",
    re.IGNORECASE,
)
# Only a line that holds one of these can be an error or have a kind.
_NOTABLE = re.compile("error|crit|alert|emerg|Sanitizer|exited |open socket|open files|memory|not enough|ngx.timer")


class LogLine(NamedTuple):
    text: str
    level: str | None
    """None for a line that nginx did not begin: a sanitizer's, or the rest of a message with a line break."""
    message: str
    """Without the time, the pid and the client's request, which differ from run to run."""
    is_stderr: bool = False
    """Whether it was printed past nginx's logger, as a sanitizer's report is."""

    @property
    def is_severe(self) -> bool:
        return self.level in ("crit", "alert", "emerg")

    @property
    def summary(self) -> str:
        return f"[{self.level}] {self.message}" if self.level else self.message

    @property
    def unstamped(self) -> str:
        """The summary, with the client's request."""
        client = _CLIENT.search(self.text)
        return self.summary + (self.text[client.start() :] if client else "")

    @property
    def is_undefined_behavior(self) -> bool:
        return self.is_stderr and ": runtime error: " in self.text and bool(re.match(_UNDEFINED_BEHAVIOR, self.text))

    @property
    def is_misuse_of_memory(self) -> bool:
        return self.is_stderr and bool(_MISUSE_OF_MEMORY.search(self.text))

    @property
    def is_startup_error(self) -> bool:
        return bool(self.level and _STARTUP_ERROR.match(self.message))

    @property
    def is_script_error(self) -> bool:
        return bool(self.level and _SCRIPT_ERROR.match(self.message))

    @property
    def ends_a_background_message(self) -> bool:
        """Whether it is the last line of a message from a Lua timer. One that a request set also names the client."""
        return self.text.endswith(", context: ngx.timer")

    @property
    def kind(self) -> Kind | None:
        if self.is_undefined_behavior or (self.is_stderr and re.search(_SANITIZER, self.text)):
            return "sanitizer"
        if self.level == "debug" or not (self.level or self.is_stderr):
            return None
        # nginx puts a client's words in quotes.
        own_words = re.sub(r'".*"|"[^"]*$', '""', self.message)
        return next((kind for kind, sign in _SIGNS.items() if re.search(sign, own_words)), None)


def parse_line(text: str, *, continues: bool = False) -> LogLine:
    """`continues` says that the line before left a message about a client unfinished."""
    if text.startswith("{") and (line := _from_json(text)):
        return line
    client = _CLIENT.search(text)
    end = client.start() if client else len(text)
    # The stamp comes late if a module printed to stderr without a newline.
    stamp = _STAMP.search(text, 0, end) or (None if continues else _SHORT_STAMP.match(text))
    if stamp is None or (continues and _echoes_request(stamp[0], text[end:])):
        return LogLine(text, None, text[:end], is_stderr=not client)
    return LogLine(text, stamp["level"], text[stamp.end() : end])


def _echoes_request(stamp: str, context: str) -> bool:
    """nginx logs a path decoded, so a %0A in it starts a line of the client's making."""
    from urllib.parse import unquote

    return stamp in unquote(context).partition("\n")[2]


def _from_json(text: str) -> LogLine | None:
    """Angie's `format=json`: an object a line, with the system's error apart from the message."""
    try:
        entry = json.loads(text, strict=False)
    except (ValueError, RecursionError):
        # A long entry is cut short. Quotes inside strings are escaped, so this finds only the real key.
        level = re.search(r'[{,]\s*"level":\s*"(\w+)"', text)
        return LogLine(text, level[1], text) if level else None
    if not isinstance(entry.get("level"), str):
        return None
    message, error = str(entry.get("message", entry.get("msg", ""))), entry.get("error")
    if isinstance(error, dict):
        message += f" ({error.get('code')}: {error.get('message', error.get('msg'))})"
    return LogLine(text, entry["level"], message)


def parse_lines(texts: Iterable[str], *, only_notable: bool = False) -> Iterator[LogLine]:
    """With `only_notable`, lines that cannot be an error or have a kind are passed over quickly."""
    unfinished = ""
    for text in texts:
        if not only_notable or _NOTABLE.search(text):
            stamp = _STAMP.match(unfinished)
            yield parse_line(text, continues=bool(stamp and stamp["connection"] and stamp["level"] != "debug"))
        if ", client: " in text:
            unfinished = ""
        elif text[:1].isdigit():
            unfinished = text


def _raw_lines(path: str | os.PathLike[str], offset: int) -> Iterator[bytes]:
    with open(path, "rb") as file:
        file.seek(offset)
        while line := file.readline(_MAX_LINE_BYTES):
            yield line


def _decoded(line: bytes) -> str:
    return line.decode(errors="replace").rstrip("\n")


def read_lines(path: str | os.PathLike[str]) -> Iterator[str]:
    """Nothing for a file that is missing. A log can be huge, so it is never held whole."""
    return map(_decoded, _raw_lines(path, 0) if os.path.isfile(path) else ())


class LogCursor:
    """A place in a log, at first its end. The file need not exist yet, and may be rotated or emptied."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = path
        self._inode, self._offset = self._inode_and_size()

    def _inode_and_size(self) -> tuple[int, int]:
        try:
            status = os.stat(self.path)
        except OSError:
            return 0, 0
        return status.st_ino, status.st_size

    @property
    def is_readable(self) -> bool:
        """A pipe or a terminal is not: reading would take its lines from someone else."""
        return os.path.isfile(self.path) and os.access(self.path, os.R_OK)

    def _has_more(self) -> bool:
        inode, size = self._inode_and_size()
        if inode != self._inode or size < self._offset:
            self._inode, self._offset = inode, 0
        return size > self._offset

    def raw_lines(self) -> Iterator[bytes]:
        """The exact bytes of each line after the cursor, which stays where it is. Raises OSError."""
        self._has_more()
        return (line.removesuffix(b"\n") for line in _raw_lines(self.path, self._offset))

    def lines(self) -> Iterator[LogLine]:
        """The lines after the cursor, which stays where it is."""
        return parse_lines(map(_decoded, self.raw_lines() if self.is_readable else ()))

    def first(self, pattern: str = "", *, level: str | None = None) -> str | None:
        """The text of the first line whose message matches the regex."""
        found = (line for line in self.lines() if level in (None, line.level) and re.search(pattern, line.message))
        return next((line.text for line in found), None)

    def take_notable(self) -> Iterator[LogLine]:
        """Move past the finished lines, giving those that may be an error or have a kind."""
        return parse_lines(self._take(), only_notable=True)

    def _take(self) -> Iterator[str]:
        if self._has_more() and self.is_readable:
            for line in _raw_lines(self.path, self._offset):
                if not line.endswith(b"\n") and len(line) < _MAX_LINE_BYTES:
                    return
                self._offset += len(line)
                yield _decoded(line)
