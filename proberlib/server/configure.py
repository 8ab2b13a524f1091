"""Writes a spec's conf into a prefix, and reads from it what booting needs to know."""

from __future__ import annotations

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from proberlib.conf import gates, listeners, outbound, prepare, production, touched, varied
from proberlib.conf.copies import CONF, Copies
from proberlib.conf.listeners import Listener
from proberlib.conf.placeholders import BACKEND_PORT, Placeholders, load_directives, placeholders_in
from proberlib.conf.reader import read_conf
from proberlib.conf.tree import Conf
from proberlib.probe.document import STUB_DIRECTIVES
from proberlib.server import confining
from proberlib.server.backends import Backends
from proberlib.server.binary import Nginx, program_name
from proberlib.server.spec import ServerSpec
from proberlib.traffic.connection import Endpoint, Protocol


class ConfFacts(NamedTuple):
    endpoint: Endpoint | None
    """The listener on @PORT@, or else the conf's first."""
    is_daemon: bool
    has_master: bool
    pid_file: Path
    descriptor_limit: int | None
    """What `worker_rlimit_nofile` says."""


def has_place_for(setting: str, conf_file: str | os.PathLike[str]) -> bool:
    """Whether the conf has the placeholder for "location" or for "http"."""
    return f"@PROBER_{setting.upper()}@" in placeholders_in(Path(conf_file))


def write_conf(spec: ServerSpec, prefix: Path, port: int, ports: Iterator[int], backends: Backends) -> Copies:
    """Starts those of `backends` that the conf needs. A real conf's listeners take `ports`."""
    edits = list(spec.edits)
    if spec.is_real_conf:
        edits.insert(0, partial(production.move_listeners, ports=ports))
        edits.append(gates.open_to_us)
    if spec.has_ways_in:
        # The first of the ports is that of @PORT@.
        next(ports)
        has_directive = spec.nginx.is_at_least(1, 25, 1)
        edits.append(
            lambda conf: varied.add_ways_in(conf, ports, spec.nginx.configured, has_http2_directive=has_directive)
        )
    if spec.has_small_buffers:
        edits.append(varied.shrink_send_buffers)
    if spec.has_files_to_touch:
        edits.append(partial(touched.copy_named_files, prefix=prefix))
    if spec.workers:
        edits.append(partial(varied.set_workers, count=spec.workers))
    if spec.redirects_outbound:
        edits.append(partial(outbound.redirect, stand_in=backends.port, follows=spec.follows_own_servers))
    edits += [
        backends.fill_placeholder,
        backends.require_chosen_in_use,
        partial(_fit_workers, spec.nginx),
        _shrink_session_cache,
    ]
    values = placeholders_for(spec, port)
    origin = spec.origin if spec.is_real_conf else None
    configured = configured_for(spec.nginx)
    conf = prepare.prepare(spec.conf_file, prefix, values, configured, edits, text=spec.conf_text, origin=origin)
    for edit in spec.last_edits:
        edit(conf, prefix)
    if spec.confinement:
        confining.fit_conf(spec.confinement, prefix, conf)
    return Copies(conf, prefix, all_files=spec.is_real_conf, pads_lua=True)


def configured_for(nginx: Nginx) -> dict[str, str]:
    return {**nginx.configured, "conf-path": str(nginx.own_conf())}


def placeholders_for(spec: ServerSpec, port: int) -> Placeholders:
    return Placeholders(
        port,
        objs=(spec.modules[0] if spec.modules else spec.nginx.path).parent,
        load=load_directives(spec.modules),
        probe=spec.probe if spec.has_probe else STUB_DIRECTIVES,
        probe_zone=spec.probe_zone,
        # This one placeholder stays until the conf is parsed, since its value depends on where it stands.
        backend_port=BACKEND_PORT,
        location=spec.location,
        http=spec.http,
    )


def complete_conf(spec: ServerSpec, prefix: Path) -> Copies:
    return prepare.complete_again(prefix, spec.nginx.configured, [partial(_fit_workers, spec.nginx)])


def _shrink_session_cache(conf: Conf) -> None:
    """OpenSSL's own cache takes heap blocks for each of 20480 handshakes, which for that long looks like a leak."""
    for directive in conf.walk("ssl_session_cache"):
        sizes = ["builtin:32" if word.partition(":")[0] == "builtin" else word for word in directive.arguments]
        directive.replace(*sizes, why="OpenSSL's session cache made small, so that it fills at once")


def _fit_workers(nginx: Nginx, conf: Conf) -> None:
    """Make the number of workers the one that a reader of the conf would expect here."""
    if nginx.flavor == "tengine" and not conf.children("worker_processes"):
        conf.add("worker_processes", "1", why="Tengine would start one for each CPU, where nginx starts one")
    # nginx counts the machine's CPUs, of which a container may have 2 in 64.
    usable = len(os.sched_getaffinity(0))
    if usable < (os.cpu_count() or 1):
        why = f"this process may use only {usable} of the machine's CPUs"
        for directive in conf.children("worker_processes"):
            if directive.first == "auto":
                directive.replace(str(usable), why=why)
        for directive in conf.children("worker_cpu_affinity"):
            directive.remove(why=why)


def read_facts(spec: ServerSpec, conf: Conf, prefix: Path, port: int) -> ConfFacts:
    listener = listeners.main_listener(conf, port)
    limit = conf.value("worker_rlimit_nofile") or ""
    return ConfFacts(
        endpoint_of(listener, spec.nginx) if listener else None,
        is_daemon=(conf.value("daemon") or "on").lower() != "off",
        has_master=(conf.value("master_process") or "on").lower() != "off",
        pid_file=prefix / (conf.value("pid") or f"logs/{program_name(spec.nginx.flavor)}.pid"),
        descriptor_limit=int(limit) if limit.isdecimal() else None,
    )


def endpoint_of(listener: Listener, nginx: Nginx) -> Endpoint:
    protocols: tuple[Protocol, ...] = ("http1",)
    if listener.section == "stream":
        protocols = ("stream",)
    elif listener.http2:
        protocols = ("http2", "http1")
        # Before 1.25.1, a listener without TLS speaks one version or the other.
        if not (listener.tls or nginx.is_at_least(1, 25, 1)):
            protocols = ("http2",)
    port = listener.port or 0
    return Endpoint(listener.address, port, listener.tls, protocols=protocols, proxy_protocol=listener.proxy_protocol)


def speaks_tls(prefix: Path, port: int) -> bool:
    return listeners.speaks_tls(read_conf(prefix / CONF), port)
