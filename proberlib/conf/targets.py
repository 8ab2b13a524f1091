"""What a `*_pass` directive names, and in which protocol."""

from __future__ import annotations

import re
from typing import NamedTuple

from proberlib.conf.syntax import variables_in
from proberlib.conf.tree import Directive

_SPOKEN = {
    **{f"{name}_pass": name for name in ("fastcgi", "scgi", "uwsgi", "memcached", "redis")},
    "proxy_pass": "http",
    "grpc_pass": "http",
    "memc_pass": "memcached",
    "redis2_pass": "redis",
}
# After one of these, what follows in a URL is no longer part of its host.
_HOST_END = re.compile(r"[/?]|\$\{?(?:request_uri|uri|document_uri|is_args)\b")


class PassTarget(NamedTuple):
    scheme: str
    """With its slashes."""
    host: str
    """With its port."""
    uri: str


def is_pass(directive: Directive) -> bool:
    """Some modules' `*_pass` names a location, or is a switch."""
    is_target = directive.first not in ("", "on", "off") and not directive.first.startswith(("/", "@"))
    return directive.name.endswith("_pass") and is_target


def protocol_of(directive: Directive) -> str | None:
    """What a `*_pass` speaks, or None if no fake upstream does."""
    if directive.context[:1] == ("stream",):
        return "echo"
    return _SPOKEN.get(directive.name)


def split_target(written: str) -> PassTarget:
    before, slashes, after = written.partition("://")
    scheme, rest = "", written
    if slashes and "/" not in before:
        scheme, rest = before + slashes, after
    if rest.lower().startswith("unix:"):
        path, _, uri = rest[5:].partition(":")
        return PassTarget(scheme, f"unix:{path}", uri)
    if end := _HOST_END.search(rest, 1):
        return PassTarget(scheme, rest[: end.start()], rest[end.start() :])
    return PassTarget(scheme, rest, "")


class Mentions:
    """Which names and numbers the conf may put into a target that has variables. Code may compute any other."""

    def __init__(self, section: Directive) -> None:
        self._in_tables: dict[str, list[str]] = {}
        for table in section.children("map", "geo", "split_clients"):
            values = [line.arguments[-1] for line in table.children() if line.arguments]
            self._in_tables.setdefault(table.arguments[-1].lstrip("$"), []).extend(values)

    def of(self, directive: Directive) -> str:
        """Its target and the values of the variables in it, in lower case and with a line for each."""
        texts = [directive.first]
        values = {name: list(found) for name, found in self._in_tables.items()}
        server = next((block for block in directive.outwards() if block.name == "server"), directive)
        for other in server.walk():
            if other.name.startswith("set") and other.first.startswith("$"):
                values.setdefault(other.first[1:], []).extend([*other.arguments[1:], other.script or ""])
            elif other.script and other.parent in list(directive.outwards()):
                texts.append(other.script)
        pending = variables_in(directive.first)
        while pending:
            for text in values.pop(pending.pop(), ()):
                texts.append(text)
                pending += variables_in(text)
        return "\n".join(texts).lower()


def is_mentioned(word: str, mentions: str) -> bool:
    return word in mentions and bool(re.search(rf"(?<![\w.$-]){re.escape(word)}(?![\w.-])", mentions))
