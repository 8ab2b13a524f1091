"""A backend script: the protocol, what the store holds, and the faults."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from proberlib.errors import UsageError
from proberlib.syntax import as_text, first_word, integer, lines, one_of, quoted, unescape, words
from proberlib.text import read_up_to
from proberlib.upstream.canned import Canned

WEB_PROTOCOLS = ("http", "fastcgi", "scgi", "uwsgi")
PROTOCOLS = (*WEB_PROTOCOLS, "memcached", "redis", "echo")
MAX_SCRIPT_BYTES = 16 << 20
IDLE_MS = 50
PLAIN_VALUE = b"ok\n"

# The directives that only some protocols can act on.
_ONLY_FOR = {
    **dict.fromkeys(("seed", "default"), (*WEB_PROTOCOLS, "memcached", "redis")),
    **dict.fromkeys(("status", "header"), WEB_PROTOCOLS),
    **dict.fromkeys(("chunked", "trailer", "interim"), ("http",)),
}
# For each action, the parameters that it needs and those that it may have.
_ACTIONS = {
    "rst": ((), ()),
    "accept_close": ((), ()),
    "stall": ((), ()),
    "truncate": (("after",), ("then",)),
    "lie_bytes": (("delta",), ("then",)),
    "drip": (("bytes", "ms"), ("then",)),
    "close_after": (("ms",), ()),
    "raw": (("data",), ("then",)),
    "cursor_never_zero": ((), ()),
}
_MOST = 2**31 - 1
_RANGES = {"after": (0, _MOST), "delta": (-_MOST, _MOST), "bytes": (1, _MOST), "ms": (0, _MOST)}
_HEADER = re.compile(rb"([\w!#$%&'*+.^`|~-]+):[ \t]*([^\0\r\n\v\f]*)")


@dataclass(frozen=True)
class Fault:
    on: str
    """A command's name, `*` for any command, `connect` or `idle`."""
    nth: int | None
    """Which occurrence of the trigger gets the fault, counting from 1. None means all of them."""
    action: str
    after: int | str = 0
    """A number of bytes, or `half-head` or `half-body`."""
    delta: int = 0
    piece_bytes: int = 0
    ms: int = 0
    data: bytes = b""
    """For `raw`, the whole reply. For `truncate`, what takes the place of the rest."""
    then: str | None = None
    """What follows the spoiled reply: `reset`, `close` or `stall`."""
    pieces: int = 0
    """In place of `piece_bytes`, for a reply whose size is not known."""
    among: range = range(1, sys.maxsize)
    """With `nth` at None, only these occurrences get the fault."""


@dataclass
class Script:
    proto: str = ""
    seeds: dict[bytes, bytes] = field(default_factory=dict)
    default: bytes | None = None
    faults: list[Fault] = field(default_factory=list)
    status: int = 200
    headers: list[tuple[bytes, bytes]] = field(default_factory=list)
    chunked: bool = False
    chunk_bytes: int = 0
    """If set, a chunked body is split into chunks of this size. Only a hunt sets it."""
    trailers: list[tuple[bytes, bytes]] = field(default_factory=list)
    interim: list[int] = field(default_factory=list)
    idle_ms: int = IDLE_MS
    """The least time for which a connection must be quiet to count as idle."""
    computes: bool = False
    """Whether commands such as `incr` act on the store, as a suite expects. If not, each gets a fixed reply."""
    canned: Canned | None = None
    """For the protocol `canned`, which only a suite's mock server speaks."""


def plain_script(proto: str) -> Script:
    """One that has a value for every key, so that any request that nginx passes on succeeds."""
    return Script(one_of(proto, PROTOCOLS, "protocol"), default=PLAIN_VALUE)


def script_named(name: str) -> Script:
    """What --backend takes: a protocol, or the path of a script."""
    if name in PROTOCOLS:
        return plain_script(name)
    if not os.path.exists(name):
        raise UsageError(f"the backend {name!r} is neither a file nor one of {', '.join(PROTOCOLS)}")
    return load_script(Path(name))


def load_script(path: Path) -> Script:
    return parse_script(read_up_to(path, MAX_SCRIPT_BYTES), str(path))


def parse_script(data: bytes, origin: str) -> Script:
    """Raises UsageError, which names the line. Nothing is skipped, since a dropped fault would test nothing."""
    script = Script()
    first_lines: dict[str, int] = {}
    triggers: dict[tuple[str, int | None], int] = {}
    for number, line in lines(data, origin):
        directive, argument = first_word(line)
        try:
            if directive == "fault":
                script.faults.append(fault := _fault(argument))
                if (earlier := triggers.setdefault((fault.on, fault.nth), number)) != number:
                    raise UsageError(f"this fault would never happen: the one on line {earlier} has the same on=")
            elif directive:
                _apply(script, one_of(directive, ("proto", "fault", *_ONLY_FOR), "directive"), argument)
        except UsageError as error:
            raise UsageError(f"{origin}:{number}: {error}") from None
        first_lines.setdefault(directive, number)
    if not script.proto:
        raise UsageError(f"{origin}: a proto line is missing; the protocols are {', '.join(PROTOCOLS)}")
    for directive, number in first_lines.items():
        if script.proto not in _ONLY_FOR.get(directive, PROTOCOLS):
            raise UsageError(f"{origin}:{number}: {directive} means nothing to proto {script.proto}")
    return script


