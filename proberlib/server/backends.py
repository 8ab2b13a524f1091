"""The fake upstreams of a server that we boot. Each starts when the conf first needs it."""

from __future__ import annotations

from contextlib import ExitStack, closing
from dataclasses import replace
from typing import TYPE_CHECKING

from proberlib.conf.listeners import LOOPBACK
from proberlib.conf.page import HTML_PAGE
from proberlib.conf.placeholders import BACKEND_PORT, uses_of_backend_port
from proberlib.conf.targets import is_pass, protocol_of
from proberlib.conf.tree import Conf, Directive
from proberlib.errors import UsageError

if TYPE_CHECKING:
    from proberlib.upstream.fake import Backend
    from proberlib.upstream.script import Script


class Backends:
    """`chosen` is the script that --backend names. With `serve_html`, the default page is a few kB of HTML."""

    def __init__(self, chosen: Script | None = None, *, serve_html: bool = False) -> None:
        self.running: dict[str, Backend] = {}
        """By protocol."""
        self._chosen = chosen
        self._serve_html = serve_html
        self._datagram_port = 0
        self._resources = ExitStack()

    def port(self, protocol: str) -> int:
        """Of a server for this protocol. "udp" answers DNS and drops all else."""
        from proberlib.upstream.fake import Backend, DatagramSink
        from proberlib.upstream.script import WEB_PROTOCOLS, plain_script

        if protocol == "udp":
            if not self._datagram_port:
                self._datagram_port = self._resources.enter_context(closing(DatagramSink())).port
            return self._datagram_port
        # A stream passes on whatever it is given.
        if protocol == "echo" and self._chosen:
            protocol = self._chosen.proto
        if protocol not in self.running:
            script = self._chosen
            if script is None or script.proto != protocol:
                script = plain_script(protocol)
            if self._serve_html and protocol in WEB_PROTOCOLS and script == plain_script(protocol):
                script = replace(script, default=HTML_PAGE, headers=[(b"Content-Type", b"text/html")])
            self.running[protocol] = self._resources.enter_context(closing(Backend(script)))
        return self.running[protocol].port

    def ports(self) -> list[int]:
        """Of all that were started."""
        ports = [backend.port for backend in self.running.values()]
        if self._datagram_port:
            ports.append(self._datagram_port)
        return ports

    def fill_placeholder(self, conf: Conf) -> None:
        """Unless one was chosen, each @BACKEND_PORT@ gets a server for the protocol that is spoken there."""
        for use in uses_of_backend_port(conf):
            protocol = self._chosen.proto if self._chosen else _protocol_at(use)
            # nginx would also try localhost's IPv6 address, where nothing listens.
            use.substitute(f"localhost:{BACKEND_PORT}", f"{LOOPBACK}:{BACKEND_PORT}", why="it is IPv4 only")
            use.substitute(BACKEND_PORT, str(self.port(protocol)), why="the fake upstream's port")

    def require_chosen_in_use(self, _: Conf) -> None:
        if self._chosen and self._chosen.proto not in self.running:
            spoken = f"the conf passes nothing on in {self._chosen.proto}"
            raise UsageError(f"--backend would go unused: {spoken}; write {BACKEND_PORT} for its upstream's port")

    def close(self) -> None:
        self._resources.close()


def _protocol_at(use: Directive) -> str:
    """That of the `*_pass` which names the port, or names the upstream block that does."""
    passes = [use]
    if use.parent and use.parent.name == "upstream" and use.parent.parent:
        passes = [other for other in use.parent.parent.walk() if is_pass(other) and other.first == use.parent.first]
    return next(filter(None, map(protocol_of, [*passes, use])), "http")


def keep_upstreams_in_use(conf: Conf) -> None:
    """After a failure nginx leaves one of several servers alone for ten seconds, and no fault could reach it."""
    for upstream in conf.walk("upstream"):
        servers = upstream.children("server")
        if len(servers) < 2:
            continue
        for server in servers:
            options = [word for word in server.arguments if not word.startswith("max_fails=")]
            server.replace(*options, "max_fails=0", why="an upstream that fails stays in use")
