"""Points everything that a conf would connect to at stand-ins on loopback, or at the conf's own servers.

A request must still run all the code that it runs in production. So a pass that names an upstream block keeps its
name, and only the block's servers move. Where a variable holds the host, only nginx can know what it names. Such a
target goes through a `map` of ours, which keeps the name of an upstream block, gives the new address of one of the
conf's own servers, and turns anything else into the stand-in.
"""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from proberlib.conf.listeners import LOOPBACK, Listener, split_address
from proberlib.conf.own_servers import OwnServers
from proberlib.conf.targets import Mentions, Names, is_mentioned, is_pass, protocol_of, split_target
from proberlib.conf.tree import Conf, Directive

StandIn = Callable[[str], int]
"""The port of a server that speaks this protocol. "udp" answers DNS and drops all else."""

_WHY = "upstreams, resolvers and syslog pointed at the fake upstream"
_WHY_OWN = "passes to the conf's own servers pointed at their new ports"
_WHY_MAPPED = "targets in variables sorted by a map of ours"
_TURNED_OFF = ("ssl_stapling", "ssl_ocsp", "proxy_ssl_verify", "uwsgi_ssl_verify", "grpc_ssl_verify", "quic_bpf")
_SCHEME, _URI = r"(?:[a-z]+://)?", r"(?:[/?].*)?"

_MapLine = tuple[str, str]


def redirect(conf: Conf, stand_in: StandIn, *, follows: bool = True) -> None:
    """Call this once the listeners have moved. Unless it `follows`, the conf's own servers get stand-ins too."""
    own = OwnServers(conf)
    stream_carries = "echo"
    for http in conf.children("http"):
        section = _Section(http, stand_in, own if follows else None, "http")
        section.redirect()
        if section.leads_into_stream:
            # An echo would be no answer to a request that comes through the stream.
            stream_carries = "http"
    for stream in conf.children("stream"):
        for directive in list(stream.walk("pass")):
            _hand_over(directive, stream, own)
        _Section(stream, stand_in, own if follows else None, stream_carries).redirect()
    for directive in list(conf.walk()):
        if directive.name == "resolver":
            options = [word for word in directive.arguments if "=" in word]
            directive.replace(f"{LOOPBACK}:{stand_in('udp')}", *options, why=_WHY)
        elif directive.name.endswith("_log") and directive.first.startswith("syslog:"):
            options = [option for option in directive.first[7:].split(",") if not option.startswith("server=")]
            target = ",".join([f"syslog:server={LOOPBACK}:{stand_in('udp')}", *options])
            directive.replace(target, *directive.arguments[1:], why=_WHY)
        elif directive.name == "auth_http":
            directive.replace(f"{LOOPBACK}:{stand_in('http')}", why=_WHY)
        elif directive.name in _TURNED_OFF and directive.first.lower() != "off":
            directive.replace("off", why=_WHY)
        elif directive.name.endswith("_bind") or (directive.name == "set_real_ip_from" and _is_name(directive.first)):
            directive.remove(why=_WHY)


def passes_to_itself(conf: Conf) -> bool:
    """Whether `redirect` has left it so that a request can go from one of its servers to another."""
    return _WHY_OWN in conf.changes()


def _hand_over(directive: Directive, stream: Directive, own: OwnServers) -> None:
    """Stream's `pass` can only name a listener of this nginx, and nginx itself ends a circle of them."""
    if "$" in directive.first:
        lines = [_line_for(address, listener) for address, listener in own.addresses.items()]
        variable = _add_map(stream, directive.first, lines, f"{LOOPBACK}:1")
        directive.replace(variable, why=_WHY_OWN)
        return
    listener = own.at(directive.first) or own.on_all_addresses(split_address(directive.first)[1])
    if listener and directive.arguments:
        directive.replace(_address_of(listener), why=_WHY_OWN)


