"""Gives a request the files that it looks for in vain. A file stays only if nginx shows that it helps."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

from proberlib.conf.routes import MADE_UP
from proberlib.conf.supplied import SuppliedFile
from proberlib.conf.targets import is_pass
from proberlib.conf.tree import Directive
from proberlib.hunting.operations.statuses import REDIRECTS, served
from proberlib.hunting.plan import obstacles
from proberlib.hunting.plan.survey import Survey, Visit
from proberlib.hunting.plan.wants import Want
from proberlib.traffic.request import Request

_NOT_FOUND = (403, 404)
# A fallback whose file is missing too falls back to itself, until nginx gives up.
_WENT_ROUND = 500
_MOST_TRIED = 8
_IN_FOLDER = f"{MADE_UP}.html"


class Fortune(NamedTuple):
    """How well a request fared in the location that it was aimed at. The greater is the better."""

    has_landed: bool
    is_found: bool
    is_served: bool
    is_no_redirect: bool
    is_no_error: bool
    """Not even one that the user expects, which may be meant for another location."""
    directness: int
    """Below zero, by one for each location that it passed after a test for a file in this one."""

    @classmethod
    def of(cls, visit: Visit, aim: Directive | None, expected: Collection[int]) -> Fortune:
        has_landed = aim is None or aim.name == "server" or aim in visit.locations[:1]
        is_served = bool(served(Counter([visit.status]), expected))
        is_found = is_served or visit.status not in (*_NOT_FOUND, _WENT_ROUND)
        directness = 0
        if is_served and any(want.is_tested and want.block is aim for want in visit.wants):
            directness = -sum(block is not aim for block in visit.locations)
        is_no_redirect = is_served and visit.status not in REDIRECTS
        is_no_error = bool(served(Counter([visit.status]), ()))
        return cls(has_landed, is_found, is_served, is_no_redirect, is_no_error, directness)

    @property
    def is_perfect(self) -> bool:
        return self.has_landed and self.is_no_redirect and self.is_no_error and self.directness == 0


class Supplier:
    def __init__(self, survey: Survey, expected: Collection[int]) -> None:
        self._survey = survey
        self._expected = expected

    def help(self, listener: int, request: Request, visit: Visit, aim: Directive | None, *, is_sole: bool) -> bool:
        """Return whether a file was supplied. With no `aim`, the request is the user's own.

        If it `is_sole`, no other request will take its present way, so a file must not turn it away from code.
        """
        before = Fortune.of(visit, aim, self._expected)
        if before.is_perfect or visit.trail is None:
            return False
        files = [file for want in reversed(visit.wants) for file in self._files_for(want, visit, before, aim)]
        for file in list(dict.fromkeys(files))[:_MOST_TRIED]:
            if not self._survey.add_file(file):
                continue
            after = self._survey.visit(listener, request)
            fortune = Fortune.of(after, aim, self._expected)
            # If the request now crashes or hangs, the file has let it reach code that a trial must see.
            if after.trail is None:
                return True
            if fortune > before and not (is_sole and _skips_code(visit, after, is_given=aim is None)):
                return True
            self._survey.take_back_file()
        return False

    def _files_for(self, want: Want, visit: Visit, before: Fortune, aim: Directive | None) -> Iterator[SuppliedFile]:
        if before.has_landed and before.is_served:
            may_help = want.is_tested and want.block is aim
        elif want.is_tested:
            may_help = not (before.has_landed and before.is_found)
        else:
            may_help = before.has_landed and visit.status in _NOT_FOUND
        views = self._survey.views
        if not (may_help and views):
            return
        paths = [want.path]
        if want.path.endswith("/"):
            # An index file would keep the request from a module that lists the folder, so it comes second.
            index = want.block.effective("index")
            paths = [want.path + _IN_FOLDER, want.path + (index.first if index else "index.html")]
        for file in filter(None, map(views.file_at, paths)):
            # A path that the user has mistyped must not turn into a page of ours. One from a report may.
            guards_a_pass = want.block.remembered(_has_a_pass)
            if aim or guards_a_pass or MADE_UP in want.path.rpartition("/")[2] or views.is_absent(file.root):
                yield file


def _has_a_pass(block: Directive) -> bool:
    return any(map(is_pass, block.children()))


def _skips_code(before: Visit, after: Visit, *, is_given: bool) -> bool:
    """Whether the request has left a location with code, and has not got to a handler in exchange."""
    left = set(before.locations) - set(after.locations)
    if all(map(obstacles.only_serves_files, left)):
        return False
    # An internal one may be that of a subrequest, which the request made before too.
    passed = [location for location in after.locations if not obstacles.is_internal(location)]
    if is_given:
        return not any(is_pass(directive) for location in passed for directive in location.children())
    return all(map(obstacles.only_serves_files, passed))
