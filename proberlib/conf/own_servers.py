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
        self._leads_to: dict[Directive, set[Directive]] = {}
        """For each pass that is followed, the passes that its requests may meet next."""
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

    def follow(self, passes: Sequence[Directive], listener: Listener) -> bool:
        """Note that these passes lead to the listener, unless a request could then come back to one of them."""
        leads_to = dict(self._leads_to)
        for directive in passes:
            leads_to[directive] = {*leads_to.get(directive, ()), *self._next_passes(directive, listener)}
        if any(_comes_back(directive, leads_to) for directive in passes):
            return False
        self._leads_to = leads_to
        return True

    def _next_passes(self, directive: Directive, listener: Listener) -> Iterator[Directive]:
        start = _start_of_uri(directive)
        for server in _servers_behind(listener, _host_sent_by(directive)):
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


def _comes_back(start: Directive, leads_to: dict[Directive, set[Directive]]) -> bool:
    met: set[Directive] = set()
    pending = [start]
    while pending:
        for following in leads_to.get(pending.pop(), set()) - met:
            met.add(following)
            pending.append(following)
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


def _servers_behind(listener: Listener, host: str | None) -> list[Directive]:
    if host is None or listener.section != "http":
        return listener.servers
    if named := [server for server in listener.servers if host in names_of(server)]:
        return named
    with_patterns = [server for server in listener.servers if any(map(_is_pattern, names_of(server)))]
    return [listener.default_server, *with_patterns]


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
