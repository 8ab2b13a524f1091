"""Makes a production conf safe to hunt as it is: its own ports, fake upstreams, and no way out."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from proberlib.conf import copies, outbound, production
from proberlib.conf.placeholders import PORT, placeholders_in
from proberlib.conf.prepare import Edit
from proberlib.conf.tree import Conf
from proberlib.errors import ProberError
from proberlib.process.isolation import isolate
from proberlib.server.boot import boot
from proberlib.server.spec import ServerSpec

_MOST_SHOWN = 5


def is_real(conf_file: str | os.PathLike[str]) -> bool:
    """A conf with @PORT@ is a template for tests, and keeps its listeners and upstreams."""
    return PORT not in placeholders_in(Path(conf_file))


def confined(spec: ServerSpec, *, allow_unisolated: bool) -> ServerSpec:
    """This process moves into a private network for good, so call this before it has a thread or a socket."""
    unisolated = isolate()
    edits: list[Edit] = [
        *([partial(_refuse_ways_out, unisolated)] if unisolated and not allow_unisolated else []),
        partial(production.find_modules, folders=spec.nginx.module_folders()),
        production.replace_certificates,
        production.fit_processes,
        *([production.lift_rate_limits] if spec.nginx.is_at_least(1, 17, 6) else []),
    ]
    return replace(spec, edits=[*edits, *spec.edits], is_real_conf=True, redirects_outbound=True)


def _refuse_ways_out(unisolated: str, conf: Conf) -> None:
    if ways := list(outbound.ways_out(conf)):
        lines = [f"{directive.where}: {directive.name}" for directive in ways[:_MOST_SHOWN]]
        lines += [f"and {len(ways) - _MOST_SHOWN} more"] * (len(ways) > _MOST_SHOWN)
        raise ProberError(
            f"the conf can reach other hosts in ways that cannot be redirected, and there is no private network here"
            f" ({unisolated})\n" + "\n".join(lines) + "\nallow user namespaces or, if no harm can come of it, "
            "pass --allow-unisolated"
        )


def show_diff(spec: ServerSpec, show: Callable[[str], object]) -> None:
    """Also if nginx then rejects the conf, which is when the diff is needed most."""
    confs: list[Conf] = []
    try:
        boot(replace(spec, edits=[*spec.edits, confs.append])).close()
    finally:
        for conf in confs:
            show(copies.diff(conf))
