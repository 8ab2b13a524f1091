"""Asks nginx itself where a request goes, so that we need no copy of its rules for hosts, locations and rewrites.

The conf is booted once with a marker in each server and location. The servers that are measured have none.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import NamedTuple

from proberlib.conf import outbound
from proberlib.conf.tree import Conf, Directive
from proberlib.hunting.measure import progress
from proberlib.probe import procfs
from proberlib.server.boot import OwnServer, boot
from proberlib.server.spec import ServerSpec
from proberlib.traffic.dial import ask
from proberlib.traffic.request import NO_STATUS, Request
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

    @property
    def locations(self) -> list[Directive]:
        return [block for block in self.trail or () if block.name == "location"]

    @property
    def landing(self) -> Directive | None:
        """For a request that was to stop at its first location: that location, if it did."""
        return self.locations[0] if self.status == _STOPPED and self.locations else None


class Survey:
    def __init__(self, spec: ServerSpec) -> None:
        self._spec = replace(spec, edits=[*spec.edits, _mark])
        self._numbers = count(1)
        self._start()
        self.conf = self.server.conf
        """The tree of the first boot, to which every trail refers."""
        self._blocks = _marked(self.conf)
        self.passes_to_itself = outbound.passes_to_itself(self.conf)

    def _start(self) -> None:
        self.server: OwnServer = boot(self._spec)
        self._read_up_to = 0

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
            logged = sorted([*logged, *self._logged(number)], key=lambda words: int(words[0]))
        return Visit(status, [self._blocks[int(word)] for words in logged for word in words[1:] if word.isdigit()])

    def _logged(self, number: int) -> list[list[bytes]]:
        """Of each new line for that request: the connection's number, and then the trail."""
        found = []
        with suppress(FileNotFoundError), (self.server.folder / _LOG).open("rb") as log:
            log.seek(self._read_up_to)
            while (line := log.readline()).endswith(b"\n"):
                self._read_up_to += len(line)
                if line.startswith(b"%d " % number):
                    found.append(line.split()[1:])
        return found

    def close(self) -> None:
        self.server.close()


def _marked(conf: Conf) -> list[Directive]:
    return [block for server in conf.blocks("http", "server") for block in (server, *server.walk("location"))]


def _mark(conf: Conf) -> None:
    for number, block in enumerate(_marked(conf)):
        if block.body is None:
            continue
        if block.name == "location":
            stop = block.add("if", "($http_x_proberlib_stop)", why=_WHY, at_start=True, block=True)
            stop.add("return", str(_STOPPED), why=_WHY)
        block.add("set", _TRAIL, f"{_TRAIL} {number}", why=_WHY, at_start=True)
    if not _marked(conf):
        return
    for http in conf.blocks("http"):
        for directive in list(http.walk("access_log", "log_subrequest")):
            directive.remove(why=_WHY)
        http.add("log_format", "proberlib_survey", f"$http_x_proberlib $connection {_TRAIL}", why=_WHY)
        http.add("access_log", _LOG, "proberlib_survey", why=_WHY)
