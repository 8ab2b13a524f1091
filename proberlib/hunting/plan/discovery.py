"""Finds a request for every location of a conf, or the locations that the user's own requests reach."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from proberlib.conf import placeholders
from proberlib.conf.listeners import Listener, listeners
from proberlib.conf.routes import Paths, hosts_for, pattern_of
from proberlib.conf.tree import Conf, Directive
from proberlib.errors import ProberError
from proberlib.hunting.operations.statuses import served
from proberlib.hunting.plan import mixes, obstacles
from proberlib.hunting.plan.survey import Survey, Visit
from proberlib.hunting.plan.workload import Base, PathWorkload, Seen, Workload
from proberlib.server.boot import boot
from proberlib.server.spec import ServerSpec
from proberlib.traffic.request import Request
from proberlib.verdict.coverage import Locations
from proberlib.verdict.findings import ConfPlace

# `keepalive` holds a connection to each location in each protocol, and nginx may keep one to its upstream.
_SLOTS_FOR_A_PART = 4
_DEFAULT_SLOTS = 512
_NESTED_LOCATION = re.compile(r"(^|[;{}\n])\s*location\s")
_OF_THE_FLAG = ConfPlace("", "/", "--location", 1, 0)
_REDIRECTS = range(300, 400)


class Discovered(NamedTuple):
    workloads: Sequence[Workload]
    locations: Locations = Locations()
    width: int = mixes.WIDEST
    """How many workloads the server has room for in one trial."""
    passes_to_itself: bool = False
    """Whether a request can go from one of the conf's servers to another."""


class _Door(NamedTuple):
    """A way into one server."""

    listener: int
    """Its number among the conf's listeners. Its port differs from boot to boot."""
    host: str | None


def discover(
    spec: ServerSpec, given: Sequence[Workload], root: PathWorkload | None, expected: Collection[int]
) -> Discovered:
    """With a `root`, the workload for `/`, every location also gets a request of its base."""
    is_logged = any(workload.seen for workload in given)
    plain = _distinct([root, *given]) if root else given
    if spec.is_minimal and not (root and _NESTED_LOCATION.search(spec.location)):
        return _all_in(_OF_THE_FLAG, plain) if is_logged else Discovered(plain)
    template = None if spec.is_real_conf else spec.conf_file
    if template and (place := _only_place(placeholders.preview(template, spec.location, spec.http))):
        return _all_in(place, plain)
    try:
        survey = Survey(spec)
    except ProberError as error:
        # An error in the user's own conf comes first.
        boot(spec).close()
        if root and spec.is_real_conf:
            raise ProberError(f"cannot learn which requests reach which locations; name a --path\n{error}") from None
        return Discovered([replace(workload, seen=None) for workload in plain])
    with closing(survey):
        finder = _Finder(survey, spec, expected)
        workloads = finder.derive(root) if root else []
        workloads = _distinct([*workloads, *map(finder.follow, given)])
        if not root:
            finder.note_the_unreached(workloads)
        is_derived = root is not None or is_logged
        expects_redirects = any(status in _REDIRECTS for status in expected)
        locations = Locations(
            finder.obstacles,
            is_surveyed=True,
            is_derived=is_derived,
            needs_more_than_redirects=is_derived and spec.is_real_conf and not expects_redirects,
        )
        return Discovered(workloads, locations, _width(survey), survey.passes_to_itself)


def _distinct(workloads: Sequence[Workload]) -> list[Workload]:
    """A log may hold a request that is derived from the conf too."""
    kept: list[Workload] = []
    sent = set()
    for workload in workloads:
        if not workload.seen or (workload.listener, workload.requests) not in sent:
            kept.append(workload)
        sent.add((workload.listener, workload.requests))
    return kept


def _likeness(blocks: Sequence[Directive]) -> str:
    """Their own directives, without the paths, hosts and numbers in which like locations differ."""
    own = (directive for block in dict.fromkeys(blocks) for directive in block.children() if directive.span)
    words = [word for one in own for word in (*one.written, one.script or "") if one.name != "location"]
    return (
        re.sub(r"\d+", "", " ".join(word for word in words if "/" not in word or "\n" in word or " " in word)) or "none"
    )