class _Section:
    """The passes and upstream blocks of `http` or of `stream`. `usual` is the protocol of its `proxy_pass`."""

    def __init__(self, section: Directive, stand_in: StandIn, own: OwnServers | None, usual: str) -> None:
        self.leads_into_stream = False
        self._section = section
        self._stand_in = stand_in
        self._own = own
        self._usual = usual
        self._upstreams = {upstream.first.lower(): upstream for upstream in section.children("upstream")}
        self._passes = [directive for directive in section.walk() if is_pass(directive)]
        mentions = Mentions(section)
        self._mentions = {directive: mentions.of(directive) for directive in self._passes if _varies(directive)}
        """For each pass whose host is in a variable."""
        self._users = self._find_users()
        self._addresses = Names(own.addresses if own else ())
        self._upstreams_by_protocol: dict[str, list[str]] = {}
        for name in self._upstreams:
            self._upstreams_by_protocol.setdefault(self._protocol_of_upstream(name), []).append(name)
        self._variables: dict[tuple[object, ...], str] = {}
        self._named_after_hosts: dict[str, Listener] = {}

    def _find_users(self) -> dict[str, list[Directive]]:
        """For each upstream block, the passes that may name it. The first one says what its servers speak."""
        users: dict[str, list[Directive]] = {name: [] for name in self._upstreams}
        for directive in self._passes:
            name = split_target(directive.first).host.lower()
            if name in users and directive not in self._mentions:
                users[name].append(directive)
        names = Names(users)
        for directive, texts in self._mentions.items():
            for name in names.candidates_in(texts):
                if is_mentioned(name, texts):
                    users[name].append(directive)
        varying = sorted(self._mentions, key=lambda directive: directive.name != "proxy_pass")
        return {name: found or varying for name, found in users.items()}

    def _protocol(self, directive: Directive) -> str:
        if self._section.name == "stream":
            return self._usual
        return protocol_of(directive) or self._usual

    def _protocol_of_upstream(self, name: str) -> str:
        return next(map(self._protocol, self._users[name]), self._usual)

    def redirect(self) -> None:
        for name, upstream in self._upstreams.items():
            self._move_servers(upstream, self._users[name], self._protocol_of_upstream(name))
        for directive in self._passes:
            if directive in self._mentions:
                self._sort_at_run_time(directive)
            else:
                self._point(directive)

    def _move_servers(self, upstream: Directive, users: Sequence[Directive], protocol: str) -> None:
        for server in upstream.children("server"):
            options = [word for word in server.arguments[1:] if word.partition("=")[0] not in ("resolve", "service")]
            if listener := self._follow(users, server.first):
                server.replace(_address_of(listener), *options, why=_WHY_OWN)
            else:
                server.replace(self._fake(protocol), *options, why=_WHY)
        # The file lists servers too.
        for state in upstream.children("state"):
            state.remove(why=_WHY)
            upstream.add("server", self._fake(protocol), why=_WHY)
        if not any(server.why == _WHY_OWN for server in upstream.children("server")):
            for balancer in upstream.children("balancer_by_lua_block"):
                self._overrule(balancer, protocol)

    def _overrule(self, balancer: Directive, protocol: str) -> None:
        """The peer that its code chooses cannot be reached from here. The last choice counts, so we add one."""
        code = balancer.script or ""
        # The fake upstream must not pass for a server of the conf. Such a request fails, and the report shows it.
        if self._own and any(_spells_out(address, code) for address in self._addresses.candidates_in(code)):
            return
        choice = f'require("ngx.balancer").set_current_peer("{LOOPBACK}", {self._stand_in(protocol)})'
        balancer.replace_script(f" do {code} end {choice} ", why=_WHY)

    def _point(self, directive: Directive) -> None:
        scheme, host, uri = split_target(directive.first)
        protocol, options = self._protocol(directive), directive.arguments[1:]
        if host.lower() in self._upstreams:
            if self._protocol_of_upstream(host.lower()) == protocol:
                return
        elif listener := self._follow([directive], host, 443 if scheme.lower() == "https://" else 80):
            directive.replace(f"{scheme}{self._host_for(listener, host)}{uri}", *options, why=_WHY_OWN)
            return
        directive.replace(f"{scheme}{self._fake(protocol)}{uri}", *options, why=_WHY)

    def _follow(self, passes: Sequence[Directive], address: str, default_port: int = 80) -> Listener | None:
        """The conf's own listener at that address, if these passes can go on using it."""
        listener = self._own and self._own.at(address, default_port)
        if not (self._own and listener and passes):
            return None
        if self._section.name == "http" and (protocol_of(passes[0]) != "http" or listener.section == "mail"):
            return None
        if not self._own.follow(passes, listener):
            return None
        if listener.section == "stream":
            self.leads_into_stream = True
        return listener

    def _host_for(self, listener: Listener, written: str) -> str:
        """nginx sends a target's host as the Host. If that chooses a server, an upstream block keeps the name."""
        name = written.partition(":")[0].lower()
        chooses = name != LOOPBACK and self._own is not None and bool(self._own.servers_named(name, listener))
        if chooses and name not in self._upstreams and name not in self._named_after_hosts:
            self._named_after_hosts[name] = listener
            upstream = self._section.add("upstream", name, why=_WHY_OWN, block=True)
            upstream.add("server", _address_of(listener), why=_WHY_OWN)
        if self._named_after_hosts.get(name) is listener:
            return name
        return _address_of(listener)

    def _sort_at_run_time(self, directive: Directive) -> None:
        protocol, options = self._protocol(directive), directive.arguments[1:]
        otherwise = self._fake(protocol)
        if directive.name == "proxy_pass" and self._section.name == "http":
            # Nobody can say where such a host ends, so the request keeps its own URI.
            scheme = "https://" if directive.first.startswith("https://") else "http://"
            otherwise = f"{scheme}{otherwise}$request_uri"
        names = self._upstreams_by_protocol.get(protocol, [])
        moved = list(self._lines_for_own_servers(directive))
        if not (names or moved):
            directive.replace(otherwise, *options, why=_WHY)
            return
        key = directive.first, otherwise, *moved
        if key not in self._variables:
            kept = [(rf"~*^({_SCHEME}{re.escape(name)}{_URI})$", "$1") for name in names]
            self._variables[key] = _add_map(self._section, directive.first, [*kept, *moved], otherwise)
        directive.replace(self._variables[key], *options, why=_WHY_OWN if moved else _WHY)

    def _lines_for_own_servers(self, directive: Directive) -> Iterator[_MapLine]:
        if self._own is None:
            return
        mentions = self._mentions[directive]
        for address in self._addresses.candidates_in(mentions):
            if _spells_out(address, mentions) and (listener := self._follow([directive], address)):
                yield _line_for(address, listener)

    def _fake(self, protocol: str) -> str:
        return f"{LOOPBACK}:{self._stand_in(protocol)}"


