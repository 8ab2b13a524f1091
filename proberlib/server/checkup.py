"""What this host can measure and enforce, found by trying each thing on a throwaway nginx."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

from proberlib.errors import CheckFailed, ProberError
from proberlib.probe import gauges
from proberlib.probe.gauges import Unavailable
from proberlib.probe.snapshot import Snapshot
from proberlib.process.bounded import describe_mechanism, run_bounded
from proberlib.server import cures
from proberlib.server.binary import find_nginx
from proberlib.server.boot import OwnServer, boot
from proberlib.server.instruments import memcheck_command
from proberlib.server.reload import reload
from proberlib.server.spec import ServerSpec
from proberlib.settings import Settings
from proberlib.trace.frames import describe
from proberlib.trace.lines import has_lines
from proberlib.trace.stack import Stack, Untraceable
from proberlib.trace.tracee import Thread, Tracee, Watcher
from proberlib.trace.tracer import Tracer
from proberlib.traffic.request import NO_STATUS

# Without a zone there would be no telling whether zones can be read.
_ZONE = "limit_req_zone $binary_remote_addr zone=proberlib_doctor:64k rate=1r/s;"
# The bundled scenarios skip the checks of any other section, but fail without one of these.
_ESSENTIAL = ("fds", "connections", "timers", "pool")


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
    subject, table = "nginx", cures.NGINX
    try:
        nginx = find_nginx(settings)
        yield Diagnosis("ok", subject, f"{nginx.flavor} {nginx.version} at {nginx.path}")
        subject, table = "server", cures.BOOT
        with _boot(ServerSpec.from_settings(settings)) as server:
            if (status := server.get("/").status) == NO_STATUS:
                raise ProberError("nginx starts, but closes the connection without answering GET /")
            yield Diagnosis("ok", "boot", f"it starts, and GET / answers {status}")
            yield from _gauges(server.snapshot(None), nginx.path)
            yield _tracing(server)
            subject, table = "reload", cures.RELOAD
            reload(server, drain=True)
            yield Diagnosis("ok", subject, "new workers take over, and the old ones exit")
    except (ProberError, CheckFailed, OSError) as error:
        trouble = str(error).partition(": install one")[0]
        yield Diagnosis("fail", subject, trouble, cures.cure(table, trouble))


def _boot(spec: ServerSpec) -> OwnServer:
    # A build may lack the limit_req module. Any other fault shows again without the zone.
    with suppress(ProberError):
        return boot(replace(spec, http=f"{spec.http}\n{_ZONE}"))
    return boot(spec)


def _gauges(snapshot: Snapshot, nginx: Path) -> Iterator[Diagnosis]:
    by_reason: dict[str | None, list[gauges.Gauge]] = {None: []}
    for gauge in gauges.ALL:
        value = snapshot[gauge.path]
        by_reason.setdefault(value.reason if isinstance(value, Unavailable) else None, []).append(gauge)
    for reason, group in by_reason.items():
        names = ", ".join(gauge.path for gauge in group)
        if reason is None:
            yield Diagnosis("ok", "gauges", f"{len(group)} of {len(gauges.ALL)} can be read: {names}")
        else:
            cure = cures.for_gauges(reason, nginx)
            is_essential = any(gauge.section in _ESSENTIAL for gauge in group)
            yield Diagnosis("fail" if is_essential else "gap", "gauges", f"{names} cannot be read: {reason}", cure)


class _RequestWatcher(Watcher):
    def __init__(self) -> None:
        self.stack: Stack = ()

    def attach(self, process: Tracee) -> None:
        process.hook_nginx({"ngx_http_handler": self._record})

    def _record(self, thread: Thread) -> None:
        self.stack = describe(thread.trail().places)


def _tracing(server: OwnServer) -> Diagnosis:
    watcher, cure = _RequestWatcher(), "remove that obstacle, or hunt with --no-trace: the verdicts are the same"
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
        trouble = "not installed, so --valgrind cannot be used"
        return Diagnosis("gap", "valgrind", trouble, cures.cure(cures.VALGRIND, trouble))
    if tried.returncode != 0:
        said = next(filter(str.strip, tried.stderr.splitlines()), tried.line())
        return Diagnosis(
            "gap", "valgrind", f"it cannot run a program: {said}", cures.cure(cures.VALGRIND, tried.stderr)
        )
    return Diagnosis("ok", "valgrind", f"{shutil.which('valgrind')} runs")
