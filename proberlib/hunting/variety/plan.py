"""Which shapes go where, on which server, and for how long. It touches no server."""

from __future__ import annotations

import itertools
import math
import shlex
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields, replace

from proberlib.hunting.options import HuntOptions
from proberlib.hunting.plan.step import ServerKind, Step
from proberlib.hunting.plan.workload import PathWorkload, Seen, Workload
from proberlib.hunting.schedule import QUIET_OPS, Schedule
from proberlib.hunting.variety import catalogue
from proberlib.hunting.variety.shape import Shape
from proberlib.probe.evidence import counted
from proberlib.traffic.request import Request
from proberlib.verdict.findings import Label
from proberlib.verdict.observations import NotRun
from proberlib.verdict.secrets import without_query_values

NAME = "variety"
# So many places get every shape. More of them share the shapes out, which bounds the time.
_MOST_FULL_PLACES = 12
# A mix has the shapes of this many places at most, since a tour that looks for suspects is slow.
_PLACES_PER_MIX = 3
# At the default --ops, with one place: the tours without growth that make a mix clean, and the time that they may take.
_QUIET_TOURS, _QUIET_SECONDS = 3, 1.0
_TOURS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 14, 16, 20, 24, 28, 32)
# A trial of one shape gets this share of --max-seconds to show that its growth goes on. A heavy one gets less.
_SHARE_OF_TIME, _SHARE_IF_HEAVY = 2, 8
_FEWEST_OPS = 12


@dataclass(frozen=True, kw_only=True)
class ShapedWorkload(Workload):
    """One shape for one place. Its `requests` are those that the place would get: the last of them is varied."""

    place: Workload
    shape: Shape

    @classmethod
    def of(cls, place: Workload, shape: Shape) -> ShapedWorkload:
        return cls(**{field.name: getattr(place, field.name) for field in fields(Workload)}, place=place, shape=shape)

    @property
    def requests(self) -> tuple[Request, ...]:
        return self.place.requests

    @property
    def with_body(self) -> Request:
        """The request that is varied, as a POST with a small form if it has no body."""
        if isinstance(self.place, PathWorkload):
            return self.place.with_body()
        base = self.requests[-1]
        if base.body:
            return base
        usual = PathWorkload.of_path("/").with_body()
        return base._replace(method=usual.method, body=usual.body, raw=None)

    def with_shape(self, shape: Shape) -> ShapedWorkload:
        return self if shape is self.shape else replace(self, shape=shape)

    def with_default_host(self, host: str | None) -> Workload:
        return replace(self, place=self.place.with_default_host(host))


def parts_of(step: Step) -> list[ShapedWorkload]:
    return [workload for workload in step.workloads if isinstance(workload, ShapedWorkload)]


def not_sent(names: Sequence[str], reason: str, where: str | None = None) -> NotRun:
    return NotRun(NAME, where, reason, tuple(dict.fromkeys(names)))


def steps_for(
    workloads: Sequence[Workload], named: Collection[str], *, can_seal: bool = False
) -> tuple[list[Step], list[NotRun]]:
    """The steps, and what they leave out. `named` is --shape, and `can_seal` says if there is a sealed server."""
    shapes = catalogue.choose(named)
    places = [workload for workload in workloads if workload.seen is not Seen.HELD]
    # A place whose plain request is refused may still take others, but it is the last to get any.
    places.sort(key=lambda place: place.seen is Seen.REFUSED)
    parts, left_out = shared_out(places, shapes)
    by_server: dict[ServerKind, list[ShapedWorkload]] = {ServerKind.VARIED: [], ServerKind.SEALED: []}
    for part in parts:
        base = part.requests[-1]
        # A script could pass a body on to a real service, of which the conf says nothing.
        if part.shape.could_change_things(base) or (can_seal and part.shape.invents_a_body(base)):
            by_server[ServerKind.SEALED].append(part)
        else:
            by_server[ServerKind.VARIED].append(part)

    steps, width = [], _PLACES_PER_MIX * len(catalogue.SHAPES)
    effort = min(1, _PLACES_PER_MIX / max(1, len(places)))
    for server, own in by_server.items():
        for start in range(0, len(own), width):
            steps.append(Step(NAME, tuple(own[start : start + width]), server=server, effort=effort))
    return steps, left_out


