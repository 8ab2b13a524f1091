"""The edits that give the shapes of `variety` more ways into a server."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from functools import partial

from proberlib.conf.listeners import LOOPBACK, listeners
from proberlib.conf.placeholders import BACKEND_PORT, uses_of_backend_port
from proberlib.conf.tree import Conf, Directive

# A request to one of these locations is passed on to the path in this header.
TARGET_HEADER = "X-Proberlib-Target"
_ROUTES = "/__proberlib/"
SUBREQUEST, SUBREQUEST_IN_MEMORY = f"{_ROUTES}include", f"{_ROUTES}include-into-variable"
THROUGH_SSI = (SUBREQUEST, SUBREQUEST_IN_MEMORY)
AUTH_SUBREQUEST, _HALF_MADE = f"{_ROUTES}auth", f"{_ROUTES}half-made"
REDIRECT, ERROR_PAGE = f"{_ROUTES}redirect", f"{_ROUTES}error"
# This one lies within the user's location, whose filters it inherits, and leads to a fake upstream.
UPSTREAM = f"{_ROUTES}upstream/"

_WHY = "more ways into the location"
_TARGET = "$http_x_proberlib_target"
_TYPES = {"text/html": "html", "text/css": "css", "text/xml": "xml", "application/json": "json", "image/png": "png"}
_SEND_BUFFER = "64k"
_SOCKET_OPTION = re.compile(r"\w+=.*|bind|deferred|reuseport|multipath")


def add_ways_in(conf: Conf, ports: Iterator[int], configured: Mapping[str, str], *, has_http2_directive: bool) -> None:
    """For the minimal conf, whose own server is the last. `configured` is from `nginx -V`."""
    server = conf.blocks("http", "server")[-1]
    if "with-http_v2_module" in configured:
        if has_http2_directive:
            server.add("http2", "on", why=_WHY)
        else:
            server.add("listen", f"{LOOPBACK}:{next(ports)}", "http2", why=_WHY)
    if not server.effective("types"):
        types = server.add("types", why=_WHY, block=True)
        for name, extension in _TYPES.items():
            types.add(name, extension, why=_WHY)
    if "without-http_proxy_module" not in configured and not uses_of_backend_port(conf):
        within = server.children("location")[-1].add("location", "^~", UPSTREAM, why=_WHY, block=True)
        within.add("proxy_pass", f"http://{LOOPBACK}:{BACKEND_PORT}", why=_WHY)
        within.add("proxy_http_version", "1.1", why=_WHY)
    has_rewrite = "without-http_rewrite_module" not in configured
    if has_rewrite and not any(conf.walk("error_page")):
        _lead_refused_requests_in(server, has_http2="with-http_v2_module" in configured)

    route = partial(_add_location, server)
    route(REDIRECT, ("try_files", "/absent", _TARGET))
    route(ERROR_PAGE, ("try_files", "/absent", "=404"), ("error_page", "404", "=", _TARGET))
    if has_rewrite and "without-http_ssi_module" not in configured:
        as_ssi = ("ssi", "on"), ("default_type", "text/html")
        include = f'<!--# include virtual="{_TARGET}"'
        route(SUBREQUEST, *as_ssi, ("return", "200", f"a {include} --> b {include} --> c"))
        route(
            SUBREQUEST_IN_MEMORY,
            *as_ssi,
            ("subrequest_output_buffer_size", "64k"),
            ("return", "200", f'{include} set="a" -->'),
        )
    if "with-http_auth_request_module" in configured:
        route(AUTH_SUBREQUEST, ("auth_request", REDIRECT), ("try_files", "/index.html", "=404"))


def _add_location(server: Directive, path: str, *directives: tuple[str, ...]) -> Directive:
    location = server.add("location", "=", path, why=_WHY, block=True)
    for name, *arguments in directives:
        location.add(name, *arguments, why=_WHY)
    return location


def _lead_refused_requests_in(server: Directive, *, has_http2: bool) -> None:
    """The user's location then runs on a request that nginx gave up on within its head.

    Two cases are kept out, since they set off bugs of nginx's own that would be blamed on the module. Its proxy crashes
    if it runs again after a body has failed. And on a malformed HTTP/2 stream, it never runs a subrequest.
    """
    server.children("location")[-1].add("error_page", "599", "/", why=_WHY)
    server.add("error_page", "400", "414", "494", "501", "505", _HALF_MADE, why=_WHY)
    location = _add_location(server, _HALF_MADE, ("try_files", "/absent", "/"))
    if has_http2:
        location.add("if", "($http2)", why=_WHY, block=True).add("return", "400", why=_WHY)


def shrink_send_buffers(conf: Conf) -> None:
    """On loopback the kernel would take megabytes of a reply, and nginx would never have to wait for its client."""
    for listener in listeners(conf, "http"):
        if listener.port and not listener.is_udp:
            # nginx takes the options of a socket from only one `listen` of its address.
            listen = max(listener.directives, key=lambda one: any(map(_SOCKET_OPTION.fullmatch, one.arguments)))
            others = [word for word in listen.arguments if not word.startswith("sndbuf=")]
            listen.replace(*others, f"sndbuf={_SEND_BUFFER}", why="small send buffers, so that a slow client shows")


def routes_in(conf: Conf) -> set[str]:
    return {location.arguments[-1] for location in conf.walk("location") if location.why == _WHY}


def set_workers(conf: Conf, count: int) -> None:
    why = "the number of workers"
    for directive in conf.children("worker_processes", "worker_cpu_affinity"):
        directive.remove(why=why)
    conf.add("worker_processes", str(count), why=why)
