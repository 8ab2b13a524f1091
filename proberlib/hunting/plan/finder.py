"""Tries requests on the survey's nginx, and makes a workload of each that is worth repeating."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from http import HTTPStatus
from typing import NamedTuple

from proberlib.conf import gates
from proberlib.conf.routes import Paths, paths_rewritten_in
from proberlib.conf.targets import is_pass
from proberlib.conf.tree import Directive
from proberlib.hunting.operations.statuses import served
from proberlib.hunting.plan import obstacles
from proberlib.hunting.plan.doors import Door, Doors
from proberlib.hunting.plan.supplying import Fortune, Supplier
from proberlib.hunting.plan.survey import Survey, Visit
from proberlib.hunting.plan.workload import Base, PathWorkload, Seen, Workload
from proberlib.server.spec import ServerSpec
from proberlib.upstream.protocols.page import REDIRECT
from proberlib.verdict.findings import ConfPlace

OF_THE_FLAG = ConfPlace("", "/", "--location", 1, 0)
# The first may be one that ignores X-Accel-Redirect.
_MOST_CARRIERS = 2


class _Try(NamedTuple):
    visit: Visit
    fortune: Fortune
    workload: PathWorkload


class Finder:
    """With a `supplier`, a request is given the files that it lacks. That can change the way of an earlier one."""

    def __init__(self, survey: Survey, spec: ServerSpec, expected: Collection[int], supplier: Supplier | None) -> None:
        conf = survey.conf
        self._survey = survey
        self._is_real = spec.is_real_conf
        self._expected = expected
        self._supplier = supplier
        self._doors = Doors(survey, spec.is_real_conf)
        self._servers = [*conf.blocks("http", "server"), *conf.blocks("stream", "server")]
        self._paths = Paths(survey.server.folder, survey.real_roots)
        self._place_of: dict[Directive, ConfPlace] = {}
        self._meant: dict[PathWorkload, PathWorkload] = {}
        """For a workload that is refused just as the conf says, the same with that status expected."""
        self.obstacles: dict[ConfPlace, str | None] = {}
        for number, block in enumerate(obstacles.places_in(conf)):
            place = obstacles.place_of(block, conf, self._doors.main_port, number)
            if spec.is_minimal:
                # The user has no such file to look at.
                place = place._replace(file=OF_THE_FLAG.file, line=OF_THE_FLAG.line)
            self._place_of[block] = place
            self.obstacles[place] = obstacles.in_conf(block, self._is_real)
        self._has_served_a_page = False
        self._proxied: set[PathWorkload] = set()
        """Those that an upstream serves."""

    def derive(self, root: PathWorkload) -> list[Workload]:
        derived = [one for server in self._servers for one in self._derive_for(server, root.base)]
        # Refusals must not vouch for a conf in which nothing else could be reached.
        if self._has_served_a_page:
            derived = [self._meant.get(one, one) for one in derived]
        # What is done to the server as a whole uses the first.
        found: list[Workload] = sorted(derived, key=lambda workload: workload.seen is not Seen.SERVED)
        if not self._is_real:
            # A template's `/` gets a full trial of its own, however many locations there are beside it.
            same = [one for one in found if one.listener == self._doors.main and one.requests == root.requests]
            is_served = bool(same) and same[0].seen is Seen.SERVED
            alone = replace(self.follow(root), listener=self._doors.main, seen=Seen.ALONE, is_guessed=not is_served)
            found = [alone, *(one for one in found if one not in same)]
        names = Counter(workload.name for workload in found)
        for index, workload in enumerate(found):
            if names[workload.name] > 1:
                address = self._doors.address(workload.listener or 0)
                found[index] = replace(workload, name=f"{workload.name} on {address}")
        return found

    def _derive_for(self, server: Directive, base: Base) -> Iterator[PathWorkload]:
        blocks = [block for block in (server, *server.walk("location")) if block in self._place_of]
        doors = self._doors.into(server, base.host)
        if not doors:
            self._note(blocks, obstacles.no_way_in(server, self._doors.has_listener(server), base.host))
        elif server.context == ("stream",):
            for door in self._doors.one_of_each_kind(doors):
                name, places = f"stream {self._doors.address(door.listener)}", self._places([server])
                session = PathWorkload(
                    name=name, path="/", base=base, listener=door.listener, places=places, seen=Seen.ALONE
                )
                # An echo answers anything, but a server of the conf may turn our message down.
                yield replace(session, is_guessed=self._survey.passes_to_itself)
        else:
            found: list[PathWorkload] = []
            for block in blocks:
                if obstacles.takes_requests(block, self._is_real):
                    found += self._aim_at(block, doors, base)
            # A server that answers before it chooses a location still runs code.
            if not found and self._doors.locate(doors[0], base.for_path("/")).landing is None:
                found = [self._try(doors[0], "/", base).workload]
            if self._is_real:
                found += self._detours(server, found, doors[0], base)
                found += self._sent_on_by_upstream(server, found)
            if any(map(obstacles.is_for_failed_upstreams, blocks)):
                found = [self._with_places_on_failure(workload) for workload in found]
            yield from found
            yield from self._on_other_listeners(found, doors, base)

    def _aim_at(self, block: Directive, doors: Sequence[Door], base: Base) -> list[PathWorkload]:
        """Of the requests that land there, one that is served, else one that is redirected, else any.

        If the first that is served only falls back to another location, a better one is sent as well.
        """
        paths, missed = self._paths.to(block), None
        for door in doors:
            tries: list[_Try] = []
            for path in paths:
                located = self._locate_with_files(door, path, base, block)
                if located.trail is None:
                    return []
                if block.name == "location" and located.landing is not block:
                    missed = missed or obstacles.missed(path, located.status, located.landing)
                    continue
                tries.append(self._try(door, path, base, block))
                if tries[-1].fortune.is_perfect or tries[-1].visit.trail is None:
                    break
            if tries:
                return self._best_of(tries, block)
        self._note([block], missed or "no example of a path was found for it")
        return []

    def _locate_with_files(self, door: Door, path: str, base: Base, block: Directive) -> Visit:
        """A server may itself send every request for a missing file to one location."""
        request = base._replace(host=door.host).for_path(path)
        located = self._doors.locate(door, request)
        is_astray = block.name == "location" and located.landing is not block
        if is_astray and self._supplier and self._supplier.help(door.listener, request, located, block, is_sole=False):
            return self._doors.locate(door, request)
        return located

    def _best_of(self, tries: list[_Try], block: Directive) -> list[PathWorkload]:
        last = tries[-1]
        if last.fortune.is_perfect or last.visit.trail is None:
            best = last
        else:
            best = max(tries, key=lambda one: one.fortune)
            self._supply_one_of(tries, block)
        if best.fortune.is_no_redirect:
            self._has_served_a_page = True
            first = next(one for one in tries if one.fortune._replace(directness=0) >= best.fortune)
            return list(dict.fromkeys([first.workload, best.workload]))
        status = best.visit.status
        if best.workload.seen is Seen.REFUSED and self._is_real and (meant := obstacles.refusal_of(block, status)):
            self._meant[best.workload] = replace(best.workload, expected=frozenset([meant]))
        elif best.workload.seen is Seen.REFUSED and (lack := obstacles.lack(block, status, self._paths)):
            self._note([block], lack)
        return [best.workload]

    def _supply_one_of(self, tries: Sequence[_Try], block: Directive) -> None:
        if self._supplier is None:
            return
        # A file with a bare name could stand where another location needs a folder.
        for one in sorted(tries, key=lambda one: "." not in one.workload.name.rpartition("/")[2]):
            listener, request = one.workload.listener or 0, one.workload.requests[0]
            if self._supplier.help(listener, request, one.visit, block, is_sole=len(tries) == 1):
                return

    def _detours(self, server: Directive, found: list[PathWorkload], door: Door, base: Base) -> list[PathWorkload]:
        """Requests that are sent on to a location which none has reached, by a rewrite or for lack of a file."""
        reached = {place for workload in found for place in workload.places}
        unreached = {block for block in server.walk("location") if self._place_of.get(block) not in reached}
        unreached -= {block for block in unreached if obstacles.is_only_for_failed_upstreams(block)}
        slow = {place for one in found if one.seen in (Seen.HELD, Seen.ALONE) for place in one.places}
        paths = paths_rewritten_in(server)
        for block in server.walk("location"):
            if self._place_of.get(block) in reached - slow and obstacles.may_send_on(block):
                paths += [*self._paths.to_missing_files(block), *self._paths.to(block)]
        detours = []
        for path in dict.fromkeys(paths):
            if not unreached:
                break
            visit, fortune, workload = self._try(door, path, base)
            new = unreached.intersection(visit.locations)
            if new and not fortune.is_served and all(obstacles.is_error_page(block, visit.status) for block in new):
                # Only the error page is meant to answer like this.
                places = self._places(list(new))
                self._meant[workload] = replace(workload, expected=frozenset([visit.status]), places=places)
            if new:
                detours.append(workload)
                unreached -= new
        return detours

    def _sent_on_by_upstream(self, server: Directive, found: list[PathWorkload]) -> list[PathWorkload]:
        """Requests that ask the fake upstream to redirect them to an internal location."""
        reached = {place for workload in found for place in workload.places}
        carriers = [workload for workload in found if workload in self._proxied][:_MOST_CARRIERS]
        sent = []
        for block in server.walk("location"):
            if carriers and self._place_of.get(block) not in reached and obstacles.is_left_to_upstreams(block):
                tries = [self._try_redirect(one, path) for one in carriers for path in self._paths.to(block)]
                if tries := [one for one in tries if block in one.visit.locations]:
                    best = max(tries, key=lambda one: one.fortune.is_served)
                    if not best.fortune.is_served:
                        self._supply_one_of(tries, best.visit.locations[0])
                    sent.append(best.workload)
        return sent

    def _try_redirect(self, carrier: PathWorkload, path: str) -> _Try:
        door = Door(carrier.listener or 0, carrier.base.host)
        tried = self._try(door, carrier.path, carrier.base.with_header(REDIRECT.decode(), path))
        return tried._replace(workload=replace(tried.workload, name=f"{carrier.name} to {path}"))

    def _with_places_on_failure(self, workload: PathWorkload) -> PathWorkload:
        if workload not in self._proxied:
            return workload
        visit = self._survey.visit_while_upstreams_fail(workload.listener or 0, workload.requests[0])
        places = [place for place in self._places(visit.locations) if place not in workload.places]
        return replace(workload, places_on_failure=tuple(places))

    def _on_other_listeners(
        self, found: list[PathWorkload], doors: Sequence[Door], base: Base
    ) -> Iterator[PathWorkload]:
        """One request for each protocol that the server takes and no location's request uses."""
        used = {self._doors.kind(workload.listener or 0) for workload in found}
        for path in [workload.path for workload in found if workload.seen is Seen.SERVED][:1]:
            for door in self._doors.one_of_each_kind(doors):
                if self._doors.kind(door.listener) not in used:
                    yield self._try(door, path, base).workload

    def _try(self, door: Door, path: str, base: Base, aim: Directive | None = None) -> _Try:
        base = base._replace(host=door.host)
        visit = self._survey.visit(door.listener, base.for_path(path))
        if self._lacks_password(visit, base):
            return self._try(door, path, base.with_header(*gates.PASSWORD), aim)
        seen = self._how_it_fared(visit)
        if aim and seen is Seen.HELD:
            self._note([aim], "it keeps clients waiting; use --op hold")
        aims = [aim] if aim else []
        workload = PathWorkload(
            name=f"{door.host or ''}{path}" if len(self._servers) > 1 else path,
            path=path,
            is_guessed=True,
            base=base,
            listener=door.listener,
            has_http2_off=self._doors.has_http2_off(door, visit),
            places=self._places([*aims, *(visit.trail or ())]),
            seen=seen,
            likeness=_likeness([*aims, *visit.locations]),
            server_likeness=_server_likeness(visit),
        )
        if seen is Seen.SERVED and any(is_pass(one) for last in visit.locations[-1:] for one in last.children()):
            self._proxied.add(workload)
        return _Try(visit, Fortune.of(visit, aim, self._expected), workload)

    def note_the_reached(self, workloads: Sequence[Workload]) -> None:
        """That a location is internal is no obstacle once a request is redirected to it."""
        reached = {place for workload in workloads for place in workload.places}
        for block, place in self._place_of.items():
            if place in reached and obstacles.is_internal(block):
                self.obstacles[place] = None

    def note_the_unreached(self, workloads: Sequence[Workload]) -> None:
        reached = {place for workload in workloads for place in workload.places}
        unreached = [block for block, place in self._place_of.items() if place not in reached]
        self._note(unreached, "none of the given requests goes there")

    def follow(self, workload: Workload) -> Workload:
        """In a template the listener is that of @PORT@. In a real conf it is the first where the request is served."""
        doors = self._doors.for_request(workload.requests[0]) if self._is_real else []
        tried, refused = [], []
        for door in doors or [Door(self._doors.main, None)]:
            listener = self._doors.listeners[door.listener]
            if listener.section == "stream":
                return replace(workload, places=self._places(listener.servers[:1]))
            aimed = workload.with_default_host(door.host)
            located = [self._survey.locate(door.listener, request) for request in aimed.requests]
            visits = [self._survey.visit(door.listener, request) for request in aimed.requests]
            if isinstance(aimed, PathWorkload) and self._lacks_password(visits[0], aimed.base):
                return self.follow(replace(aimed, base=aimed.base.with_header(*gates.PASSWORD)))
            places = self._places([block for visit in (*located, *visits) for block in visit.trail or ()])
            seen = self._how_it_fared(visits[0]) if workload.seen else None
            likeness = _likeness([block for visit in visits for block in visit.locations])
            aimed = replace(aimed, has_http2_off=self._doors.has_http2_off(door, visits[0]))
            aimed = replace(aimed, server_likeness=_server_likeness(visits[0]))
            tried.append(replace(aimed, listener=door.listener, seen=seen, places=places, likeness=likeness))
            if visits[0].trail is None or self._is_served(visits[0]):
                return tried[-1]
            refused.append((door.listener, aimed.requests[0], visits[0]))
        for number, request, visit in refused:
            if self._supplier and self._supplier.help(number, request, visit, None, is_sole=True):
                break
        return tried[0]

    def _lacks_password(self, visit: Visit, base: Base) -> bool:
        if not self._is_real or visit.status != HTTPStatus.UNAUTHORIZED or self._is_served(visit):
            return False
        has_one = base.for_path("/").header("Authorization") is not None
        return not has_one and any(map(gates.asks_for_a_password, visit.trail or ()))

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


def _server_likeness(visit: Visit) -> str:
    servers = [block for block in visit.trail or () if block.name == "server"]
    return "\n".join(server.remembered(_likeness_of_one) for server in servers)


def _likeness_of_one(block: Directive) -> str:
    return _likeness([block])


def _likeness(blocks: Sequence[Directive]) -> str:
    """Their own directives, without the paths, hosts and numbers in which like locations differ."""
    own = (directive for block in dict.fromkeys(blocks) for directive in block.children() if directive.span)
    telling = (directive for directive in own if directive.name not in ("location", "server_name"))
    words = [word for one in telling for word in (*one.written, one.script or "")]
    return (
        re.sub(r"\d+", "", " ".join(word for word in words if "/" not in word or "\n" in word or " " in word)) or "none"
    )
