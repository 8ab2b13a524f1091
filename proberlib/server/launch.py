"""Boots an nginx of its own for a Python caller, in a throwaway prefix."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from proberlib.errors import UsageError
from proberlib.process.supervisor import Supervisor
from proberlib.server import conf, instruments, template
from proberlib.server.binary import find_nginx
from proberlib.server.build import find_module
from proberlib.server.confine import confine
from proberlib.server.instance import CONF, Context, Instance
from proberlib.server.ports import lease_ports
from proberlib.server.prefix import make_prefix
from proberlib.server.target import LOOPBACK, Target
from proberlib.traffic.connection import Endpoint
from proberlib.waiting import timeout_scale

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


@dataclass(frozen=True)
class Launched:
    target: Target
    instance: Instance
    resources: ExitStack

    def close(self) -> None:
        self.resources.close()


@dataclass(frozen=True)
class Recipe:
    """All that it takes to boot a server, as often as needed."""

    conf: str | os.PathLike[str] | None = None
    nginx: str | os.PathLike[str] | None = None
    load: Sequence[str | os.PathLike[str]] = ()
    location: str | None = None
    http: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    tunables: bool = True
    http_defaults: Mapping[str, str] = field(default_factory=dict)
    """Directives for the http block, each added unless the conf sets it there."""

    def launch(self) -> Launched:
        variables = {**os.environ, **self.env}
        nginx = find_nginx(self.nginx, variables)
        names = [self.load] if isinstance(self.load, str | os.PathLike) else list(self.load)
        if variables.get("PROBER_MODULE") and not names:
            names.append(variables["PROBER_MODULE"])
        modules = [find_module(name, nginx) for name in names]
        probe = variables.get("PROBER_PROBE", "") if modules else ""
        settings = {
            "PROBER_LOAD": template.load_directives(modules),
            "PROBER_PROBE": probe,
            "PROBER_PROBE_ZONE": variables.get("PROBER_PROBE_ZONE", ""),
            "PROBER_LOCATION": self.location or "",
            "PROBER_HTTP": self.http or "",
        }
        text = _DEFAULT_TEMPLATE if self.conf is None else conf.read_text(Path(self.conf))
        if modules:
            text = template.with_load_placeholder(text)
        scale = timeout_scale(variables)

        with ExitStack() as resources:
            port = resources.enter_context(lease_ports())
            prefix = make_prefix(tempfile.gettempdir())
            resources.callback(shutil.rmtree, prefix, ignore_errors=True)
            objs = modules[0].parent if modules else nginx.path.parent
            text = template.render(text, settings, objs=objs, port=port, prefix=prefix)
            if self.conf is not None:
                _link_neighbours(text, Path(self.conf).absolute().parent, prefix)
            if not (prefix / "html").is_symlink():
                template.write_index_page(prefix)
            text = _with_http_defaults(text, self.http_defaults, prefix)
            conf.write_text(prefix / CONF, confine(text, nginx, prefix, foreground=True))

            instance = Instance(resources.enter_context(Supervisor()), prefix, scale)
            resources.callback(instance.close)
            sanitized = instruments.is_sanitized([nginx.path, *modules], variables)
            variables |= instruments.checking_variables(sanitized, variables)
            context = Context(instruments.server_variables(variables, modules, self.tunables), os.getcwd())
            endpoint = _endpoint(instance.conf(), port)
            instance.boot(nginx, context, variables.get("PROBER_VALGRIND", "").split())
            if endpoint is None:
                raise UsageError(f"{self.conf} has no http listener; add `listen 127.0.0.1:@PORT@;` to a server block")
            target = Target(
                endpoint,
                instance.reader,
                master=instance.master,
                prefix=str(prefix),
                has_probe=bool(probe),
                scale=scale,
            )
            return Launched(target, instance, resources.pop_all())


def _with_http_defaults(text: str, defaults: Mapping[str, str], prefix: Path) -> str:
    parsed = conf.Conf(text, prefix / "conf")
    missing = "".join(f" {name} {value}; " for name, value in defaults.items() if not parsed.all(name, "http"))
    end = next((d.end for d in conf.parse(text) if d.name == "http" and not d.context), None)
    return text if end is None else text[:end] + missing + text[end:]


def _endpoint(parsed: conf.Conf, port: int) -> Endpoint | None:
    """The listener on @PORT@, or else the conf's first."""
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
