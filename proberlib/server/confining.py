"""The steps of one boot that fit a conf and its prefix to the confinement."""

from __future__ import annotations

import os
import pwd
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from ipaddress import ip_address
from pathlib import Path

from proberlib.conf import hazards, named_files, throwaway
from proberlib.conf.copies import Copies
from proberlib.conf.listeners import LOOPBACK, listeners
from proberlib.conf.tree import Conf, Directive
from proberlib.process import kernel
from proberlib.process.confinement import Address, Confinement, layerable, refusal
from proberlib.process.folders import let_enter
from proberlib.server.spec import Context

_MOST_SHOWN = 5
_REFUSALS = ".refusals"


def fit_conf(confinement: Confinement, prefix: Path, conf: Conf) -> None:
    """The last edit of a conf. Raises ProberError if it could do harm that this kernel cannot prevent."""
    if not confinement.allow_unisolated:
        if confinement.is_sealed and not confinement.guards_sockets:
            _refuse_any(hazards.ways_out(conf), "the conf can reach other hosts in ways that cannot be redirected")
        if not confinement.guards_files:
            _refuse_any(hazards.ways_to_write(conf, prefix), "the conf can change your files")
    # The default root may be a link to the user's own `html`, and only a directive can be pointed at a copy.
    if None in hazards.dav_roots(conf):
        conf.default("root", "html", why=throwaway.WHY)
    throwaway.use_copies(conf, prefix, _folders_to_copy(confinement, conf, prefix), confinement.opened)
    if kernel.means().has_seccomp:
        for directive in conf.children("timer_resolution"):
            directive.remove(why="its signal would make a call fail while the confinement checks it")


def _refuse_any(directives: Iterable[Directive], danger: str) -> None:
    lines = [f"{directive.where}: {directive.name}" for directive in directives]
    if len(lines) > _MOST_SHOWN:
        lines[_MOST_SHOWN:] = [f"and {len(lines) - _MOST_SHOWN} more"]
    if lines:
        raise refusal(danger, lines)


def _folders_to_copy(confinement: Confinement, conf: Conf, prefix: Path) -> dict[Directive, Path]:
    """A layer costs nothing, however large the folder is, so a copy is made only where a layer would not do."""
    found = {}
    for directive, folder in _folders_of(hazards.dav_roots(conf), prefix).items():
        if not (confinement.is_writable(folder) or _layer_suits_dav(folder)):
            found[directive] = folder
    for directive, folder in _folders_of(hazards.stores(conf, prefix), prefix).items():
        if not (confinement.is_writable(folder) or layerable([folder])):
            found[directive] = folder
    return found


def _folders_of(directives: Iterable[Directive | None], prefix: Path) -> dict[Directive, Path]:
    folders = {}
    for directive in directives:
        if directive and (folder := throwaway.folder_of(directive, prefix)):
            folders[directive] = folder
    return folders


def _layer_suits_dav(folder: Path) -> bool:
    if not (os.path.isdir(folder) and layerable([folder.parent]) and kernel.layers_can_lose_folders()):
        return False
    # Through a layer, an ordinary user can change only files that have that user's own ids.
    status = folder.stat()
    return os.geteuid() == 0 or (status.st_uid, status.st_gid) == (os.geteuid(), os.getegid())


def confined_context(
    context: Context, confinement: Confinement, copies: Copies, upstream_ports: Iterable[int], root: Path | None = None
) -> Context:
    """Also opens our private folders to the workers, if they run as another user.

    `root` holds the copies of a container's files. The folder around it is one of ours, but takes no writes.
    """
    conf, prefix = copies.conf, copies.prefix
    confinement = replace(confinement, own=[prefix, *confinement.own])
    # If there is no such user, nginx says so.
    with suppress(KeyError):
        workers = pwd.getpwnam(conf.value("user") or "")
        if os.geteuid() == 0 and workers.pw_uid != 0:
            for folder in filter(None, [*confinement.own, root and root.parent]):
                let_enter(folder, workers.pw_uid, workers.pw_gid)
    scratch = prefix / ".tmp"
    scratch.mkdir()
    scratch.chmod(0o1777)
    # A request may remove a DAV root itself, so the layer goes on the folder around it.
    layers = [folder.parent for folder in _folders_of(hazards.dav_roots(conf), prefix).values()]
    layers += [Path(context.cwd), *hazards.named_folders(conf, prefix)]
    if conf.prefix and named_files.runs_code(conf):
        layers.append(conf.prefix)
    addresses = [*_listening_addresses(conf), *((ip_address(LOOPBACK), port) for port in upstream_ports)]
    plan = confinement.plan(layers, addresses, hazards.named_sockets(conf))
    if confinement.guards_files:
        plan.refusals = bytes(prefix.resolve() / _REFUSALS)
    return replace(context, env={**context.env, "TMPDIR": str(scratch)}, plan=plan)


def refused_folders(prefix: Path) -> list[str]:
    """Those in which the server with this prefix has tried to write since it booted, and the confinement said no."""
    with suppress(FileNotFoundError):
        return os.fsdecode((prefix / _REFUSALS).read_bytes()).split("\0")[:-1]
    return []


def _listening_addresses(conf: Conf) -> Iterator[Address]:
    for listener in listeners(conf):
        host = LOOPBACK if listener.address == "localhost" else listener.address
        # Any other name is not ours.
        with suppress(ValueError):
            if listener.port:
                yield ip_address(host), listener.port
