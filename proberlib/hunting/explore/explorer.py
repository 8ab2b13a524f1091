"""Searches for requests that reach new code, and hands them to the trials.

The search begins with the ordinary requests of `variety`. `scout` tells which request ran a new block of the module,
and what the module compared on the way. `guesses` makes new requests of that, and `search` keeps the good ones.

Under --location, it then does the same with sets of the module's unused flags. If nginx rejects a set, or the set
switches most of the module off, its halves are tried next.
"""

from __future__ import annotations

import logging
import re
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace

from proberlib.conf.flags import Flag
from proberlib.errors import ProberError
from proberlib.hunting.explore import clues
from proberlib.hunting.explore.clues import Clue
from proberlib.hunting.explore.needs import sets_of
from proberlib.hunting.explore.operation import NAME, name_for
from proberlib.hunting.explore.outing import outing_to
from proberlib.hunting.explore.search import Kept, Search
from proberlib.hunting.explore.territory import Territory
from proberlib.hunting.operations.base import DoesNotApply
from proberlib.hunting.options import HuntOptions
from proberlib.hunting.plan.step import ServerKind, Step
from proberlib.hunting.plan.workload import BlockWorkload, RequestWorkload, Seen, Workload
from proberlib.hunting.servers import ServerSupply, spec_for
from proberlib.hunting.variety import catalogue
from proberlib.hunting.variety.plan import ShapedWorkload
from proberlib.hunting.variety.request_shapes import PLAIN
from proberlib.hunting.variety.shape import Manner, Shape
from proberlib.server import hunted
from proberlib.server.boot import OwnServer, boot
from proberlib.server.spec import ServerSpec
from proberlib.text import one_line
from proberlib.trace.code_map import CodeUnit
from proberlib.trace.line_counter import Count, LineCounter
from proberlib.trace.stack import Untraceable
from proberlib.verdict.observations import NotRun

# The search may send this many requests for each of --ops, and a quarter of that with each set of flags.
_REQUESTS_PER_OP = 2
# A set of flags needs a boot, which takes as long as this many requests, and so counts as them.
_REQUESTS_PER_SET = 90
_FEWEST_REQUESTS = 160
_MOST_PLACES = 8
_OPS_PER_SET_OF_FLAGS = 100
_log = logging.getLogger(__name__)


def _seeds() -> list[Shape]:
    """The shapes that are no more than one request."""
    seeds = [PLAIN]
    for shape in catalogue.SHAPES.values():
        is_special = shape.garbles or shape.malformation or shape.page or shape.route or shape.protocol == "http2"
        if shape.manner is Manner.PLAIN and not (is_special or shape.is_heavy or shape is PLAIN):
            seeds.append(shape)
    return seeds


def _one_of_each_kind(workloads: Sequence[Workload]) -> list[Workload]:
    by_kind: dict[str, Workload] = {}
    for workload in workloads:
        # Such a path was only taken from a request that is a workload itself.
        is_a_copy = workload.is_guessed and workload.seen is None
        if workload.seen is not Seen.HELD and not is_a_copy:
            by_kind.setdefault(workload.likeness or workload.name, workload)
    return list(by_kind.values())