def _apply(script: Script, directive: str, argument: bytes) -> None:
    match directive:
        case "proto":
            if script.proto:
                raise UsageError("a script has one proto line")
            script.proto = one_of(as_text(*words(_uncommented(argument), 1, 1)), PROTOCOLS, "protocol")
        case "seed":
            key, value = _split(argument)
            script.seeds[unescape(key)] = _value(value)
        case "default":
            script.default = _value(argument)
        case "status":
            script.status = integer(words(_uncommented(argument), 1, 1)[0], 200, 599)
        case "interim":
            script.interim.append(integer(words(_uncommented(argument), 1, 1)[0], 100, 199))
            if script.interim[-1] == 101:
                raise UsageError("101 is no interim reply; a WebSocket handshake gets it without being told")
        case "chunked":
            words(_uncommented(argument), 0, 0)
            script.chunked = True
        case "header":
            script.headers.append(_header(argument))
        case "trailer":
            script.trailers.append(_header(argument))
            script.chunked = True


def _split(text: bytes) -> list[bytes]:
    """The first word and the rest, either of which may be empty."""
    return [*text.split(None, 1), b"", b""][:2]


def _uncommented(argument: bytes) -> bytes:
    return re.split(rb"(?:^|\s)#", argument, maxsplit=1)[0]


def _value(text: bytes) -> bytes:
    if not text:
        raise UsageError('the value is missing; write "" for an empty one')
    return b"" if text.rstrip() == b'""' else unescape(text)


def _header(argument: bytes) -> tuple[bytes, bytes]:
    if not (match := _HEADER.fullmatch(unescape(argument).rstrip(b" \t"))):
        raise UsageError(f"{quoted(argument)} is not NAME: VALUE; action=raw sends a malformed reply")
    if match[1].lower() in (b"content-length", b"transfer-encoding"):
        raise UsageError(f"the server sets {as_text(match[1])} itself; see chunked and action=lie_bytes")
    return match[1], match[2]


def _fault(argument: bytes) -> Fault:
    given = _parameters(argument)
    _require(given, ("on", "action"), "a fault")
    on, nth = _trigger(given.pop("on"))
    action = one_of(as_text(given.pop("action")), _ACTIONS, "action")
    needed, optional = _ACTIONS[action]
    if on == "idle":
        given.setdefault("ms", b"0")
    _require(given, needed, action)
    for name in given:
        if name not in (*needed, *optional) and (on, name) != ("idle", "ms"):
            raise UsageError(f"{action} takes no {name}=")

    def number(name: str) -> int:
        return integer(given[name], *_RANGES[name]) if name in given else 0

    after: int | str = as_text(given.get("after", b""))
    if after not in ("half-head", "half-body"):
        after = number("after")
    then = None
    if "then" in given:
        then = one_of(as_text(given["then"]), ("reset", "close", "stall"), "ending")
    data = unescape(given.get("data", b""))
    return Fault(on, nth, action, after, number("delta"), number("bytes"), number("ms"), data, then)


def _parameters(argument: bytes) -> dict[str, bytes]:
    given: dict[str, bytes] = {}
    while argument and not argument.startswith(b"#"):
        if argument.startswith(b"data="):
            # Its value runs to the end of the line, blanks included.
            word, argument = argument, b""
        else:
            word, argument = _split(argument)
        key, equals, value = word.partition(b"=")
        if not equals:
            raise UsageError(f"{quoted(word)} is not KEY=VALUE")
        if one_of(name := as_text(key), ("on", "action", "data", "then", *_RANGES), "parameter") in given:
            raise UsageError(f"{name}= is given twice")
        given[name] = value
    return given


def _require(given: Collection[str], needed: Collection[str], subject: str) -> None:
    if missing := [f"{name}=" for name in needed if name not in given]:
        raise UsageError(f"{subject} needs {' and '.join(missing)}")


def _trigger(text: bytes) -> tuple[str, int | None]:
    if text in (b"idle", b"idle:*"):
        return "idle", None
    name, _, nth = text.lower().partition(b":")
    if name == b"idle" or not (nth and re.fullmatch(rb"\*|[\w.-]+", name)):
        raise UsageError(f"on= takes COMMAND:N, COMMAND:*, connect:N or idle, not {quoted(text)}")
    if nth == b"*":
        return as_text(name), None
    return as_text(name), integer(nth, 1, _MOST)
