"""Chooses the tools and the servers, and has a tour taken with each tool."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial

from proberlib.errors import ProberError
from proberlib.hunting.memcheck import crashes, tools
from proberlib.hunting.memcheck.crashes import Collapse
from proberlib.hunting.memcheck.private_copy import PrivateCopy
from proberlib.hunting.memcheck.tools import Asan, Tool, Valgrind
from proberlib.hunting.memcheck.tour import Diary, Tour
from proberlib.hunting.options import HuntOptions
from proberlib.hunting.plan.step import ServerKind, Step
from proberlib.hunting.servers import spec_for
from proberlib.process.supervisor import Supervisor
from proberlib.server import hunted
from proberlib.server.spec import ServerSpec
from proberlib.verdict.findings import Finding, Label

_MOST_SECOND_LOOKS = 4


def choose_tools(spec: ServerSpec, options: HuntOptions, *, has_time: bool) -> list[tuple[Tool, ServerSpec]]:
    """What we build can be had both ways, and each tool sees what the other cannot. Raises ProberError."""
    chosen: list[tuple[Tool, ServerSpec]] = []
    if not options.uses_valgrind:
        if tools.has_asan(spec):
            return [(Asan(), spec)]
        if rebuilt := tools.rebuilt_with_asan(spec):
            chosen.append((Asan(), rebuilt))
    lack = tools.why_no_valgrind(spec)
    if lack and not chosen:
        raise ProberError(lack)
    if not lack and (has_time or not chosen):
        chosen.append((Valgrind(), spec))
    return chosen


class Inspection:
    """It lasts as long as the supervisor's `with` block. Raises ProberError."""

    def __init__(self, chosen: Sequence[tuple[Tool, ServerSpec]], options: HuntOptions, supervisor: Supervisor) -> None:
        self._options = options
        self._tours: dict[Tour, ServerSpec] = {}
        self._steps_taken = 0
        for tool, spec in chosen:
            if spec.conf_text is None:
                # Under valgrind, each worker translates the same code anew. A suite says how many it needs.
                spec = replace(spec, workers=spec.workers or 1)
            self._tours[Tour(PrivateCopy(spec, supervisor), tool, options)] = spec

    @property
    def diaries(self) -> list[Diary]:
        return [tour.diary for tour in self._tours]

    def stop(self) -> None:
        """For another thread."""
        for tour in self._tours:
            tour.stop()

    def close(self) -> None:
        for tour in self._tours:
            tour.close()

    def take_new(self, steps: Sequence[Step], *, keeps_servers: bool = False) -> None:
        """Those that have been added since the last call. A server that is kept for more holds its ports."""
        new = steps[self._steps_taken :]
        self._steps_taken += len(new)
        for tour, spec in self._tours.items():
            for flags in dict.fromkeys(step.flags for step in new):
                try:
                    _go_round(tour, spec_for(ServerKind.PLAIN, spec, flags), [one for one in new if one.flags == flags])
                except ProberError as error:
                    tour.give_up(f"under {tour.diary.checker.name}, {error}")
            if not keeps_servers:
                tour.close()

    def look_again(self, steps: Sequence[Step], collapses: Sequence[Collapse]) -> None:
        """A buffer may overflow only once a table has grown. Of two tools, the last sees nginx's own code too."""
        tour, spec = list(self._tours.items())[-1]
        looked_at: set[str | None] = set()
        for collapse in collapses:
            seen = [one for diary in self.diaries for one in diary.misuses]
            finding = collapse.finding
            if crashes.stands_alone(collapse, seen) or crashes.culprit_of(collapse, seen):
                continue
            if finding.path in looked_at or len(looked_at) == _MOST_SECOND_LOOKS:
                continue
            looked_at.add(finding.path)
            alike = [step for step in steps if step.operation == finding.operation]
            for server in dict.fromkeys((step.server, step.flags) for step in alike):
                own = [step for step in alike if (step.server, step.flags) == server]
                # Earlier trials on the same server may have had their part in it.
                repeats = 3 * finding.ops + self._options.ops
                with suppress(ProberError), closing(tour):
                    tour.take(spec_for(server[0], spec, server[1]), own, partial(_is_of, finding), repeats)


def _is_of(finding: Finding, label: Label) -> bool:
    return crashes.is_same_place(label, finding) and label.way == finding.way


def _go_round(tour: Tour, spec: ServerSpec, steps: Sequence[Step]) -> None:
    """With as few boots as can be. Raises ProberError."""
    sealed = hunted.for_changing_shapes(spec)
    changing = [step for step in steps if step.server is ServerKind.SEALED]
    others = [step for step in steps if step.server is not ServerKind.SEALED]
    if hunted.why_unfit_for_changes(sealed):
        changing = []
    # A conf that is sealed off in any case loses nothing on that server.
    if changing and spec.confinement and spec.confinement.is_sealed and _can_take(tour, sealed, [*others, *changing]):
        return
    needs_variety = any(step.server is ServerKind.VARIED for step in others)
    if not (needs_variety and _can_take(tour, hunted.for_variety(spec), others)):
        tour.take(spec, others)
    if not _can_take(tour, sealed, changing):
        tour.diary.left_out.append("the conf does not boot once it is sealed off, so no shape could change things")


def _can_take(tour: Tour, spec: ServerSpec, steps: Sequence[Step]) -> bool:
    """If a conf does not boot once it is varied or sealed, the trials fall back too, and they say so."""
    try:
        tour.take(spec, steps)
    except ProberError:
        return False
    return True