class Explorer:
    def __init__(self, spec: ServerSpec, workloads: Sequence[Workload], options: HuntOptions) -> None:
        self._spec = spec
        self._options = options
        self._workloads = _one_of_each_kind(workloads)[:_MOST_PLACES]
        self._most_sets = max(2, options.ops // _OPS_PER_SET_OF_FLAGS)
        self._territories: dict[str, Territory] = {}
        self._kept: dict[Workload, list[Kept]] = {}
        self._blocks_without_flags = 0
        """How many blocks ran at the first place. With flags, the same requests are sent again."""
        self._is_masked = False
        """Whether one of the flags in hand keeps the others from having any effect."""
        self._deadline = 0.0
        self.for_faults: list[Step] = []
        """A step of `faults` for each request that was kept."""

    def _counts(self) -> dict[str, Count]:
        """Unless it is asked for, only a module of the user's that has lines is explored."""
        counter, found = self._spec.line_counter or LineCounter(), {}
        for identity, count in counter.counts.items():
            has_lines = count.code_map is not None and count.code_map.unit is CodeUnit.LINES
            is_wanted = NAME in self._options.named or (count.is_users_own and has_lines)
            # A conf's own module may have been loaded from a copy, which went with its server.
            if is_wanted and not count.unknown and count.path.exists():
                found[identity.name] = count
        return found

    def steps(self, *, tries_flags: bool) -> Iterator[Step | NotRun]:
        """No server of the search runs while the caller takes a step."""
        if not self._workloads:
            yield NotRun(NAME, None, "there is no place whose plain request gets its reply")
            return
        try:
            self._prepare()
            yield from self._explore(())
            if tries_flags:
                yield from self._explore_flags()
        except (DoesNotApply, Untraceable, TimeoutError) as reason:
            yield NotRun(NAME, None, str(reason))

    def _prepare(self) -> None:
        if reason := hunted.why_unfit_for_changes(spec_for(ServerKind.SEALED, self._spec)):
            raise DoesNotApply(f"it makes up requests, and {reason}")
        if self._spec.line_counter and not self._spec.line_counter.counts:
            # The modules that a conf loads are known only once it has booted.
            boot(self._spec).close()
        for name, count in self._counts().items():
            assert count.code_map
            self._territories[name] = Territory(count.path, count.code_map)
        if not self._territories:
            raise DoesNotApply("it needs a module whose lines can be counted")
        self._deadline = time.monotonic() + self._options.max_seconds * self._spec.patience.scale

    def _explore_flags(self) -> Iterator[Step]:
        sets = deque(sets_of(self._unused_flags()))
        for _ in range(self._most_sets):
            if not sets:
                return
            flags = sets.popleft()
            self._is_masked = False
            try:
                yield from self._explore(flags)
            except _Rejected:
                self._is_masked = True
            if self._is_masked and len(flags) > 1:
                sets.extendleft([flags[len(flags) // 2 :], flags[: len(flags) // 2]])

    def _unused_flags(self) -> list[Flag]:
        counter = self._spec.line_counter
        if not (counter and self._spec.is_minimal):
            return []
        flags = []
        for count in self._counts().values():
            for directive in count.directives:
                context = next((name for name in ("location", "http") if name in directive.contexts), None)
                if directive.is_flag and context and directive.name not in counter.used_directives:
                    flags.append(Flag(directive.name, "on", context))
        return flags

    def _explore(self, flags: tuple[Flag, ...]) -> Iterator[Step]:
        parts: list[ShapedWorkload] = []
        spec = replace(spec_for(ServerKind.SEALED, self._spec, flags), workers=1)
        with closing(ServerSupply(spec)) as supply:
            server = self._boot(supply, flags)
            for workload in self._workloads:
                for shape, status, _ in self._search(server, workload, flags):
                    shape = replace(shape, name=shape.name or name_for(shape, [part.shape.name for part in parts]))
                    parts.append(ShapedWorkload.of(workload, shape))
                    self._note_for_faults(parts[-1], status, flags)
        if len(parts) == 1:
            # A mix is over after a few tours, where one request alone would be repeated a thousand times.
            company = next(shape for shape in _seeds() if shape != parts[0].shape)
            parts.append(parts[0].with_shape(company))
        if parts:
            yield Step(NAME, tuple(parts), server=ServerKind.SEALED, flags=flags)

    def _boot(self, supply: ServerSupply, flags: Sequence[Flag]) -> OwnServer:
        try:
            server = supply.replace()
        except ProberError as error:
            if flags:
                raise _Rejected from None
            raise DoesNotApply(f"the conf does not boot once it is sealed off: {one_line(str(error))}") from None
        if reason := hunted.why_upstreams_must_be_spared(server):
            raise DoesNotApply(f"it makes up requests, and {reason}")
        return server

    def _search(self, server: OwnServer, workload: Workload, flags: Sequence[Flag]) -> list[Kept]:
        sets = min(self._most_sets, len(sets_of(self._unused_flags())))
        total = _REQUESTS_PER_OP * self._options.ops - _REQUESTS_PER_SET * sets
        budget = max(_FEWEST_REQUESTS, total // len(self._workloads))
        with outing_to(server, workload, self._territories, self._options, self._deadline) as outing:
            if flags:
                earlier = self._kept[workload]
                search = Search(outing, budget // 4, [kept.shape for kept in earlier if kept.has_gone_wrong])
                search.run(list(dict.fromkeys([PLAIN, *(kept.shape for kept in earlier if not kept.has_gone_wrong)])))
            else:
                search = Search(outing, budget)
                search.run(_seeds(), self._first_clues(server))
        wrong = [kept for kept in search.kept if kept.has_gone_wrong]
        names = [kept.shape.name or name_for(kept.shape, ()) for kept in search.kept]
        _log.debug("with %d requests left to send, it has kept: %s", search.budget, ", ".join(names))
        if not flags and isinstance(workload, BlockWorkload) and any(one.shape is PLAIN for one in wrong):
            raise DoesNotApply("it needs a request that gets a whole reply, and a block may mean to get none")
        if not flags:
            self._kept[workload] = search.kept
            self._blocks_without_flags = self._blocks_without_flags or outing.scout.blocks_here
        elif len(flags) > 1 and workload is self._workloads[0]:
            self._is_masked = 2 * outing.scout.blocks_here < self._blocks_without_flags
        return search.kept

    def _first_clues(self, server: OwnServer) -> list[Clue]:
        found = [clue for territory in self._territories.values() for clue in territory.variables()]
        own = {directive.name for count in self._counts().values() for directive in count.directives}
        for directive in server.conf.walk():
            if directive.span and directive.name in own:
                # A directive may name the header or the argument that the module looks for.
                found += [clue for word in directive.arguments for clue in clues.of_literal(word)]
            if directive.span:
                for name in re.findall(r"\$\{?(\w+)", " ".join(directive.arguments)):
                    found += clues.of_variable(name)
        return found

    def _note_for_faults(self, part: ShapedWorkload, status: int, flags: tuple[Flag, ...]) -> None:
        shape = part.shape
        if shape.lists_folder or (shape == PLAIN and not flags):
            return
        shapes = [shape.after, shape] if shape.after else [shape]
        own = [one.applied_to(part.requests[-1], part.with_body, {}) for one in shapes]
        workload = RequestWorkload(
            name=f"{part.name} {shape.name}",
            given=(*part.requests[:-1], *own),
            expected=part.expected | {status},
            endpoint=part.endpoint,
            listener=part.listener,
            places=part.places,
        )
        self.for_faults.append(Step("faults", (workload,), server=ServerKind.SEALED, flags=flags))


class _Rejected(Exception):
    """nginx does not start with this set of flags."""
