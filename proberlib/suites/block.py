"""A block as its Perl program left it: sections, settings and variables."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from proberlib.errors import ProberError
from proberlib.server.binary import Nginx
from proberlib.suites.stores import store_named_by
from proberlib.verdict.doubts import Doubt, DoubtKind

Value: TypeAlias = "bytes | list[Value] | dict[str, Value] | None"

# What each would need of us. Any other section that we do not read is an assertion, or a preprocessor's own.
_UNSUPPORTED = {
    **dict.fromkeys(["dgram_server_config", "gen_dgram_request"], "a UDP client"),
    **dict.fromkeys(["http3", "curl_options", "curl_protocol"], "curl"),
}
_VARIABLE = re.compile(rb"\$(TEST_NGINX_[A-Z0-9_]+)")
_RANDOM_PORT = re.compile(r"TEST_NGINX_RAND_PORT_([0-9]{1,2})")
# The ports just above the server's own are those of the stream servers and of the stores.
_FIRST_RANDOM_PORT = 8
_MAX_PORT = 65400


class Skip(ProberError):
    """Why a block cannot be hunted."""

    def __init__(self, reason: str, kind: DoubtKind = DoubtKind.UNSUPPORTED) -> None:
        super().__init__(reason)
        self.doubt = Doubt(kind, reason)


@dataclass(frozen=True)
class Block:
    sections: Mapping[str, Value]
    errors: Mapping[str, str]
    """For each section whose filter failed, what Perl said."""
    settings: Mapping[str, Value]
    """What the program has set, by the name of the function that sets it."""
    environment: Mapping[str, str]
    line: int
    earlier_lines: Sequence[int] = ()
    """A block with no `config` goes to the server that these blocks have had. The first of them gave the conf."""

    @property
    def port(self) -> int:
        """The program may have chosen another than ours."""
        text = self.environment.get("TEST_NGINX_SERVER_PORT", "")
        if not (re.fullmatch("[0-9]{1,5}", text) and 0 < int(text) < _MAX_PORT):
            raise Skip(f"its program sets the server's port to {text[:40]!r}")
        return int(text)

    @property
    def speaks_http2(self) -> bool:
        if any(map(self.has, ("no_http2", "raw_request", "pipelined_requests"))):
            return False
        return self.has("http2") or self.environment.get("TEST_NGINX_USE_HTTP2", "") not in ("", "0")

    def has(self, name: str) -> bool:
        return name in self.sections or name in self.errors

    def value(self, name: str) -> Value:
        if name in self.errors:
            raise Skip(f"the Perl of its section `{name}` failed: {self.errors[name]}", DoubtKind.BROKEN)
        return self.sections.get(name)

    def values(self, name: str) -> list[Value]:
        """A section that is no array counts as an array of one."""
        value = self.value(name)
        if value is None:
            return []
        return value if isinstance(value, list) else [value]

    def for_request(self, name: str, index: int) -> Value:
        """An array has a value for each request. Any other value serves them all."""
        value = self.value(name)
        if isinstance(value, list):
            return value[index] if index < len(value) else None
        return value

    def text(self, name: str) -> bytes:
        """With its variables filled in. Empty if there is no such section."""
        return self.expanded(self.value(name) or b"", name)

    def expanded(self, value: Value, section: str) -> bytes:
        if not isinstance(value, bytes):
            raise Skip(f"its section `{section}` holds something other than text")
        return _VARIABLE.sub(lambda match: os.fsencode(self._variable(match[1].decode())), value)

    def _variable(self, name: str) -> str:
        if name in self.environment:
            return self.environment[name]
        if random := _RANDOM_PORT.fullmatch(name):
            return str(self.port + _FIRST_RANDOM_PORT + int(random[1]))
        if store := store_named_by(name):
            return str(store.usual_port)
        raise Skip(f"it needs the variable {name}, which is not set")

    def setting(self, name: str) -> bytes:
        """A section of the same name goes before what the program has set."""
        return self.expanded(self.value(name) or self.settings.get(name) or b"", name).strip()

    def number(self, name: str) -> float:
        return as_number(self.setting(name), name)

    def require_huntable(self, nginx: Nginx) -> None:
        """Raises Skip."""
        if self.has("no_check_leak"):
            raise Skip("it is marked no_check_leak", DoubtKind.SKIPPED)
        for name in ("must_die", "reload_fails"):
            if self.has(name):
                raise Skip(f"it is marked {name}, so there is no server to hunt in", DoubtKind.SKIPPED)
        if self.has("todo"):
            raise Skip("it is marked todo", DoubtKind.SKIPPED)
        for name in filter(self.has, ("skip_nginx", "skip_nginx2", "todo_nginx")):
            # A count of assertions may come before the condition, and a reason after it.
            condition = re.sub(r"^\s*[0-9]+\s*:", "", os.fsdecode(self.text(name))).partition(":")[0].strip()
            if _holds(condition, nginx):
                raise Skip(f"it is not for nginx {condition}", DoubtKind.SKIPPED)
        for name, need in _UNSUPPORTED.items():
            if self.has(name):
                raise Skip(f"the section `{name}` is not supported: it needs {need}")


def as_number(value: Value, section: str) -> float:
    """A count, or seconds, which may end in `s` or `ms`. Nothing is 0."""
    text = os.fsdecode(value).strip() if isinstance(value, bytes) else str(value or "")
    try:
        number = float(text.removesuffix("ms").removesuffix("s") or 0) / (1000 if text.endswith("ms") else 1)
    except ValueError:
        number = math.nan
    if not 0 <= number < 1e9:
        raise Skip(f"its `{section}` is {text[:40]!r}, which is not a number from 0 up")
    return number


def _holds(condition: str, nginx: Nginx) -> bool:
    """`< 1.2.3`, or two such joined by `and` or `or`."""
    terms = re.findall(r"([<>]=?)\s*([0-9][0-9.]*)", condition)
    if not terms:
        raise Skip(f"its `skip_nginx` should look like `2: < 1.2.3`, but ends in {condition[:40]!r}")
    results = [_compares(nginx, sign, bound) for sign, bound in terms]
    return any(results) if "or" in condition else all(results)


def _compares(nginx: Nginx, sign: str, bound: str) -> bool:
    major, minor, patch = [*map(int, re.findall("[0-9]{1,9}", bound)), 0, 0][:3]
    if sign in (">", "<="):
        patch += 1
    is_newer = nginx.is_at_least(major, minor, patch)
    return is_newer if sign.startswith(">") else not is_newer


def is_function(value: Value) -> bool:
    return isinstance(value, dict) and "function" in value


def pattern_in(value: Value) -> bytes | None:
    """That of a `qr//`."""
    if isinstance(value, dict) and isinstance(pattern := value.get("pattern"), bytes):
        return pattern
    return None
