"""Turns a spec into that of a hunted server, which the kernel confines at every boot."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from proberlib.conf import copies, production, tls_files
from proberlib.conf.layout import prefix_around
from proberlib.conf.placeholders import PORT, placeholders_in
from proberlib.conf.prepare import Edit
from proberlib.conf.tree import Conf
from proberlib.errors import ProberError
from proberlib.probe import symbols
from proberlib.process.confinement import Confinement, refusal
from proberlib.server.boot import OwnServer, boot
from proberlib.server.helper_modules import with_unpacked_folders
from proberlib.server.spec import ServerSpec

READING_METHODS = ("GET", "HEAD", "OPTIONS", "POST", "PROPFIND")


def confined(spec: ServerSpec, confinement: Confinement) -> ServerSpec:
    """A real conf moves this process into a private network, so call this before it has a thread or a socket."""
    # A conf with @PORT@ is a template for tests, and keeps its listeners and upstreams.
    if spec.conf_file is None or (not spec.origin.was_loaded and PORT in placeholders_in(spec.conf_file)):
        return replace(spec, confinement=confinement)
    is_built_in = partial(_has_module, spec.nginx.path)
    edits: list[Edit] = [
        partial(production.find_modules, folders=spec.nginx.module_folders(), is_built_in=is_built_in),
        tls_files.supply,
        production.fit_processes,
        partial(production.fit_system, configured=spec.nginx.configured),
    ]
    if spec.nginx.is_at_least(1, 17, 6):
        edits.append(production.lift_rate_limits)
    if not spec.origin.prefix:
        spec = replace(spec, context=replace(spec.context, env=_variables_for(spec, spec.conf_file)))
    return replace(
        spec, confinement=confinement.sealed(), edits=[*edits, *spec.edits], is_real_conf=True, redirects_outbound=True
    )


def _has_module(binary: Path, name: str) -> bool:
    return bool(symbols.exported(str(binary), (name,)))


def _variables_for(spec: ServerSpec, conf_file: Path) -> dict[str, str]:
    """Lua looks for code in the working directory, which as a rule is the prefix."""
    variables = with_unpacked_folders(spec.context.env, spec.nginx.module_folders())
    folder = conf_file.absolute().parent
    variables["LUA_PATH"] = f"{variables.get('LUA_PATH', ';')};{prefix_around(folder) or folder}/?.lua"
    return variables


def for_variety(spec: ServerSpec) -> ServerSpec:
    """The minimal conf gains HTTP/2, a second worker and more ways into its location. Any gets small buffers."""
    spec = replace(spec, has_small_buffers=True)
    if not spec.is_minimal:
        return spec
    return replace(spec, has_ways_in=True, workers=spec.workers or 2)


def for_changing_shapes(spec: ServerSpec) -> ServerSpec:
    """As `for_variety`, and it can reach no socket of the machine, whatever its code tries."""
    confinement = spec.confinement and replace(spec.confinement, is_sealed=True)
    return replace(for_variety(spec), confinement=confinement, has_files_to_touch=True)


def can_have_company(spec: ServerSpec) -> bool:
    """Two servers of one conf must not share a port that was given, or a folder that they really change."""
    confinement = spec.confinement
    return not spec.port and confinement is not None and confinement.guards_files and not confinement.opened


def why_unfit_for_changes(spec: ServerSpec) -> str | None:
    """Why such a server may not be sent a request of our own that could change something, by its confinement."""
    confinement = spec.confinement
    if confinement is None:
        return "they could change something, and only the command `proberlib hunt` confines its servers"
    if confinement.opened:
        return "they could change what --allow-write has opened"
    if not (confinement.guards_files and confinement.guards_sockets):
        return "they could change something, which this kernel cannot prevent; see `proberlib doctor`"
    return None


def why_nothing_may_change(server: OwnServer) -> str | None:
    """As `why_unfit_for_changes`, and by its conf too."""
    return why_upstreams_must_be_spared(server) or why_unfit_for_changes(server.spec)


def why_upstreams_must_be_spared(server: OwnServer) -> str | None:
    if not server.foreign_upstreams:
        return None
    directive = server.foreign_upstreams[0]
    return f"they could change something through the {directive.name} of line {directive.line}, which is not ours"


def is_harmless(spec: ServerSpec, method: str) -> bool:
    """Whether a hunt may send this method unasked. A template would pass it on to a real upstream."""
    if method in READING_METHODS:
        return True
    return spec.confinement is not None and spec.confinement.guards_files and spec.confinement.guards_sockets


def check_method(spec: ServerSpec, method: str) -> None:
    """For a method that the user asked for. Raises ProberError if nothing would keep it from the user's files."""
    confinement = spec.confinement
    if confinement is None or method in READING_METHODS:
        return
    if not (confinement.guards_files or confinement.allow_unisolated):
        raise refusal(f"a {method} request could change your files")


def show_diff(spec: ServerSpec, show: Callable[[str], object]) -> None:
    """Also if nginx rejects the conf, which is when the diff is needed most. The hunt reports that itself."""
    confs: list[Conf] = []
    with suppress(ProberError):
        boot(replace(spec, edits=[*spec.edits, confs.append])).close()
    for conf in confs:
        show(copies.diff(conf))
