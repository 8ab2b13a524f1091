"""Makes a spec of what the user has in place of a conf file: the output of `nginx -T`, or a running nginx."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from proberlib.building.folder import has_config
from proberlib.conf import dump
from proberlib.conf.origin import ConfOrigin
from proberlib.conf.real import RealConf
from proberlib.conf.syntax import read_text
from proberlib.errors import ProberError, UsageError
from proberlib.process.supervisor import Supervisor
from proberlib.server.binary import Nginx, nginx_at
from proberlib.server.spec import ServerSpec
from proberlib.settings import Settings

_STDIN = "-"
_PID = re.compile(r"\s*[0-9]+\s*")
# nginx finds its code by these. Any other variable of a running server may be a secret that the conf has no use for.
_SEARCH_PATHS = ("LD_LIBRARY_PATH", "LUA_PATH", "LUA_CPATH", "PERL5LIB")


class SourceKind(Enum):
    FILE = auto()
    DUMP = auto()
    RUNNING = auto()


class ConfSource(NamedTuple):
    """What the argument CONF turned out to be."""

    kind: SourceKind
    argument: str | None
    texts: Mapping[Path, str] = {}


class Taken(NamedTuple):
    spec: ServerSpec
    remarks: Sequence[str] = ()


def source_of(argument: str | None) -> ConfSource:
    """A pipe is read here, once."""
    if argument is None:
        return ConfSource(SourceKind.FILE, None)
    if _PID.fullmatch(argument) and not os.path.exists(argument):
        return ConfSource(SourceKind.RUNNING, argument)
    path = Path("/dev/stdin" if argument == _STDIN else argument)
    is_pipe = argument == _STDIN or not os.path.isfile(path)
    if not is_pipe and _is_elf(path):
        raise UsageError(
            f"{path} is a program, not a conf: a module goes after --load, and a core to `proberlib memory`"
        )
    text = read_text(path)
    if not is_pipe and (_PID.fullmatch(text) or path.suffix == ".pid"):
        return ConfSource(SourceKind.RUNNING, argument)
    if texts := dump.files_in(text, Path.cwd() if is_pipe else path.absolute().parent):
        return ConfSource(SourceKind.DUMP, None if is_pipe else argument, texts)
    if dump.is_of_a_failed_test(text):
        raise UsageError(f"{path} holds no conf: nginx rejected it, and then -T prints only the error")
    if is_pipe:
        raise UsageError(
            f"{path} is no plain file, so it must give the output of `nginx -T`; save any other conf first"
        )
    return ConfSource(SourceKind.FILE, argument)


def _is_elf(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(4) == b"\x7fELF"
    return False


def take(source: ConfSource, settings: Settings, resources: ExitStack) -> Taken:
    """`resources` gets what must last for as long as the spec is booted."""
    if source.kind is SourceKind.RUNNING:
        assert source.argument
        return _of_running(source.argument, settings, resources)
    if source.kind is SourceKind.DUMP:
        saved_in = Path(source.argument).absolute().parent if source.argument else None
        spec = ServerSpec.from_settings(settings, next(iter(source.texts)))
        return Taken(replace(spec, origin=ConfOrigin(source.texts, saved_in)))
    spec = ServerSpec.from_settings(settings, source.argument)
    return Taken(replace(spec, origin=ConfOrigin(variables=settings.environment)))


def _of_running(argument: str, settings: Settings, resources: ExitStack) -> Taken:
    """The server is only read. PROBER_NGINX does not replace its binary, but --nginx does."""
    from proberlib.probe import launch, running
    from proberlib.server import container

    master = running.find_master(running.pid_from(argument))
    started = launch.started(master)
    origin = ConfOrigin(prefix=started.prefix, directives=started.directives)
    binary, cwd = started.binary, started.cwd
    variables = {name: started.variables[name] for name in _SEARCH_PATHS if name in started.variables}
    remarks = [f"Taken from process {master}, which was only read: {binary} and {started.conf}, as they are on disk."]
    if started.replaced:
        remarks.append(f"Replaced since it started, so it runs older ones: {', '.join(map(str, started.replaced))}.")

    if container.is_in_one(master, started):
        if any(map(has_config, settings.load)):
            raise UsageError("a module for a container's nginx must be built in the container; --load the .so file")
        root = resources.enter_context(Supervisor()).make_folder("prober")
        copy = container.ContainerCopy(master, started, root / "root")
        origin = replace(origin, texts=copy.texts, root=root / "root")
        binary, cwd, variables = copy.binary, copy.cwd, copy.variables
        remarks.append("The paths in this report are those within its container, whose files were copied.")
        if copy.cut_short:
            remarks.append(f"Too large to be copied whole: {', '.join(map(str, copy.cut_short))}.")

    if settings.flags.get("nginx"):
        nginx, variables = None, {}
    else:
        nginx = _inspected(binary, variables, master)
    spec = ServerSpec.from_settings(settings, started.conf, nginx)
    for directive in RealConf(started.conf, origin, {}).conf.children("env"):
        if directive.first in started.variables and directive.first not in _SEARCH_PATHS:
            variables[directive.first] = started.variables[directive.first]
    context = replace(spec.context, env={**spec.context.env, **variables})
    if os.access(cwd, os.X_OK):
        context = replace(context, cwd=cwd)
    originals = {origin.root: Path("/")} if origin.root else {}
    return Taken(replace(spec, origin=origin, context=context, originals=originals), remarks)


def _inspected(binary: Path, variables: Mapping[str, str], master: int) -> Nginx:
    try:
        return nginx_at(binary, variables.get("LD_LIBRARY_PATH"))
    except ProberError as error:
        raise ProberError(f"cannot run the binary of process {master} here; name one with --nginx\n{error}") from None
