"""Finds the passes that lead to another server of the same conf, whose listener has moved.

An address leads to one of the conf's listeners if it has that listener's port, and its host is the one that the
listener names, loopback, or the name of one of its servers. That is only a guess: in a container, the same address may
mean another program. A wrong guess could send a request round in a circle until nginx has no connection left, so a pass
that might close a circle is not followed.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from proberlib.conf.listeners import Listener, listeners, split_address
from proberlib.conf.routes import is_regex, names_of, pattern_of
from proberlib.conf.targets import is_pass, split_target
from proberlib.conf.tree import Conf, Directive

_LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "[::1]", "0.0.0.0")
_SAME_HOST = {"127.0.0.1": ["localhost"], "[::1]": ["localhost"], "localhost": ["127.0.0.1", "[::1]"]}

_Graph = dict[Directive, frozenset[Directive]]
"""For each pass that is followed, the passes that its requests may meet next."""


class _Written(NamedTuple):
    """A listener's address before it was moved."""

    host: str
    port: int | None
    listener: Listener


class OwnServers:
    def __init__(self, conf: Conf) -> None:
        self.addresses: dict[str, Listener] = {}
        """Each way to write the old address of a listener, as `host:port` or `unix:PATH`, in lower case."""
        self._written = list(_written_addresses(conf))
        self._passes_in: dict[Directive, list[tuple[Directive, Directive | None]]] = {}
        """Those of a server, each with its `_location_of`."""
        self._leads_to: _Graph = {}
        self._next: dict[tuple[Listener, str | None, str], frozenset[Directive]] = {}
        """The passes that a request may meet, by its listener, its host and the start of its URI."""
        self._named: dict[tuple[str, Listener], list[Directive]] = {}
        self._with_patterns: dict[Listener, list[Directive]] = {}
        for _, _, listener in self._written:
            for server in listener.servers:
                for name in dict.fromkeys(names_of(server)):
                    self._named.setdefault((name, listener), []).append(server)
            self._with_patterns[listener] = [one for one in listener.servers if any(map(_is_pattern, names_of(one)))]
        # As in the kernel, a listener on one address wins over a listener on all.
        for host, port, listener in self._written:
            self._add([host], port, listener)
        for host, port, listener in self._written:
            self._add(_SAME_HOST.get(host, ()), port, listener)
        for host, port, listener in self._written:
            if host in ("", "[::]"):
                self._add(_LOOPBACK_HOSTS, port, listener)
        for _, port, listener in self._written:
            if port:
                self._add([name for server in listener.servers for name in names_of(server)], port, listener)

    def _add(self, hosts: Sequence[str], port: int | None, listener: Listener) -> None:
        for host in filter(None, hosts):
            self.addresses.setdefault(f"{host}:{port}" if port else host, listener)

    def at(self, address: str, default_port: int = 80) -> Listener | None:
        address = address.lower()
        return self.addresses.get(address) or self.addresses.get(f"{address}:{default_port}")

    def on_all_addresses(self, port: int | None) -> Listener | None:
        """Stream's `pass` makes no connection, so for it such a listener has every host."""
        return next((one.listener for one in self._written if one.host in ("", "[::]") and one.port == port), None)

    def servers_named(self, host: str, listener: Listener) -> list[Directive]:
        return self._named.get((host, listener), [])

    def follow(self, passes: Sequence[Directive], listener: Listener) -> bool:
        """Note that these passes lead to the listener, unless a request could then come back to one of them."""
        before = {directive: self._leads_to.get(directive, frozenset()) for directive in passes}
        for directive, earlier in before.items():
            way = listener, _host_sent_by(directive), _start_of_uri(directive)
            if way not in self._next:
                self._next[way] = frozenset(self._next_passes(*way))
            self._leads_to[directive] = earlier | self._next[way] if earlier else self._next[way]
        if any(_comes_back(directive, self._leads_to) for directive in passes):
            self._leads_to.update(before)
            return False
        return True

    def _servers_behind(self, listener: Listener, host: str | None) -> list[Directive]:
        if host is None or listener.section != "http":
            return listener.servers
        return self.servers_named(host, listener) or [listener.default_server, *self._with_patterns[listener]]

    def _next_passes(self, listener: Listener, host: str | None, start: str) -> Iterator[Directive]:
        for server in self._servers_behind(listener, host):
            if server not in self._passes_in:
                passes = [one for one in server.walk() if is_pass(one) or one.name == "pass"]
                self._passes_in[server] = [(one, _location_of(one)) for one in passes]
            yield from (one for one, location in self._passes_in[server] if _may_land(start, location))


def _written_addresses(conf: Conf) -> Iterator[_Written]:
    for listener in listeners(conf):
        listen = listener.directives[0]
        if listener.is_udp or not listener.port:
            continue
        # A `listen` of ours stands for port 80, unless its server had only quic.
        if listen.span is None and any(one.span for one in listener.servers[0].children("listen", removed=True)):
            continue
        host, port = split_address(listen.written[1] if listen.span else "80")
        if ":" in host and port:
            host = f"[{host}]"
        yield _Written(host.lower(), port, listener)


def _comes_back(start: Directive, leads_to: _Graph) -> bool:
    met: set[Directive] = set()
    pending = [start]
    while pending:
        # A pass that is not followed leads no further.
        following = (leads_to.keys() & leads_to[pending.pop()]) - met
        met |= following
        pending += following
    return start in met


def _host_sent_by(directive: Directive) -> str | None:
    """Without its port. None if it depends on the request."""
    host = split_target(directive.written[1]).host
    last = directive.effective(directive.name.replace("_pass", "_set_header"))
    if last and last.parent:
        for header in last.parent.children(last.name):
            if header.first.lower() == "host" and header.arguments[-1] != "$proxy_host":
                host = header.arguments[-1]
    if "$" in host or directive.context[0] == "stream":
        return None
    return host.partition(":")[0].lower()


def _is_pattern(name: str) -> bool:
    return "*" in name or name.startswith(("~", ".", "$"))


def _location_of(directive: Directive) -> Directive | None:
    """None unless it stands in one that is chosen by a prefix or a whole path."""
    location = next((block for block in directive.outwards() if block.name == "location"), None)
    if location is None or is_regex(location) or location.first.startswith("@"):
        return None
    return location


def _start_of_uri(directive: Directive) -> str:
    """What every URI that it sends is known to begin with."""
    target, location = split_target(directive.written[1]), _location_of(directive)
    if "$" in target.scheme + target.host or (location and any(location.walk("rewrite"))):
        return ""
    if target.uri:
        return target.uri.partition("$")[0].partition("?")[0]
    return pattern_of(location)[1] if location else ""


def _may_land(start: str, location: Directive | None) -> bool:
    if location is None or location.parent is None:
        return True
    prefix = pattern_of(location)[1]
    if prefix.startswith(start):
        return True
    if not start.startswith(prefix):
        return False
    for rival in location.parent.children("location"):
        modifier, pattern = pattern_of(rival)
        if modifier in ("", "^~") and start.startswith(pattern) and len(pattern) > len(prefix):
            return False
    return True
