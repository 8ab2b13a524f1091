"""Writes a spec's conf into a prefix, and reads back what booting needs to know of it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from proberlib.server import conf, template
from proberlib.server.confine import confine
from proberlib.server.spec import ServerSpec
from proberlib.server.target import LOOPBACK
from proberlib.traffic.connection import Endpoint

CONF = "conf/nginx.conf"
ERROR_LOG = "logs/error.log"
_DEFAULT_TEMPLATE = """\
@LOAD@
events { worker_connections 256; }
http {
    @PROBER_HTTP@
    server {
        listen 127.0.0.1:@PORT@;
        location = /__probe { @PROBE@ }
        location / { @PROBER_LOCATION@ }
    }
}
"""
_ANY_ADDRESS = {"": LOOPBACK, "*": LOOPBACK, "0.0.0.0": LOOPBACK, "::": "::1"}


class ConfFacts(NamedTuple):
    endpoint: Endpoint | None
    """The listener on @PORT@, or else the conf's first."""
    is_daemon: bool
    has_master: bool
    pid_file: Path


def load_text(spec: ServerSpec) -> str:
    """What @LOAD@ becomes."""
    return template.load_directives(spec.modules) if spec.load_text is None else spec.load_text


def has_place_for(setting: str, conf_file: str | os.PathLike[str]) -> bool:
    """Whether the conf has the placeholder for "location" or for "http"."""
    return template.mentions(conf.read_text(Path(conf_file)), f"@PROBER_{setting.upper()}@")


def write_conf(spec: ServerSpec, prefix: Path, port: int) -> None:
    """A scenario's conf, which is one with `spec.prefix`, only gets its placeholders and missing paths filled in."""
    text = conf.read_text(spec.conf_file) if spec.conf_file else spec.conf_text or _DEFAULT_TEMPLATE
    if spec.modules and spec.adds_load:
        text = template.with_load_placeholder(text)
    values = {
        "PROBER_LOAD": load_text(spec),
        "PROBER_PROBE": spec.probe if spec.has_probe else "",
        "PROBER_PROBE_ZONE": spec.probe_zone,
        "PROBER_LOCATION": spec.location,
        "PROBER_HTTP": spec.http,
        "PROBER_BACKEND_PORT": str(spec.backend_port or ""),
    }
    is_scenarios = spec.prefix is not None
    needs_page = not is_scenarios or template.mentions(text, template.LOCATION)
    objs = spec.objs or (spec.modules[0] if spec.modules else spec.nginx.path).parent
    text = template.render(text, values, objs=objs, port=port, prefix=prefix)
    if spec.conf_file and not is_scenarios:
        _link_neighbours(text, spec.conf_file.absolute().parent, prefix)
    if needs_page and not (prefix / "html").is_symlink():
        template.write_index_page(prefix)
    text = _with_http_defaults(text, spec.http_defaults, prefix)
    conf.write_text(prefix / CONF, confine(text, spec.nginx, prefix, foreground=not is_scenarios))


def complete_conf(spec: ServerSpec, prefix: Path) -> None:
    """A driver may have written a whole new conf, without what `write_conf` added to the first."""
    text = conf.read_text(prefix / CONF)
    if (completed := confine(text, spec.nginx, prefix)) != text:
        conf.write_text(prefix / CONF, completed)


def read_facts(spec: ServerSpec, prefix: Path, port: int) -> ConfFacts:
    parsed = conf.Conf.read(prefix / CONF)
    return ConfFacts(
        _endpoint(parsed, port),
        is_daemon=(parsed.value("daemon") or "on").lower() != "off",
        has_master=(parsed.value("master_process") or "on").lower() != "off",
        pid_file=prefix / (parsed.value("pid") or f"logs/{spec.nginx.flavor}.pid"),
    )


def speaks_tls(prefix: Path, port: int) -> bool:
    return conf.Conf.read(prefix / CONF).speaks_tls(port)


def _with_http_defaults(text: str, defaults: Mapping[str, str], prefix: Path) -> str:
    parsed = conf.Conf(text, prefix / "conf")
    missing = "".join(f" {name} {value}; " for name, value in defaults.items() if not parsed.all(name, "http"))
    end = next((d.end for d in conf.parse(text) if d.name == "http" and not d.context), None)
    return text if end is None else text[:end] + missing + text[end:]


def _endpoint(parsed: conf.Conf, port: int) -> Endpoint | None:
    listeners = parsed.listeners()
    for host, listening, _ in [listener for listener in listeners if listener[1] == port] or listeners:
        return Endpoint(_ANY_ADDRESS.get(host, host), listening, parsed.speaks_tls(listening))
    return None


def _link_neighbours(text: str, folder: Path, prefix: Path) -> None:
    """Relative paths such as `include mime.types;` must still lead to the files beside the template."""
    for directive in conf.Conf(text, folder).directives:
        writes = directive.name == "pid" or directive.name.endswith(("_log", "_temp_path", "_cache_path"))
        for argument in () if writes else directive.arguments:
            name = next(iter(Path(argument).parts), "/")
            if name not in ("/", "..", "nginx.conf") and os.path.exists(folder / name):
                for link in (prefix / name, prefix / "conf" / name):
                    if not link.exists():
                        link.symlink_to(folder / name)