def _all_in(place: ConfPlace, given: Sequence[Workload]) -> Discovered:
    locations = Locations({place: None}, is_derived=any(workload.seen for workload in given))
    return Discovered([replace(workload, places=(place,), likeness=place.location) for workload in given], locations)


def _only_place(template: Conf) -> ConfPlace | None:
    """Where every request must end, if there is such a place. Then nginx need not be asked."""
    block, *others = obstacles.places_in(template) or [template]
    takes_all = block.name == "server" or (block.name == "location" and pattern_of(block) == ("", "/"))
    return obstacles.place_of(block, template, 0, 0) if takes_all and not others else None


def _width(survey: Survey) -> int:
    conf = survey.conf
    slots = _SLOTS_FOR_A_PART * 2 if survey.passes_to_itself else _SLOTS_FOR_A_PART
    limits = [conf.value("worker_rlimit_nofile") or ""]
    limits += [events.value("worker_connections") or str(_DEFAULT_SLOTS) for events in conf.blocks("events")]
    room = [(int(limit) - len(listeners(conf))) // slots for limit in limits if limit.isdecimal()]
    return max(1, min([mixes.WIDEST, *room]))


class _Finder:
    def __init__(self, survey: Survey, spec: ServerSpec, expected: Collection[int]) -> None:
        conf, main = survey.conf, survey.server.endpoint
        self._survey = survey
        self._is_real = spec.is_real_conf
        self._expected = expected
        self._listeners = listeners(conf)
        self._endpoints = survey.server.endpoints
        self._main = self._endpoints.index(main)
        self._servers = [*conf.blocks("http", "server"), *conf.blocks("stream", "server")]
        self._numbers: dict[Directive, list[int]] = {}
        """For each server, the listeners that can reach it, the best first."""
        for number, listener in enumerate(self._listeners):
            if listener.is_udp or not listener.port:
                continue
            for server in listener.servers:
                self._numbers.setdefault(server, []).append(number)
        for server, numbers in self._numbers.items():
            numbers.sort(key=partial(self._preference, server))
        self._behind: dict[_Door, Directive | None] = {}
        self._redirecting: set[_Door] = set()
        self._paths = Paths(survey.server.folder)
        self._place_of: dict[Directive, ConfPlace] = {}
        self.obstacles: dict[ConfPlace, str | None] = {}
        for number, block in enumerate(obstacles.places_in(conf)):
            place = obstacles.place_of(block, conf, main.port, number)
            if spec.is_minimal:
                # The user has no such file to look at.
                place = place._replace(file=_OF_THE_FLAG.file, line=_OF_THE_FLAG.line)
            self._place_of[block] = place
            self.obstacles[place] = obstacles.in_conf(block, self._is_real)

    def _preference(self, server: Directive, number: int) -> tuple[bool, ...]:
        """Of a server's listeners, the one that runs the most code comes first. In a template, that of @PORT@."""
        listener: Listener = self._listeners[number]
        return not self._is_real and number != self._main, not listener.tls, not listener.has_http2_for(server)

    def derive(self, root: PathWorkload) -> list[Workload]:
        found: list[Workload] = [one for server in self._servers for one in self._derive_for(server, root.base)]
        # What is done to the server as a whole uses the first.
        found.sort(key=lambda workload: workload.seen is not Seen.SERVED)
        if not self._is_real:
            # A template's `/` gets a full trial of its own, however many locations there are beside it.
            same = [one for one in found if one.listener == self._main and one.requests == root.requests]
            is_served = bool(same) and same[0].seen is Seen.SERVED
            alone = replace(self.follow(root), listener=self._main, seen=Seen.ALONE, is_guessed=not is_served)
            found = [alone, *(one for one in found if one not in same)]
        names = Counter(workload.name for workload in found)
        for index, workload in enumerate(found):
            if names[workload.name] > 1:
                found[index] = replace(workload, name=f"{workload.name} on {self._address(workload.listener or 0)}")
        return found

    def _derive_for(self, server: Directive, base: Base) -> Iterator[PathWorkload]:
        blocks = [block for block in (server, *server.walk("location")) if block in self._place_of]
        doors = self._doors(server, base.host)
        if not doors:
            self._note(blocks, obstacles.no_way_in(server, server in self._numbers, base.host))
        elif server.context == ("stream",):
            for door in self._one_of_each_kind(doors):
                name, places = f"stream {self._address(door.listener)}", self._places([server])
                session = PathWorkload(
                    name=name, path="/", base=base, listener=door.listener, places=places, seen=Seen.ALONE
                )
                # An echo answers anything, but a server of the conf may turn our message down.
                yield replace(session, is_guessed=self._survey.passes_to_itself)
        else:
            found = []
            for block in blocks:
                if obstacles.takes_requests(block, self._is_real) and (aimed := self._aim_at(block, doors, base)):
                    found.append(aimed)
            # A server that answers before it chooses a location still runs code.
            if not found and self._locate(doors[0], base.for_path("/")).landing is None:
                found = [self._tried(doors[0], "/", base)[1]]
            yield from found
            yield from self._on_other_listeners(found, doors, base)

    def _doors(self, server: Directive, host: str | None) -> list[_Door]:
        """For each of its listeners, a host that leads to it there. One that it merely redirects comes last."""
        if server.context == ("stream",):
            return [_Door(number, host) for number in self._numbers.get(server, ())]
        hosts: list[str | None] = [host]
        if not host:
            # A template is first tried with no host at all.
            hosts = [*hosts_for(server)] if self._is_real else [None, *hosts_for(server)]
        doors = []
        for number in self._numbers.get(server, ()):
            opening = [_Door(number, name) for name in hosts if self._opens(_Door(number, name), server)]
            if opening:
                doors.append(min(opening, key=lambda door: door in self._redirecting))
        return doors

    def _opens(self, door: _Door, server: Directive) -> bool:
        if door not in self._behind:
            visit = self._locate(door, Request())
            if (trail := visit.trail) and not visit.locations and visit.status in _REDIRECTS:
                self._redirecting.add(door)
            # If nginx crashes or hangs before it chooses a location, a trial must go there and report it.
            self._behind[door] = server if trail is None else next(iter(trail), None)
        return self._behind[door] is server

    def _aim_at(self, block: Directive, doors: Sequence[_Door], base: Base) -> PathWorkload | None:
        """Of the requests that land there, one that is served, else one that is redirected, else any."""
        paths, missed = self._paths.to(block), None
        for door in doors:
            landed: list[tuple[int, PathWorkload]] = []
            for path in paths:
                located = self._locate(door, base.for_path(path))
                if located.trail is None:
                    return None
                if block.name == "location" and located.landing is not block:
                    missed = missed or obstacles.missed(path, located.status, located.landing)
                    continue
                landed.append(self._tried(door, path, base, block))
                status, workload = landed[-1]
                if workload.seen is not Seen.REFUSED and status not in _REDIRECTS:
                    return workload
            if landed:
                status, workload = min(landed, key=lambda tried: tried[1].seen is Seen.REFUSED)
                if workload.seen is Seen.REFUSED and (lack := obstacles.lack(block, status, self._paths)):
                    self._note([block], lack)
                return workload
        self._note([block], missed or "no example of a path was found for it")
        return None

    def _on_other_listeners(
        self, found: list[PathWorkload], doors: Sequence[_Door], base: Base
    ) -> Iterator[PathWorkload]:
        """One request for each protocol that the server takes and no location's request uses."""
        used = {self._kind(workload.listener or 0) for workload in found}
        for path in [workload.path for workload in found if workload.seen is Seen.SERVED][:1]:
            for door in self._one_of_each_kind(doors):
                if self._kind(door.listener) not in used:
                    yield self._tried(door, path, base)[1]

    def _tried(self, door: _Door, path: str, base: Base, aim: Directive | None = None) -> tuple[int, PathWorkload]:
        """A request's status, and the workload that repeats it."""
        base = base._replace(host=door.host)
        visit = self._survey.visit(door.listener, base.for_path(path))
        seen = self._how_it_fared(visit)
        if aim and seen is Seen.HELD:
            self._note([aim], "it keeps clients waiting; use --op hold")
        name = f"{door.host or ''}{path}" if len(self._servers) > 1 else path
        places = self._places([*filter(None, [aim]), *(visit.trail or ())])
        workload = PathWorkload(
            name=name, path=path, is_guessed=True, base=base, listener=door.listener, places=places, seen=seen
        )
        likeness = _likeness([*filter(None, [aim]), *visit.locations])
        return visit.status, replace(workload, likeness=likeness, has_http2_off=self._has_http2_off(door, visit))

    def _has_http2_off(self, door: _Door, visit: Visit) -> bool:
        listener = self._listeners[door.listener]
        server = visit.trail[0] if visit.trail else self._behind.get(door)
        return server is not None and listener.http2 and not listener.has_http2_for(server)

    def note_the_unreached(self, workloads: Sequence[Workload]) -> None:
        reached = {place for workload in workloads for place in workload.places}
        unreached = [block for block, place in self._place_of.items() if place not in reached]
        self._note(unreached, "none of the given requests goes there")

    def follow(self, workload: Workload) -> Workload:
        """In a template the listener is that of @PORT@. In a real conf it is the first where the request is served."""
        doors = self._doors_for(workload.requests[0]) if self._is_real else []
        tried = []
        for door in doors or [_Door(self._main, None)]:
            if self._endpoints[door.listener].protocol == "stream":
                return replace(workload, places=self._places(self._listeners[door.listener].servers[:1]))
            aimed = workload.with_default_host(door.host)
            located = [self._survey.locate(door.listener, request) for request in aimed.requests]
            visits = [self._survey.visit(door.listener, request) for request in aimed.requests]
            places = self._places([block for visit in (*located, *visits) for block in visit.trail or ()])
            seen = self._how_it_fared(visits[0]) if workload.seen else None
            likeness = _likeness([block for visit in visits for block in visit.locations])
            aimed = replace(aimed, has_http2_off=self._has_http2_off(door, visits[0]))
            tried.append(replace(aimed, listener=door.listener, seen=seen, places=places, likeness=likeness))
            if visits[0].trail is None or self._is_served(visits[0]):
                return tried[-1]
        return tried[0]

    def _doors_for(self, request: Request) -> list[_Door]:
        """Servers that have the request's host as a name are best, and then those with a location meant for it."""
        ranks = {}
        for server in self._survey.conf.blocks("http", "server"):
            for door in self._doors(server, request.host)[:1]:
                is_default = server is self._listeners[door.listener].default_server
                is_stranger = bool(request.host) and is_default and request.host not in hosts_for(server)
                landing = self._locate(door, request).landing
                ranks[door] = is_stranger, landing is None, landing is not None and pattern_of(landing) == ("", "/")
        best = min(ranks.values(), default=None)
        return [door for door, rank in ranks.items() if rank == best]

    def _locate(self, door: _Door, request: Request) -> Visit:
        return self._survey.locate(door.listener, request._replace(host=door.host))

    def _how_it_fared(self, visit: Visit) -> Seen:
        if visit.trail is None:
            return Seen.HELD if visit.is_held else Seen.ALONE
        return Seen.SERVED if self._is_served(visit) else Seen.REFUSED

    def _is_served(self, visit: Visit) -> bool:
        return bool(served(Counter([visit.status]), self._expected))

    def _places(self, trail: Sequence[Directive]) -> tuple[ConfPlace, ...]:
        return tuple(dict.fromkeys(self._place_of[block] for block in trail if block in self._place_of))

    def _note(self, blocks: Sequence[Directive], obstacle: str) -> None:
        for block in blocks:
            place = self._place_of[block]
            self.obstacles[place] = self.obstacles[place] or obstacle

    def _kind(self, listener: int) -> tuple[object, ...]:
        endpoint = self._endpoints[listener]
        return endpoint.tls, endpoint.protocols, endpoint.proxy_protocol

    def _one_of_each_kind(self, doors: Sequence[_Door]) -> list[_Door]:
        first_of_kind: dict[object, _Door] = {}
        for door in doors:
            first_of_kind.setdefault(self._kind(door.listener), door)
        return list(first_of_kind.values())

    def _address(self, listener: int) -> str:
        return obstacles.address_of(self._listeners[listener].directives[0], self._endpoints[self._main].port)
