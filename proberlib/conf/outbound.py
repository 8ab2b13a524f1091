"""Points everything that a conf would connect to at stand-ins on loopback."""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Callable
from contextlib import suppress

from proberlib.conf.listeners import LOOPBACK
from proberlib.conf.tree import Conf, Directive

StandIn = Callable[[str], int]
"""The port of a server that speaks this protocol. "udp" answers DNS and drops all else."""

_WHY = "upstreams, resolvers and syslog pointed at the fake upstream"
_SPOKEN = {
    **{f"{name}_pass": name for name in ("fastcgi", "scgi", "uwsgi", "memcached", "redis")},
    "proxy_pass": "http",
    "memc_pass": "memcached",
    "redis2_pass": "redis",
}
# After one of these, what follows in a URL is no longer part of its host.
_HOST_END = re.compile(r"[/?]|\$\{?(?:request_uri|uri|document_uri)\b")
_TURNED_OFF = ("ssl_stapling", "ssl_ocsp", "proxy_ssl_verify", "uwsgi_ssl_verify", "grpc_ssl_verify", "quic_bpf")


def redirect(conf: Conf, stand_in: StandIn, *, follows: bool = True) -> None:
    for section in conf.children("http", "stream"):
        _Section(section, stand_in).redirect()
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


def protocol_of(directive: Directive) -> str | None:
    """What a `*_pass` speaks, or None if no stand-in does."""
    if directive.context[:1] == ("stream",):
        return "echo"
    version = directive.parent and directive.parent.effective("proxy_http_version")
    if directive.name == "proxy_pass" and version and version.first == "2":
        return None
    return _SPOKEN.get(directive.name)


def is_pass(directive: Directive) -> bool:
    """Some modules' `*_pass` names a location, or is a switch."""
    is_target = directive.first not in ("", "on", "off") and not directive.first.startswith(("/", "@"))
    return directive.name.endswith("_pass") and is_target


class _Section:
    """The passes and upstream blocks of `http` or of `stream`."""

    def __init__(self, section: Directive, stand_in: StandIn) -> None:
        self._section = section
        self._stand_in = stand_in
        self._upstreams = {upstream.first.lower(): upstream for upstream in section.children("upstream")}
        self._spoken_by: dict[str, str] = {}

    def redirect(self) -> None:
        for directive in filter(is_pass, self._section.walk()):
            directive.replace(self._target(directive), *directive.arguments[1:], why=_WHY)
        for name, upstream in self._upstreams.items():
            protocol = self._spoken_by.get(name, "echo" if self._section.name == "stream" else "http")
            for server in upstream.children("server"):
                options = [
                    word for word in server.arguments[1:] if word.partition("=")[0] not in ("resolve", "service")
                ]
                server.replace(self._address(protocol), *options, why=_WHY)
            # The file lists servers too.
            for state in upstream.children("state"):
                state.remove(why=_WHY)
                upstream.add("server", self._address(protocol), why=_WHY)

    def _target(self, directive: Directive) -> str:
        scheme, host, uri = _split_target(directive.first)
        protocol = protocol_of(directive) or "http"
        if "$" in scheme + host:
            # Nobody can say where such a host ends, so the request keeps its own URI.
            if directive.name == "proxy_pass" and self._section.name == "http":
                if scheme != "https://":
                    scheme = "http://"
                return f"{scheme}{self._address(protocol)}$request_uri"
            return self._address(protocol)
        if host.lower() in self._upstreams and self._spoken_by.setdefault(host.lower(), protocol) == protocol:
            return directive.first
        return f"{scheme}{self._address(protocol)}{uri}"

    def _address(self, protocol: str) -> str:
        return f"{LOOPBACK}:{self._stand_in(protocol)}"


def host_of(target: str) -> str:
    """With its port."""
    return _split_target(target)[1]


def _split_target(written: str) -> tuple[str, str, str]:
    """The scheme with its slashes, the host with its port, and the URI."""
    before, slashes, after = written.partition("://")
    scheme, rest = "", written
    if slashes and "/" not in before:
        scheme, rest = before + slashes, after
    if rest.lower().startswith("unix:"):
        path, _, uri = rest[5:].partition(":")
        return scheme, f"unix:{path}", uri
    if end := _HOST_END.search(rest, 1):
        return scheme, rest[: end.start()], rest[end.start() :]
    return scheme, rest, ""


def _is_name(address: str) -> bool:
    with suppress(ValueError):
        ipaddress.ip_network(address, strict=False)
        return False
    return address != "unix:"
