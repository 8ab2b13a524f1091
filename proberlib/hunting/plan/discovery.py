"""Finds a request for every location of a conf, or the locations that the user's own requests reach."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from proberlib.conf import placeholders
from proberlib.conf.listeners import listeners
from proberlib.conf.routes import pattern_of
from proberlib.conf.supplied import SuppliedFile, supply
from proberlib.conf.tree import Conf
from proberlib.errors import ProberError
from proberlib.hunting.operations.statuses import REDIRECTS
from proberlib.hunting.plan import mixes, obstacles
from proberlib.hunting.plan.finder import OF_THE_FLAG, Finder
from proberlib.hunting.plan.supplying import Supplier
from proberlib.hunting.plan.survey import Survey
from proberlib.hunting.plan.workload import PathWorkload, Workload
from proberlib.server.boot import boot
from proberlib.server.spec import ServerSpec
from proberlib.verdict.coverage import Locations
from proberlib.verdict.findings import ConfPlace

# `keepalive` holds a connection to each location in each protocol, and nginx may keep one to its upstream.
_SLOTS_FOR_A_PART = 4
_DEFAULT_SLOTS = 512
_NESTED_LOCATION = re.compile(r"(^|[;{}\n])\s*location\s")


class Discovered(NamedTuple):
    workloads: Sequence[Workload]
    locations: Locations = Locations()
    width: int = mixes.WIDEST
    """How many workloads the server has room for in one trial."""
    passes_to_itself: bool = False
    """Whether a request can go from one of the conf's servers to another."""
    supplied: Sequence[SuppliedFile] = ()

    def fit(self, spec: ServerSpec) -> ServerSpec:
        """The server on which the workloads go where they are said to."""
        if not self.supplied:
            return spec
        return replace(spec, last_edits=[*spec.last_edits, partial(supply, files=self.supplied)])


def discover(
    spec: ServerSpec, given: Sequence[Workload], root: PathWorkload | None, expected: Collection[int]
) -> Discovered:
    """With a `root`, the workload for `/`, every location also gets a request of its base."""
    is_logged = any(workload.seen for workload in given)
    plain = _distinct([root, *given]) if root else given
    if spec.is_minimal and not (root and _NESTED_LOCATION.search(spec.location)):
        return _all_in(OF_THE_FLAG, plain) if is_logged else Discovered(plain)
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
        finder = Finder(survey, spec, expected, Supplier(survey, expected) if spec.is_real_conf else None)
        workloads = _find(finder, given, root)
        if survey.supplied:
            # Now that all the files are there, nothing changes under a request that has been tried.
            finder = Finder(survey, spec, expected, None)
            workloads = _find(finder, given, root)
        finder.note_the_reached(workloads)
        if not root:
            finder.note_the_unreached(workloads)
        is_derived = root is not None or is_logged
        expects_redirects = any(status in REDIRECTS for status in expected)
        locations = Locations(
            finder.obstacles,
            is_surveyed=True,
            is_derived=is_derived,
            needs_more_than_redirects=is_derived and spec.is_real_conf and not expects_redirects,
        )
        return Discovered(workloads, locations, _width(survey), survey.passes_to_itself, survey.supplied)


def _find(finder: Finder, given: Sequence[Workload], root: PathWorkload | None) -> list[Workload]:
    derived = finder.derive(root) if root else []
    return _distinct([*derived, *map(finder.follow, given)])


def _distinct(workloads: Sequence[Workload]) -> list[Workload]:
    """A log may hold a request that is derived from the conf too."""
    kept: list[Workload] = []
    sent = set()
    for workload in workloads:
        if not workload.seen or (workload.listener, workload.requests) not in sent:
            kept.append(workload)
        sent.add((workload.listener, workload.requests))
    return kept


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