def _varies(directive: Directive) -> bool:
    scheme, host, _ = split_target(directive.first)
    return "$" in scheme + host


def _spells_out(address: str, text: str) -> bool:
    """Whether both its host and its port are somewhere in the text. A URL need not name port 80."""
    host, _, port = address.rpartition(":")
    has_port = is_mentioned(port, text) or (port == "80" and f"//{host}" in text)
    return has_port and is_mentioned(host, text)


def _address_of(listener: Listener) -> str:
    return f"{listener.address}:{listener.port}"


def _line_for(address: str, listener: Listener) -> _MapLine:
    old = re.escape(address)
    if address.startswith("unix:"):
        old += ":?"
    elif address.endswith(":80"):
        old = f"{old.removesuffix(':80')}(?::80)?"
    # To nginx, the number of a capture has only one digit.
    return rf"~*^({_SCHEME}){old}({_URI})$", f"$1{_address_of(listener)}$2"


def _add_map(section: Directive, target: str, lines: Sequence[_MapLine], otherwise: str) -> str:
    """Return its variable."""
    variable = f"$proberlib_target_{len(section.children('map'))}"
    table = section.add("map", target, variable, why=_WHY_MAPPED, block=True)
    # One request can pass several locations, and its subrequests share its variables.
    table.add("volatile", why="")
    for pattern, value in [*lines, ("default", otherwise)]:
        table.add(pattern, value, why="")
    return variable


def _is_name(address: str) -> bool:
    with suppress(ValueError):
        ipaddress.ip_network(address, strict=False)
        return False
    return address != "unix:"
