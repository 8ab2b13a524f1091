"""Finds the request in one line of an access log, whatever its `log_format`."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import quote

from proberlib.errors import UsageError
from proberlib.traffic.request import Request

_URL = r"(?:https?://(?P<host>[^/\s]+))?(?P<target>/\S*)"
_REQUEST_LINE = re.compile(rf"""(?:^|["'\s=|:;,\[])(?P<method>[A-Z][A-Z_-]*) {_URL} HTTP/\d""")
# Debian's `vhost_combined` and its like begin with the host, before the client's address.
_LEADING_HOST = re.compile(r"([a-z][\w.-]*)(?::\d+)?(?: ?[|\t] ?| )[\da-f.:]{3,}[ |\t]", re.IGNORECASE)
_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "PROPFIND", "PURGE")
_LTSV_FIELD = re.compile(r"(?:^|\t)([A-Za-z][\w.-]*):([^\t]*)")
_NAMED_FIELD = re.compile(r'(?:^|[\s|])([A-Za-z][\w.-]*)=(?:"([^"]*)"|([^\s|]*))')
_ADDRESS = re.compile(r"[\d.]+|[\da-f]*:[\da-f:.]*:[\da-f.]*")
_HOST_NAME = re.compile(r"[\w.-]+\.[a-z]+", re.IGNORECASE)
_VISIBLE = "".join(map(chr, range(0x21, 0x7F)))


class _Said(NamedTuple):
    method: str
    target: str
    host: str | None = None


def request_in(line: str) -> Request | None:
    # nginx logs a quote, a control character or a byte above 127 as \xHH.
    line = re.sub(r"(?<!\\)\\x([0-9A-Fa-f]{2})", r"%\1", line)
    fields = _fields(line)
    said = _as_request_line(_first(fields, "request", "req") or "") or _by_names(fields)
    said = said or _as_request_line(line) or _by_position(line)
    if said is None:
        return None
    host = said.host or _first(fields, "vhost", "host", "http_host")
    if not host and (leading := _LEADING_HOST.match(line)):
        host = leading[1]
    try:
        return Request.checked(quote(said.target, safe=_VISIBLE, errors="replace"), said.method, host=host)
    except UsageError:
        return None


def _fields(line: str) -> dict[str, str]:
    """Of a line in JSON, in LTSV, or of `name=value` pairs. nginx writes a dash for what is empty."""
    fields: dict[str, str] = {}

    def collect(pairs: list[tuple[str, object]]) -> None:
        # An inner object is read first, so an outer name wins.
        fields.update((name, value) for name, value in pairs if isinstance(value, str))

    if line.endswith("}") and "{" in line:
        # syslog puts words of its own before the object.
        with suppress(ValueError, RecursionError):
            json.loads(line[line.index("{") :], object_pairs_hook=collect, strict=False)
    if not fields and "\t" in line:
        fields.update(_LTSV_FIELD.findall(line))
        # In LTSV, `host` is by custom the client's address.
        if _ADDRESS.fullmatch(fields.get("host", "")):
            del fields["host"]
    if not fields and not _REQUEST_LINE.search(line):
        fields.update((name, quoted or bare) for name, quoted, bare in _NAMED_FIELD.findall(line))
    return {name.lower(): value for name, value in fields.items() if value not in ("", "-")}


def _first(fields: dict[str, str], *names: str) -> str | None:
    return next((fields[name] for name in names if name in fields), None)


def _as_request_line(text: str) -> _Said | None:
    if found := _REQUEST_LINE.search(text):
        return _Said(found["method"], found["target"], found["host"])
    return None


def _by_names(fields: dict[str, str]) -> _Said | None:
    """`$request_uri` is what the client sent. `$uri` is decoded, and has lost its query."""
    method = _first(fields, "request_method", "method", "http_method", "verb") or "GET"
    query = _first(fields, "args", "query_string", "query", "uri_query")
    for name in ("request_uri", "url", "request", "uri", "path", "uri_path", "document_uri"):
        if found := re.fullmatch(_URL, fields.get(name, "").replace(" ", "%20")):
            target = re.sub(r"%(?![0-9A-Fa-f]{2})", "%25", found["target"]) if name == "uri" else found["target"]
            return _Said(method, _with_query(target, query), found["host"])
    return None


def _by_position(line: str) -> _Said | None:
    """For a format with `$request_method` and then the URI in fields of their own, and perhaps the host between."""
    words = re.findall(r'[^\s|"]+', line)
    start = next((index for index, word in enumerate(words) if word in _METHODS), len(words))
    host = None
    for index, word in enumerate(words[start + 1 : start + 4], start + 1):
        if found := re.fullmatch(_URL, word):
            query = next((after for after in words[index + 1 : index + 2] if "=" in after), None)
            return _Said(words[start], _with_query(found["target"], query), found["host"] or host)
        if _HOST_NAME.fullmatch(word):
            host = word
    return None


def _with_query(target: str, query: str | None) -> str:
    if not query or "?" in target:
        return target
    return f"{target}?{query.removeprefix('?')}"
