"""What this host can measure and enforce, found by trying each thing on a throwaway nginx."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Literal, NamedTuple

from proberlib.errors import CheckFailed, ProberError
from proberlib.probe import gauges
from proberlib.probe.gauges import Unavailable
from proberlib.probe.snapshot import Snapshot
from proberlib.process.bounded import describe_mechanism, run_bounded
from proberlib.server.binary import find_nginx
from proberlib.server.boot import OwnServer, boot
from proberlib.server.instruments import memcheck_command
from proberlib.server.reload import reload
from proberlib.server.spec import ServerSpec
from proberlib.settings import Settings
from proberlib.traffic.request import NO_STATUS

# Without a zone there would be no telling whether zones can be read.
_ZONE = "limit_req_zone $binary_remote_addr zone=proberlib_doctor:64k rate=1r/s;"
# The bundled scenarios skip the checks of any other section, but fail without one of these.
_ESSENTIAL = ("fds", "connections", "timers", "pool")
_CURES = {
    "does not allocate from glibc": "to count heap blocks, use a build with glibc's own allocator and no sanitizer",
    "does not run on glibc": "to count heap blocks, use a glibc system, such as a Debian container",
    "GLIBC_TUNABLES": "leave out --no-tunables and PROBER_TUNABLES=0",
    "no shared-memory zone": "declare one of your module's zones with --http, to try them",
    "ptrace": "allow ptrace of one's own children: kernel.yama.ptrace_scope 0 or 1, or --cap-add SYS_PTRACE in Docker",
    "came to rest": "give a slow host more time, with PROBER_TIMEOUT_SCALE=10",
    "": "name a 64-bit build that can load dynamic modules with --nginx, or give your module an in-worker probe",
}


class Finding(NamedTuple):
    state: Literal["ok", "gap", "fail"]
    """A gap leaves a few checks out. A failure stops scenarios and hunts."""
    subject: str
    detail: str
    cure: str | None = None


def examine(settings: Settings) -> Iterator[Finding]:
    yield from _server(settings)
    yield _memory_limit()
    yield _valgrind()
    if bash := shutil.which("bash"):
        yield Finding("ok", "bash", bash)
    else:
        yield Finding("gap", "bash", "not found, so no driver.sh or env file can run", "apt-get install bash")


def _server(settings: Settings) -> Iterator[Finding]:
    try:
        nginx = find_nginx(settings)
    except ProberError as error:
        cure = "apt-get install nginx, or name a binary with --nginx or PROBER_NGINX"
        yield Finding("fail", "nginx", str(error).partition(": install one")[0], cure)
        return
    yield Finding("ok", "nginx", f"{nginx.flavor} {nginx.version} at {nginx.path}")
    try:
        with _boot(ServerSpec.from_settings(settings)) as server:
            if (status := server.get("/").status) == NO_STATUS:
                raise ProberError("nginx starts, but closes the connection without answering GET /")
            yield Finding("ok", "boot", f"it starts, and GET / answers {status}")
            yield from _gauges(server.snapshot(None))
            reload(server, drain=True)
            yield Finding("ok", "reload", "new workers take over, and the old ones exit")
    except (ProberError, CheckFailed, OSError) as error:
        cure = "mend what it says; a module must be built for this very nginx version, or both with --with-compat"
        yield Finding("fail", "server", str(error), cure)


def _boot(spec: ServerSpec) -> OwnServer:
    # A build may lack the limit_req module. Any other fault shows again without the zone.
    with suppress(ProberError):
        return boot(replace(spec, http=f"{spec.http}\n{_ZONE}"))
    return boot(spec)


def _gauges(snapshot: Snapshot) -> Iterator[Finding]:
    by_reason: dict[str | None, list[gauges.Gauge]] = {None: []}
    for gauge in gauges.ALL:
        value = snapshot[gauge.path]
        by_reason.setdefault(value.reason if isinstance(value, Unavailable) else None, []).append(gauge)
    for reason, group in by_reason.items():
        names = ", ".join(gauge.path for gauge in group)
        if reason is None:
            yield Finding("ok", "gauges", f"{len(group)} of {len(gauges.ALL)} can be read: {names}")
        else:
            cure = next(cure for sign, cure in _CURES.items() if sign in reason.replace("PTRACE", "ptrace"))
            is_essential = any(gauge.section in _ESSENTIAL for gauge in group)
            yield Finding("fail" if is_essential else "gap", "gauges", f"{names} cannot be read: {reason}", cure)


def _memory_limit() -> Finding:
    advice = describe_mechanism()
    detail = f"{advice.mechanism or 'none'}: with --max-memory 512M, {advice.note}"
    return Finding("gap" if advice.cure else "ok", "memory limit", detail, advice.cure)


def _valgrind() -> Finding:
    cure = "apt-get install valgrind libc6-dbg"
    try:
        # It is often installed yet cannot start, for want of the C library's symbols.
        tried = run_bounded([*memcheck_command(), "--quiet", "true"], timeout=60)
    except ProberError:
        return Finding("gap", "valgrind", "not installed, so --valgrind cannot be used", cure)
    if tried.returncode != 0:
        said = next(filter(str.strip, tried.stderr.splitlines()), tried.line())
        return Finding("gap", "valgrind", f"it cannot run a program: {said}", cure)
    return Finding("ok", "valgrind", f"{shutil.which('valgrind')} runs")