def shared_out(places: Sequence[Workload], shapes: Sequence[Shape]) -> tuple[list[ShapedWorkload], list[NotRun]]:
    """Of too many places, those with like directives take turns, so that each kind still meets every shape."""
    if len(places) * len(shapes) <= _MOST_FULL_PLACES * len(catalogue.SHAPES):
        return [ShapedWorkload.of(place, shape) for place in places for shape in shapes], []
    kinds: defaultdict[str, list[Workload]] = defaultdict(list)
    for place in places:
        kinds[place.likeness or place.name].append(place)
    stride = math.ceil(len(kinds) / (2 * _MOST_FULL_PLACES))

    parts = []
    for offset, alike in enumerate(kinds.values()):
        own_shapes = shapes[offset % stride :: stride]
        for turn, place in enumerate(alike):
            parts += [ShapedWorkload.of(place, shape) for shape in own_shapes[turn :: len(alike)]]
    share = "each shape" if stride == 1 else f"1 shape in {stride}"
    reason = (
        f"the {len(places)} locations are of {counted(len(kinds), 'kind')}, and {share} went to one location of each"
        " kind; a --path gets them all"
    )
    return parts, [not_sent([shape.name for shape in shapes], reason, "most locations")]


def schedule_for(step: Step, parts: int, options: HuntOptions, workers: int, tour_seconds: float) -> Schedule:
    """`tour_seconds` is what one operation takes."""
    usual = Schedule.for_requests(options.ops, options.settle, workers)
    if not step.is_mix:
        share = _SHARE_IF_HEAVY if parts_of(step)[0].shape.is_heavy else _SHARE_OF_TIME
        most = max(_FEWEST_OPS, int(options.max_seconds / share / max(tour_seconds, 1e-6)))
        horizon, quiet = min(usual.horizon, most), min(usual.quiet, most // 2)
        early = itertools.takewhile(lambda checkpoint: checkpoint < horizon, usual.checkpoints())
        checkpoints = tuple(sorted({*usual.first_checkpoints, *early, quiet, horizon}))
        return replace(
            usual, first_checkpoints=checkpoints, quiet=quiet, horizon=horizon, is_shortened=quiet < usual.quiet
        )

    tours = min(_QUIET_TOURS * step.effort, _QUIET_SECONDS / max(tour_seconds / 2, 1e-6))
    quiet = max(2, round(tours * options.ops / QUIET_OPS))
    # A suspect gets its own trial, in which a cache has time to fill. So the mix need not wait for that.
    horizon = 3 if step.seeks_suspects else max(16, usual.horizon // parts)
    return replace(usual, warmup=1, first_checkpoints=_TOURS, quiet=quiet, horizon=horizon)


def label_of(step: Step, parts: Sequence[ShapedWorkload], options: HuntOptions) -> Label:
    """`parts` are those of the step that are sent."""
    if not step.is_mix:
        [part] = parts_of(step)
        return Label(NAME, part.name, part.shape.name, "request", part.places, _replay(part, options))
    names = list(dict.fromkeys(part.name for part in parts))
    way = counted(len({part.shape.name for part in parts}), "shape")
    if step.server is ServerKind.SEALED:
        way += " that could change things"
    places = dict.fromkeys(place for part in parts for place in part.places)
    return Label(NAME, names[0] if len(names) == 1 else counted(len(names), "location"), way, "tour", tuple(places))


def _replay(part: ShapedWorkload, options: HuntOptions) -> str:
    request = part.requests[-1]
    path = request.path if options.show_contents else without_query_values(request.path)
    if not options.command:
        return f"proberlib.hunt(server, {NAME!r}, path={path!r}, shape={part.shape.name!r})"
    words = ["--op", NAME, "--shape", part.shape.name]
    # The command has whatever the user named. A place that was derived from the conf must be named now.
    if part.seen:
        words += ["--path", path]
        if request.host:
            words += ["--host", request.host]
    return f"{options.command} {shlex.join(words)}"
