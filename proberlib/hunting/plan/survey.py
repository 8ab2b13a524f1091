"""Asks nginx itself where a request goes, so that we need no copy of its rules for hosts, locations and rewrites.

The conf is booted once with a marker in each server and location. The servers that are measured have none.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import NamedTuple

from proberlib.conf import outbound
from proberlib.conf.supplied import SuppliedFile, Views
from proberlib.conf.tree import Conf, Directive
from proberlib.hunting.measure import progress
from proberlib.hunting.plan import wants
from proberlib.hunting.plan.wants import Want
from proberlib.probe import procfs
from proberlib.server.backends import keep_upstreams_in_use
from proberlib.server.boot import OwnServer, boot
from proberlib.server.spec import ServerSpec
from proberlib.traffic.dial import ask
from proberlib.traffic.request import NO_STATUS, Request
from proberlib.upstream.script import Fault
from proberlib.waiting import wait_until

_LOG = "logs/survey.log"
_TRAIL = "$proberlib_trail"
_STOPPED = 204
_WHY = "the survey"


class Visit(NamedTuple):
    status: int
    trail: list[Directive] | None
    """The server, then each location that the request or its subrequests passed. None if nginx never logged it."""
    is_held: bool = False
    """The client was kept waiting, by a worker that goes on serving others."""
    wants: Sequence[Want] = ()
    """The files that it looked for, in a real conf."""

    @property
    def locations(self) -> list[Directive]:
        return [block for block in self.trail or () if block.name == "location"]

    @property
    def landing(self) -> Directive | None:
        """For a request that was to stop at its first location: that location, if it did."""
        return self.locations[0] if self.status == _STOPPED and self.locations else None


class _LoggedVisit(NamedTuple):
    connection: int
    trail: bytes
    wants: bytes


class Survey:
    def __init__(self, spec: ServerSpec) -> None:
        self._spec = replace(
            spec, edits=[*spec.edits, keep_upstreams_in_use, partial(_mark, with_wants=spec.is_real_conf)]
        )
        self.supplied: list[SuppliedFile] = []
        self.views: Views | None = None
        if spec.is_real_conf:
            self._spec = replace(self._spec, last_edits=[*spec.last_edits, self._make_views])
        self._numbers = count(1)
        self._start()
        self.conf = self.server.conf
        """The tree of the first boot, to which every trail refers."""
        self._blocks = _marked(self.conf)
        self.passes_to_itself = outbound.passes_to_itself(self.conf)
        self.real_roots: dict[Directive, str] = self.views.real_roots if self.views else {}

    def _start(self) -> None:
        self.server: OwnServer = boot(self._spec)
        self._read_up_to = 0

    def _make_views(self, conf: Conf, prefix: Path) -> None:
        self.views = Views(conf, prefix)
        for file in self.supplied:
            self.views.add(file)

    def add_file(self, file: SuppliedFile) -> bool:
        """False if it cannot be added."""
        if self.views is None or not self.views.add(file):
            return False
        self.supplied.append(file)
        return True

    def take_back_file(self) -> None:
        """The one that was added last."""
        assert self.views
        self.views.take_back(self.supplied.pop())

    def locate(self, listener: int, request: Request) -> Visit:
        """The first location answers at once, and runs none of its own directives."""
        return self._send(listener, request.with_default("X-Proberlib-Stop", "1"))

    def visit(self, listener: int, request: Request) -> Visit:
        visit = self._send(listener, request)
        if visit.trail is None:
            visit = visit._replace(is_held=visit.is_held and self._workers_rest())
            # A worker may be stuck.
            self.server.close()
            self._start()
        return visit

    def visit_while_upstreams_fail(self, listener: int, request: Request) -> Visit:
        """Each closes its connection without a reply."""
        for backend in self.server.backends.running.values():
            backend.play(replace(backend.script, faults=[Fault("*", None, "accept_close")]))
        visit = self.visit(listener, request)
        for backend in self.server.backends.running.values():
            backend.play(backend.script)
        return visit

    def _workers_rest(self) -> bool:
        workers = self._workers()
        return not progress.hung(lambda: progress.at_work(workers), self.server.timeout)

    def _workers(self) -> list[int]:
        return procfs.children(self.server.master()) or [self.server.master()]

    def _send(self, listener: int, request: Request) -> Visit:
        number = next(self._numbers)
        request = request._replace(raw=None).numbered(0).with_default("X-Proberlib", str(number))
        try:
            status = ask(self.server.endpoints[listener].preferring("http1"), request, self.server.timeout).status
        except TimeoutError:
            return Visit(NO_STATUS, None, is_held=True)
        except OSError:
            return Visit(NO_STATUS, [])
        # nginx logs a request just after it answers.
        logged = wait_until(lambda: self._logged(number), self.server.timeout, interval=0.001)
        if not logged:
            return Visit(status, None)
        if self.passes_to_itself:
            # Each server that it passed logs a line. The first connection is ours.
            wait_until(lambda: not progress.at_work(self._workers()), self.server.timeout, interval=0.001)
            logged = sorted([*logged, *self._logged(number)])
        trail = [self._blocks[int(word)] for line in logged for word in line.trail.split() if word.isdigit()]
        return Visit(status, trail, wants=[want for line in logged for want in wants.read(line.wants, self._blocks)])

    def _logged(self, number: int) -> list[_LoggedVisit]:
        """The new lines for that request."""
        found = []
        with suppress(FileNotFoundError), (self.server.folder / _LOG).open("rb") as log:
            log.seek(self._read_up_to)
            while (line := log.readline()).endswith(b"\n"):
                self._read_up_to += len(line)
                if line.startswith(b'%d"' % number):
                    _, connection, trail, wanted = line.removesuffix(b"\n").split(b'"')
                    found.append(_LoggedVisit(int(connection), trail, wanted))
        return found

    def close(self) -> None:
        self.server.close()


def _marked(conf: Conf) -> list[Directive]:
    return [block for server in conf.blocks("http", "server") for block in (server, *server.walk("location"))]


def _mark(conf: Conf, *, with_wants: bool) -> None:
    for number, block in enumerate(_marked(conf)):
        if block.body is None:
            continue
        if with_wants:
            wants.mark(block, number, _WHY)
        if block.name == "location":
            stop = block.add("if", "($http_x_proberlib_stop)", why=_WHY, at_start=True, block=True)
            stop.add("return", str(_STOPPED), why=_WHY)
        block.add("set", _TRAIL, f"{_TRAIL} {number}", why=_WHY, at_start=True)
    if not _marked(conf):
        return
    for http in conf.blocks("http"):
        for directive in list(http.walk("access_log", "log_subrequest")):
            directive.remove(why=_WHY)
        # nginx escapes any quote within a value.
        fields = ["$http_x_proberlib", "$connection", _TRAIL, "-"]
        if with_wants:
            fields[-1] = wants.VARIABLE
            for cache in http.walk("open_file_cache"):
                cache.replace("off", why=_WHY)
        http.add("log_format", "proberlib_survey", '"'.join(fields), why=_WHY)
        http.add("access_log", _LOG, "proberlib_survey", why=_WHY)
