"""Makes a spec of what the user has in place of a conf file: the output of `nginx -T`, or a running nginx."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from proberlib.building.folder import has_config
from proberlib.conf import dump
from proberlib.conf.origin import ConfOrigin
from proberlib.conf.real import RealConf
from proberlib.conf.syntax import read_text
from proberlib.errors import ProberError, UsageError
from proberlib.process.confinement import Confinement
from proberlib.process.supervisor import Supervisor
from proberlib.server.binary import Nginx, described_by
from proberlib.server.spec import Context, ServerSpec
from proberlib.settings import Settings

_STDIN = "-"
_ELF = b"\x7fELF"
_VERSION_SECONDS = 60
_PID = re.compile(rb"\s*[0-9]+\s*")
# nginx finds its code by these. Any other variable of a running server may be a secret that the conf has no use for.
_SEARCH_PATHS = ("LD_LIBRARY_PATH", "LUA_PATH", "LUA_CPATH", "PERL5LIB")


class Taken(NamedTuple):
    spec: ServerSpec
    remarks: Sequence[str] = ()


def names_a_process(argument: str) -> bool:
    """Whether it is a pid or a pid file."""
    if not os.path.exists(argument):
        return bool(_PID.fullmatch(os.fsencode(argument)))
    return os.path.isfile(argument) and (argument.endswith(".pid") or bool(_PID.fullmatch(_start_of(argument))))


def _start_of(path: str | Path) -> bytes:
    with suppress(OSError), open(path, "rb") as file:
        return file.read(64)
    return b""


def take(argument: str | None, settings: Settings, confinement: Confinement, resources: ExitStack) -> Taken:
    """`resources` gets what must last for as long as the spec is booted."""
    if argument is None:
        return Taken(ServerSpec.from_settings(settings))
    if names_a_process(argument):
        return _of_running(argument, settings, confinement, resources)
    path = Path("/dev/stdin" if argument == _STDIN else argument)
    is_pipe = argument == _STDIN or not os.path.isfile(path)
    if not is_pipe and _start_of(path).startswith(_ELF):
        raise UsageError(f"{path} is no conf: a module goes after --load, and a core file to `proberlib memory`")
    text = read_text(path)
    saved_in = None if is_pipe else path.absolute().parent
    if texts := dump.files_in(text, saved_in or Path.cwd()):
        spec = ServerSpec.from_settings(settings, next(iter(texts)))
        return Taken(replace(spec, origin=ConfOrigin(texts, saved_in)))
    if dump.is_of_a_failed_test(text):
        raise UsageError(f"{path} holds no conf: nginx rejected it, and then -T prints only the error")
    if is_pipe:
        raise UsageError(f"{path} is no plain file, so it must give the output of `nginx -T`; save any other conf")
    spec = ServerSpec.from_settings(settings, path)
    return Taken(replace(spec, origin=ConfOrigin(variables=settings.environment)))


def _of_running(argument: str, settings: Settings, confinement: Confinement, resources: ExitStack) -> Taken:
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
        origin = replace(origin, texts=copy.texts, root=root / "root", has_other_libc=copy.has_other_libc)
        binary, cwd, variables = copy.binary, copy.cwd, copy.variables
        remarks.append("The paths in this report are those within its container, whose files were copied.")
        if copy.cut_short:
            remarks.append(f"Too large to be copied whole: {', '.join(map(str, copy.cut_short))}.")

    if settings.flags.get("nginx"):
        nginx, origin = None, replace(origin, has_other_libc=False)
        variables.pop("LD_LIBRARY_PATH", None)
    else:
        nginx = _inspected(binary, variables, confinement, master)
    spec = ServerSpec.from_settings(settings, started.conf, nginx)
    for directive in RealConf(started.conf, origin, {}).conf.children("env"):
        if directive.first in started.variables and directive.first not in _SEARCH_PATHS:
            variables[directive.first] = started.variables[directive.first]
    context = replace(spec.context, env={**spec.context.env, **variables})
    if os.access(cwd, os.X_OK):
        context = replace(context, cwd=cwd)
    return Taken(replace(spec, origin=origin, context=context), remarks)


def _inspected(binary: Path, variables: Mapping[str, str], confinement: Confinement, master: int) -> Nginx:
    """The user did not choose this program or its libraries, so even its option -V runs confined."""
    cannot = f"cannot run the binary of process {master} here; name one with --nginx"
    if not _start_of(binary).startswith(_ELF):
        raise ProberError(f"{cannot}\n{binary} is missing, or is no program")
    confinement = replace(confinement, opened=(), is_sealed=True)
    confinement.require_enforced("the binary of a running server could do anything")
    with Supervisor() as supervisor:
        folder = supervisor.make_folder("prober")
        supervisor.prepare_to_confine()
        context = Context(variables, folder, plan=replace(confinement, own=[folder]).plan())
        with (folder / "said").open("w+b") as said:
            job = context.start(supervisor, [binary, "-V"], "version", stdout=said.fileno(), stderr=said.fileno())
            job.wait(_VERSION_SECONDS)
            job.sweep()
            text = os.pread(said.fileno(), 1 << 20, 0).decode(errors="replace")
    try:
        return described_by(text, binary)
    except ProberError as error:
        raise ProberError(f"{cannot}\n{error}") from None
