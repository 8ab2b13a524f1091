"""What a conf listens on, and what each listener speaks."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from proberlib.conf.tree import Conf, Directive

LOOPBACK = "127.0.0.1"
_ANY_ADDRESS = {"": LOOPBACK, "*": LOOPBACK, "0.0.0.0": LOOPBACK, "::": "::1"}


@dataclass(frozen=True, eq=False)
class Listener:
    """One address. Several servers may share it, and a flag that one of them gives holds for all."""

    section: str
    """http, stream or mail."""
    host: str
    """As written, without brackets. For a unix socket it is `unix:PATH`."""
    port: int | None
    flags: frozenset[str]
    directives: tuple[Directive, ...]

    @property
    def address(self) -> str:
        """Where a client on this machine connects."""
        return _ANY_ADDRESS.get(self.host, self.host)

    @cached_property
    def servers(self) -> list[Directive]:
        return list(dict.fromkeys(listen.parent for listen in self.directives if listen.parent))

    @cached_property
    def default_server(self) -> Directive:
        marked = (listen.parent for listen in self.directives if {"default_server", "default"} & {*listen.arguments})
        return next(marked, None) or self.servers[0]

    @property
    def is_udp(self) -> bool:
        return bool(self.flags & {"quic", "udp"})

    @cached_property
    def tls(self) -> bool:
        return "ssl" in self.flags or _is_on(self.default_server, "ssl")

    @cached_property
    def http2(self) -> bool:
        """Whether any of its servers can be reached over HTTP/2."""
        # Without TLS, nginx has to choose the protocol before it knows the host.
        return any(map(self.has_http2_for, self.servers if self.tls else [self.default_server]))

    def has_http2_for(self, server: Directive) -> bool:
        """By the flag or, since nginx 1.25.1, by the directive."""
        if "http2" in self.flags:
            return True
        return _is_on(server, "http2") and (self.tls or _is_on(self.default_server, "http2"))

    @property
    def proxy_protocol(self) -> bool:
        return "proxy_protocol" in self.flags


def listeners(conf: Conf, *sections: str) -> list[Listener]:
    """Those of the named top-level blocks, or of all, in the conf's order."""
    shared: dict[tuple[str, str, int | None, bool], list[Directive]] = {}
    for listen in conf.walk("listen"):
        if listen.arguments and listen.context[1:] == ("server",) and (not sections or listen.context[0] in sections):
            is_udp = bool({"quic", "udp"} & {*listen.arguments[1:]})
            shared.setdefault((listen.context[0], *split_address(listen.first), is_udp), []).append(listen)
    return [
        Listener(section, host, port, frozenset(flag for each in found for flag in each.arguments[1:]), tuple(found))
        for (section, host, port, _), found in shared.items()
    ]


def main_listener(conf: Conf, port: int) -> Listener | None:
    """The listener on `port`, or else the first. Those that a hunt can speak to come before the others."""

    def rank(listener: Listener) -> tuple[bool, ...]:
        is_spoken = listener.section in ("http", "stream") and not listener.is_udp
        return not is_spoken, listener.port != port, listener.section != "http"

    return min((listener for listener in listeners(conf) if listener.port), key=rank, default=None)


def speaks_tls(conf: Conf, port: int) -> bool:
    return any(listener.tls for listener in listeners(conf, "http") if listener.port == port)


def split_address(address: str) -> tuple[str, int | None]:
    """The host and port of a `listen`. Of a range of ports, the first."""
    if address.lower().startswith("unix:"):
        return address, None
    host, colon, ports = address.rpartition(":")
    port = ports.partition("-")[0]
    if not (port.isascii() and port.isdecimal() and len(port) < 6) or (not colon and "." in ports):
        host, port = address, "80"
    if host in ("*", "0.0.0.0"):
        host = ""
    return host.strip("[]"), int(port)


def _is_on(server: Directive, name: str) -> bool:
    return (directive := server.effective(name)) is not None and directive.first.lower() == "on"
