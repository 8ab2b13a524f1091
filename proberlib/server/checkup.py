"""What this host can measure and enforce, found by trying each thing on a throwaway nginx."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

from proberlib.building import sources
from proberlib.building.packages import has_apt
from proberlib.building.shell import find_compiler
from proberlib.errors import CheckFailed, ProberError
from proberlib.probe import gauges
from proberlib.probe.gauges import Unavailable, UnavailableKind
from proberlib.probe.snapshot import Snapshot
from proberlib.process import kernel
from proberlib.process.bounded import describe_mechanism, run_bounded
from proberlib.process.confinement import Confinement
from proberlib.process.isolation import why_not_isolate
from proberlib.server import cures
from proberlib.server.binary import Nginx, find_nginx
from proberlib.server.boot import OwnServer, boot
from proberlib.server.instruments import memcheck_command
from proberlib.server.reload import reload
from proberlib.server.spec import ServerSpec
from proberlib.settings import Settings
from proberlib.trace.dwarf import has_lines
from proberlib.trace.frames import describe
from proberlib.trace.stack import Stack, Untraceable
from proberlib.trace.tracee import Thread, Tracee, Watcher
from proberlib.trace.tracer import Tracer
from proberlib.traffic.request import NO_STATUS

# Without a zone there would be no telling whether zones can be read.
_ZONE = "limit_req_zone $binary_remote_addr zone=proberlib_doctor:64k rate=1r/s;"
# The bundled scenarios skip the checks of any other section, but fail without one of these.
_ESSENTIAL = ("fds", "connections", "timers", "pool")
_TROUBLES = (ProberError, CheckFailed, OSError)
_FOR_NAMESPACES = (
    "allow user namespaces (Ubuntu: sysctl kernel.apparmor_restrict_unprivileged_userns=0; "
    "a container: a profile that permits unshare and mount)"
)


class Diagnosis(NamedTuple):
    state: Literal["ok", "gap", "fail"]
    """A gap leaves a few checks out. A failure stops scenarios and hunts."""
    subject: str
    detail: str
    cure: str | None = None


def examine(settings: Settings) -> Iterator[Diagnosis]:
    yield from _server(settings)
    yield _memory_limit()
    yield _valgrind()
    if bash := shutil.which("bash"):
        yield Diagnosis("ok", "bash", bash)
    else:
        yield Diagnosis("gap", "bash", "not found, so no driver.sh or env file can run", "apt-get install bash")


def _server(settings: Settings) -> Iterator[Diagnosis]:
    try:
        nginx = find_nginx(settings)
    except _TROUBLES as error:
        yield Diagnosis("fail", "nginx", str(error), cures.for_nginx(error))
        return
    yield Diagnosis("ok", "nginx", f"{nginx.flavor} {nginx.version} at {nginx.path}")
    yield _building(nginx, settings)
    try:
        with _boot(ServerSpec.from_settings(settings)) as server:
            yield from _running_server(server)
    except _TROUBLES as error:
        yield Diagnosis("fail", "server", str(error), cures.for_boot(error))


def _building(nginx: Nginx, settings: Settings) -> Diagnosis:
    """It fetches nothing."""
    target = nginx.as_target()
    cannot = "a module's folder cannot be built"
    try:
        compiler = find_compiler(settings.environment)
    except ProberError:
        return Diagnosis(
            "gap", "building", f"{cannot} without a C compiler and make", "apt-get install build-essential"
        )
    try:
        installed = sources.installed_sources(target, settings)
    except ProberError as error:
        return Diagnosis("gap", "building", f"{cannot}: {error}", sources.how_to_get_sources(target))
    if installed:
        return Diagnosis("ok", "building", f"a module's folder can be built, with {compiler.name} and {installed}")
    if nginx.flavor == "nginx" and has_apt(settings.environment):
        detail = f"with {compiler.name}; the first build fetches nginx-dev, which must be of version {nginx.version}"
        return Diagnosis("ok", "building", detail)
    cure = f"install the development package of this nginx, or {sources.how_to_get_sources(target)}"
    return Diagnosis("gap", "building", f"{cannot} without the sources of {nginx.flavor} {nginx.version}", cure)


def _running_server(server: OwnServer) -> Iterator[Diagnosis]:
    status = server.get("/").status
    if status == NO_STATUS:
        cure = "see why with `proberlib hunt` and the same flags, or give a --location that answers"
        yield Diagnosis("fail", "server", "nginx starts, but closes the connection without answering GET /", cure)
        return
    yield Diagnosis("ok", "boot", f"it starts, and GET / answers {status}")
    yield from _gauges(server.snapshot(None), server.spec.nginx.path)
    yield _tracing(server)
    try:
        reload(server, drain=True)
    except _TROUBLES as error:
        yield Diagnosis("fail", "reload", str(error), cures.for_reload(error))
    else:
        yield Diagnosis("ok", "reload", "new workers take over, and the old ones exit")
    yield _confinement(server.spec)


def _confinement(spec: ServerSpec) -> Diagnosis:
    means = kernel.means()
    confinement = Confinement(is_sealed=True, has_private_network=not why_not_isolate())
    try:
        boot(replace(spec, confinement=Confinement(allow_unisolated=True))).close()
    except ProberError as error:
        cure = "if a module must write to a folder while it starts, give a hunt --allow-write DIR"
        return Diagnosis("gap", "confinement", f"a confined server does not start: {error}", cure)

    if not (confinement.guards_files and confinement.guards_sockets):
        detail = f"none to rely on, with {means.lacks()}. A hunt refuses suites, and confs that could do harm"
        return Diagnosis("gap", "confinement", detail, f"{_FOR_NAMESPACES}, or use a kernel with Landlock and seccomp")
    detail = f"by {means.names()}: a hunted server can change none of your files"
    if not means.has_mounts:
        detail += f". With {means.lacks()}, it has no throwaway layers, and a suite's blocks take turns"
        return Diagnosis("gap", "confinement", detail, _FOR_NAMESPACES)
    if not means.landlock_abi:
        detail += ". With no Landlock, it can still write to a named pipe"
        return Diagnosis("gap", "confinement", detail, "use Linux 5.13 or later, with `landlock` in its lsm= option")
    return Diagnosis("ok", "confinement", detail)


def _boot(spec: ServerSpec) -> OwnServer:
    # A build may lack the limit_req module. Any other fault shows again without the zone.
    with suppress(ProberError):
        return boot(replace(spec, http=f"{spec.http}\n{_ZONE}"))
    return boot(spec)


def _gauges(snapshot: Snapshot, nginx: Path) -> Iterator[Diagnosis]:
    readable = []
    unreadable: dict[tuple[str, UnavailableKind], list[gauges.Gauge]] = {}
    for gauge in gauges.ALL:
        value = snapshot[gauge.path]
        if isinstance(value, Unavailable):
            unreadable.setdefault((value.reason, value.kind), []).append(gauge)
        else:
            readable.append(gauge.path)
    yield Diagnosis("ok", "gauges", f"{len(readable)} of {len(gauges.ALL)} can be read: {', '.join(readable)}")
    for (reason, kind), group in unreadable.items():
        detail = f"{', '.join(gauge.path for gauge in group)} cannot be read: {reason}"
        is_essential = any(gauge.section in _ESSENTIAL for gauge in group)
        yield Diagnosis("fail" if is_essential else "gap", "gauges", detail, cures.for_gauges(kind, nginx))


class _RequestWatcher(Watcher):
    def __init__(self) -> None:
        self.stack: Stack = ()

    def attach(self, process: Tracee) -> None:
        process.hook_nginx({"ngx_http_handler": self._record})

    def _record(self, thread: Thread) -> None:
        self.stack = describe(thread.trail().places)


def _tracing(server: OwnServer) -> Diagnosis:
    watcher, cure = _RequestWatcher(), "remove that obstacle; until then, a hunt still finds leaks by their gauges"
    try:
        with Tracer(server.master(), [worker.pid for worker in server.snapshot(["pid"]).workers], [watcher]):
            server.get("/")
    except Untraceable as reason:
        return Diagnosis("gap", "tracing", f"a hunt will name no stacks: {reason}", cure)
    if len(watcher.stack) < 2:
        cure = "build nginx without -fno-asynchronous-unwind-tables, and keep its .eh_frame"
        return Diagnosis("gap", "tracing", "nginx can be traced, but its stack cannot be followed", cure)
    files = [server.spec.nginx.path, *server.spec.modules]
    bare = ", ".join(file.name for file in files if not has_lines(os.path.realpath(file)))
    detail = f"without lines in {bare} (build with -g, or install the -dbgsym package)" if bare else "with lines"
    return Diagnosis("ok", "tracing", f"a hunt can name stacks, {detail}")


def _memory_limit() -> Diagnosis:
    advice = describe_mechanism()
    detail = f"{advice.mechanism or 'none'}: with --max-memory 512M, {advice.note}"
    return Diagnosis("gap" if advice.cure else "ok", "memory limit", detail, advice.cure)


def _valgrind() -> Diagnosis:
    try:
        # It is often installed yet cannot start, for want of the C library's symbols.
        tried = run_bounded([*memcheck_command(), "--quiet", "true"], timeout=60)
    except ProberError:
        return Diagnosis("gap", "valgrind", "not installed, so --valgrind cannot be used", "apt-get install valgrind")
    if tried.returncode != 0:
        said = next(filter(str.strip, tried.stderr.splitlines()), tried.line())
        return Diagnosis("gap", "valgrind", f"it cannot run a program: {said}", cures.for_valgrind(tried.stderr))
    return Diagnosis("ok", "valgrind", f"{shutil.which('valgrind')} runs")
