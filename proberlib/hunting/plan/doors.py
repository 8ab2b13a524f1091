"""The listeners and hosts through which a request gets into each server of a conf."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from proberlib.conf.listeners import listeners
from proberlib.conf.routes import hosts_for, pattern_of
from proberlib.conf.tree import Directive
from proberlib.hunting.operations.statuses import REDIRECTS
from proberlib.hunting.plan import obstacles
from proberlib.hunting.plan.survey import Survey, Visit
from proberlib.traffic.request import Request


class Door(NamedTuple):
    """A way into one server."""

    listener: int
    """Its number among the conf's listeners. Its port differs from boot to boot."""
    host: str | None


class Doors:
    def __init__(self, survey: Survey, is_real_conf: bool) -> None:
        self._survey = survey
        self._is_real = is_real_conf
        self.listeners = listeners(survey.conf)
        self._endpoints = survey.server.endpoints
        self.main = self._endpoints.index(survey.server.endpoint)
        self.main_port = survey.server.endpoint.port
        self._numbers: dict[Directive, list[int]] = {}
        """For each server, the listeners that can reach it, the best first."""
        for number, listener in enumerate(self.listeners):
            if listener.is_udp or not listener.port:
                continue
            for server in listener.servers:
                self._numbers.setdefault(server, []).append(number)
        for server, numbers in self._numbers.items():
            numbers.sort(key=partial(self._preference, server))
        self._behind: dict[Door, Directive | None] = {}
        self._redirecting: set[Door] = set()

    def _preference(self, server: Directive, number: int) -> tuple[bool, ...]:
        """Of a server's listeners, the one that runs the most code comes first. In a template, that of @PORT@."""
        listener = self.listeners[number]
        return not self._is_real and number != self.main, not listener.tls, not listener.has_http2_for(server)

    def has_listener(self, server: Directive) -> bool:
        return server in self._numbers

    def into(self, server: Directive, host: str | None) -> list[Door]:
        """For each of its listeners, a host that leads to it there. One that it merely redirects comes last."""
        if server.context == ("stream",):
            return [Door(number, host) for number in self._numbers.get(server, ())]
        hosts: list[str | None] = [host]
        if not host:
            # A template is first tried with no host at all.
            hosts = [*hosts_for(server)] if self._is_real else [None, *hosts_for(server)]
        doors = []
        for number in self._numbers.get(server, ()):
            if door := self._best_of([Door(number, name) for name in hosts], server):
                doors.append(door)
        return doors

    def _best_of(self, doors: Sequence[Door], server: Directive) -> Door | None:
        redirected = None
        for door in doors:
            if self._opens(door, server):
                if door not in self._redirecting:
                    return door
                redirected = redirected or door
        return redirected

    def _opens(self, door: Door, server: Directive) -> bool:
        if door not in self._behind:
            visit = self.locate(door, Request())
            if (trail := visit.trail) and not visit.locations and visit.status in REDIRECTS:
                self._redirecting.add(door)
            # If nginx crashes or hangs before it chooses a location, a trial must go there and report it.
            self._behind[door] = server if trail is None else next(iter(trail), None)
        return self._behind[door] is server

    def for_request(self, request: Request) -> list[Door]:
        """Servers that have the request's host as a name are best, and then those with a location meant for it."""
        ranks = {}
        for server in self._survey.conf.blocks("http", "server"):
            for door in self.into(server, request.host)[:1]:
                is_default = server is self.listeners[door.listener].default_server
                is_stranger = bool(request.host) and is_default and request.host not in hosts_for(server)
                landing = self.locate(door, request).landing
                ranks[door] = is_stranger, landing is None, landing is not None and pattern_of(landing) == ("", "/")
        best = min(ranks.values(), default=None)
        return [door for door, rank in ranks.items() if rank == best]

    def locate(self, door: Door, request: Request) -> Visit:
        return self._survey.locate(door.listener, request._replace(host=door.host))

    def has_http2_off(self, door: Door, visit: Visit) -> bool:
        """Whether the server that the visit went to lacks the HTTP/2 which another on its listener has."""
        listener = self.listeners[door.listener]
        server = visit.trail[0] if visit.trail else self._behind.get(door)
        return server is not None and listener.http2 and not listener.has_http2_for(server)

    def kind(self, listener: int) -> tuple[object, ...]:
        endpoint = self._endpoints[listener]
        return endpoint.tls, endpoint.protocols, endpoint.proxy_protocol

    def one_of_each_kind(self, doors: Sequence[Door]) -> list[Door]:
        first_of_kind: dict[object, Door] = {}
        for door in doors:
            first_of_kind.setdefault(self.kind(door.listener), door)
        return list(first_of_kind.values())

    def address(self, listener: int) -> str:
        return obstacles.address_of(self.listeners[listener].directives[0], self.main_port)
