"""Decides from a gauge's readings alone whether its floor rises. It touches no server, file or clock.

Requests in flight only ever add to a gauge, so its lowest value in a stretch of time, the floor, is what stayed.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from itertools import accumulate, groupby, pairwise
from operator import attrgetter
from statistics import median_low
from typing import Literal, NamedTuple

from proberlib.probe.gauges import Margin

WINDOWS = 8
MIN_POINTS = 3 * WINDOWS
MAX_POINTS = 256
# So many are enough for a gauge that costs too much to be read at every look.
FEW_POINTS = 5
# As parts of the average pace. A rise with a slower step is not steady, and one with a slower end is a cache.
_LEAST_PACE = 1 / 3
_LEAST_LAST_PACE = 2 / 3
# A point with at most this part of the average traffic counts as idle.
_IDLE = 10
# A master may grow at fewer reloads than this because its conf did.
LEAST_RISES = 3
# A steady rise of less than this part of the slack would not pass the slack even in a far longer watch.
_LEAST_CREEP = 1 / 16
# The load may be off by so many clients, since it is read a moment before or after a gauge.
_STRAY_CLIENTS = 2
# A long history also keeps its end in more detail, with a point for so many readings.
_STRIDES_OF_THE_END = (1, 16, 256)
# So many low readings in a row are a fall, for a gauge that may read too low.
_READINGS_OF_A_FALL = 3

State = Literal["growing", "rising", "with load", "filling", "settled", "flat", "unknown"]
"""Growing: steadily and to the end. Rising: lately, but too little or too unevenly to call it a leak.

With load: steadily, but so did the number of clients. Settled: in the first half only.
Filling: by no more than a bounded cache, which grew meanwhile, can explain.
"""


class Moment(NamedTuple):
    seconds: float
    ops: int
    """The server's count of requests or, for its master, of reloads."""
    load: int
    """How many things the process had that hold resources for a good reason, such as live connections."""
    value: int


class Trend(NamedTuple):
    state: State
    first: Moment
    last: Moment
    """The two floors that the state rests on."""
    hidden: int = 0
    """How much could have leaked between them without being seen."""
    settled_growth: int = 0

    @property
    def growth(self) -> int:
        return self.last.value - self.first.value

    @property
    def ops(self) -> int:
        return self.last.ops - self.first.ops

    @property
    def per_second(self) -> float:
        return self.growth and self.growth / (self.last.seconds - self.first.seconds)

    def growth_over(self, other: Trend) -> int:
        """What this gauge gains, at its pace, between the two floors of another."""
        if self.ops and other.ops:
            return round(self.growth * other.ops / self.ops)
        return round(self.per_second * (other.last.seconds - other.first.seconds))


class History:
    """The readings of one gauge in bounded memory. Whenever it is full, each two points become their lower one."""

    def __init__(self, dip: int | None = None) -> None:
        """With `dip`, a reading that is so much lower than the last counts only once the next ones confirm it."""
        self.points: list[Moment] = []
        self.latest = Moment(0, 0, 0, 0)
        self.ends: dict[int, deque[Moment]] = {stride: deque(maxlen=MAX_POINTS) for stride in _STRIDES_OF_THE_END}
        self._dip = dip
        self._unconfirmed: list[Moment] = []
        self._readings = 0
        self._stride = 1
        self._pending = 0

    @property
    def finer_ends(self) -> list[list[Moment]]:
        """Those that show more than `points` does, the longest first."""
        return [list(end) for stride, end in reversed(self.ends.items()) if stride < self._stride]

    def add(self, point: Moment) -> None:
        if self._dip is not None and self.points and point.value < self.ends[1][-1].value - self._dip:
            self._unconfirmed.append(point)
            if len(self._unconfirmed) == _READINGS_OF_A_FALL:
                for low in self._unconfirmed:
                    self._keep(low)
                self._unconfirmed = []
        else:
            self._unconfirmed = []
            self._keep(point)
        self.latest = point

    def _keep(self, point: Moment) -> None:
        for stride, end in self.ends.items():
            if self._readings % stride:
                end[-1] = _floor([end[-1], point])
            else:
                end.append(point)
        self._readings += 1
        if self._pending:
            self.points[-1] = _floor([self.points[-1], point])
        else:
            if len(self.points) == MAX_POINTS:
                self.points = [_floor(self.points[index : index + 2]) for index in range(0, MAX_POINTS, 2)]
                self._stride *= 2
            self.points.append(point)
        self._pending = (self._pending + 1) % self._stride


def judge(points: Sequence[Moment], margin: Margin) -> Trend:
    """There must be at least one point. A leak stops with the traffic, so the busy times are also judged alone."""
    trend = _judge(points, margin)
    least = (points[-1].ops - points[0].ops) / len(points) / _IDLE
    busy = [later for earlier, later in pairwise(points) if later.ops - earlier.ops > least]
    if trend.state != "growing" and busy and (while_busy := _judge(busy, margin)).state == "growing":
        return while_busy
    # In a long watch, a leak may begin late.
    if trend.state == "rising" and (late := _judge(points[len(points) // 2 :], margin)).state == "growing":
        return late
    return trend


def judge_history(history: History, margin: Margin) -> Trend:
    """The last eighth of a long watch may be a day, and its floor says nothing of a leak that began within it."""
    trend, ends = judge(history.points, margin), history.finer_ends
    if trend.state not in ("flat", "settled", "rising"):
        return trend
    # What has been as high before, as with the traffic of each day, is left to the judge of the whole.
    highest = max(floor.value for floor in thinned(history.points, WINDOWS)[:-1])
    for end in ends:
        if _floor(end[-MAX_POINTS // WINDOWS :]).value <= highest + margin.slack:
            continue
        if (late := judge(end, margin)).state == "growing":
            if end is ends[-1]:
                # This is only the last minute or so.
                return late._replace(state="rising")
            return late
    return trend


def judge_few(points: Sequence[Moment], margin: Margin) -> Trend:
    """A few readings do not show what comes and goes, so all of the load may have been in any one of them."""
    if len(points) < FEW_POINTS:
        return Trend("unknown", points[0], points[-1])
    floors = thinned(points, FEW_POINTS)
    noise = margin.slack + margin.per_load * max(point.load for point in points)
    first, middle, last = floors[0], floors[FEW_POINTS // 2], floors[-1]
    growth = last.value - first.value
    if growth > noise and _is_steady(floors) and not _has_stalled(points, 0):
        return Trend("growing", first, last)

    later = [floor.value for floor in floors[FEW_POINTS // 2 :]]
    if _climb(floors) == floors and growth > margin.slack * _LEAST_CREEP:
        return Trend("rising", first, last, growth + noise)
    if last.value - min(later) > noise:
        return Trend("rising", middle, last, last.value - min(later))
    hidden = noise + max(later) - min(later)
    if middle.value - first.value > noise:
        return Trend("settled", middle, last, hidden, middle.value - first.value)
    return Trend("flat", middle, last, hidden)


def judge_master(points: Sequence[Moment], slack: int) -> Trend:
    """Here `ops` counts reloads. A master has nothing in flight, and moves only as it loads a conf."""
    # A first load differs from every reload.
    floors = [_floor(list(same)) for _, same in groupby(points, attrgetter("ops"))][1:] or [points[-1]]
    first, last = floors[0], floors[-1]
    rises = [later.value > earlier.value for earlier, later in pairwise(floors)]
    is_steady = sum(rises) >= max(LEAST_RISES, len(rises) * _LEAST_LAST_PACE) and any(rises[-2:])
    return Trend("growing" if is_steady and last.value - first.value > slack else "flat", first, last)


def thinned(points: Sequence[Moment], most: int) -> list[Moment]:
    return [_floor(window) for window in _windows(points, min(most, len(points)))]


def _windows(points: Sequence[Moment], count: int) -> list[Sequence[Moment]]:
    return [points[a:b] for a, b in pairwise(len(points) * index // count for index in range(count + 1))]


def _judge(points: Sequence[Moment], margin: Margin) -> Trend:
    if len(points) < MIN_POINTS:
        return Trend("unknown", points[0], points[-1])
    windows = _windows(points, WINDOWS)
    floors = [_floor(window) for window in windows]
    wobble = median_low(map(_largest_fall, _windows(points, WINDOWS // 2)))
    noise = margin.slack + 2 * wobble

    def more_load(earlier: int, later: int) -> int:
        """Its rise between two windows. It is not read at the same instant as the gauge."""
        before, after = ([point.load for point in windows[index]] for index in (earlier, later))
        return max(0, min(after) - min(before), median_low(after) - median_low(before))

    def by_load(earlier: int, later: int) -> int:
        """What the load can have added between two windows."""
        return margin.per_load * more_load(earlier, later)

    def follows_load(earlier: int, step: int, growth: int) -> bool:
        # Clients drift between workers at no steady pace. A count that gains one with each of them is no leak.
        if by_load(earlier, -1) and growth <= more_load(earlier, -1) + _STRAY_CLIENTS:
            return True
        loads = [median_low(point.load for point in window) for window in windows[earlier::step]]
        return growth <= noise + by_load(earlier, -1) and all(a < b for a, b in pairwise(loads))

    # The first window is left out, since a new worker sets things up in it.
    last, middle, climb = floors[-1], floors[WINDOWS // 2], _climb(floors[1:])
    growth = last.value - floors[1].value
    # A floor that rises in every window is no accident of what comes and goes, however much that is.
    rose_throughout = len(climb) == WINDOWS - 1
    least_creep = margin.slack * _LEAST_CREEP
    if growth > least_creep and (growth > 2 * wobble or rose_throughout) and _is_steady(floors[1::2]):
        if follows_load(1, 2, growth):
            if growth > noise:
                return Trend("with load", floors[1], last, growth + noise)
        elif growth <= 2 * wobble or not _has_stalled(points[len(windows[0]) :], wobble):
            slack = margin.slack
            if rose_throughout and margin.steady_slack is not None:
                slack = margin.steady_slack
            if growth > slack + 2 * wobble:
                return Trend("growing", floors[1], last)
            return Trend("rising", floors[1], last, growth + noise)

    lately = last.value - middle.value
    is_new_high = last.value - max(floor.value for floor in floors[: WINDOWS // 2 + 1]) > noise
    if is_new_high and lately > noise + by_load(WINDOWS // 2, -1):
        return Trend("rising", middle, last, lately)

    # A leak that has begun late, or after a burst, has reached no new high yet.
    start, climbed = WINDOWS - len(climb), last.value - climb[0].value
    if len(climb) > 2 and not _fills_again(floors[:start], climb):
        is_large = climbed > noise + by_load(start, -1)
        creeps = len(climb) >= WINDOWS // 2 and climbed > max(least_creep, 2 * wobble) and _is_steady(climb)
        if is_large or (creeps and not follows_load(start, 1, climbed)):
            return Trend("rising", climb[0], last, climbed)

    # Whatever went away meanwhile made room for a leak of its size.
    hidden = noise + max(lately, 0) + max(-lately, by_load(-1, WINDOWS // 2))
    early = middle.value - floors[0].value
    if early > noise + by_load(0, WINDOWS // 2):
        return Trend("settled", middle, last, hidden, early)
    return Trend("flat", middle, last, hidden)


def _climb(floors: Sequence[Moment]) -> list[Moment]:
    """The floors at the end of which each is higher than the one before."""
    start = len(floors) - 1
    while start > 0 and floors[start - 1].value < floors[start].value:
        start -= 1
    return list(floors[start:])


def _fills_again(earlier: Sequence[Moment], climb: Sequence[Moment]) -> bool:
    """Whether the gauge rose at about this pace before, to at least this height, and was then emptied."""
    before = _climb(earlier)
    if len(before) <= 2 or before[-1].value < climb[-1].value:
        return False
    # If most of what went away had not come at that pace, it was a burst on top of the same leak.
    if before[-1].value - climb[0].value > 2 * (before[-1].value - before[0].value):
        return False
    then, now = (Trend("rising", floors[0], floors[-1]).per_second for floors in (before, climb))
    return then / 2 <= now <= then * 2


def _floor(points: Sequence[Moment]) -> Moment:
    seconds, ops, _, value = min(points, key=attrgetter("value"))
    return Moment(seconds, ops, min(map(attrgetter("load"), points)), value)


def _largest_fall(points: Sequence[Moment]) -> int:
    """A leak never goes down, so the falls measure what comes and goes, however fast the leak beside it is."""
    values = [point.value for point in points]
    return max(high - value for high, value in zip(accumulate(values, max), values, strict=True))


def _is_steady(floors: Sequence[Moment]) -> bool:
    """Up in every step, and in the last about as fast as in all: by the clock, or by the requests."""
    first, last = floors[0], floors[-1]

    def pace(earlier: Moment, later: Moment) -> float:
        """As a part of the average."""
        spans = [(later.seconds - earlier.seconds) / (last.seconds - first.seconds)]
        if later.ops > earlier.ops:
            spans.append((later.ops - earlier.ops) / (last.ops - first.ops))
        return (later.value - earlier.value) / (last.value - first.value) / min(spans)

    *early, latest = (pace(*step) for step in pairwise(floors))
    return min(early) >= _LEAST_PACE and latest >= _LEAST_LAST_PACE


def _has_stalled(points: Sequence[Moment], wobble: int) -> bool:
    """Whether the last new high is much longer ago than any was before, as when a cache has just become full."""
    # A value counts only as far as no later one is lower.
    lasting = reversed(list(accumulate((point.value for point in reversed(points)), min)))
    highs: list[Moment] = []
    for point, value in zip(points, lasting, strict=True):
        if not highs or value > highs[-1].value + wobble:
            highs.append(point._replace(value=value))
    longest_wait = max((b.seconds - a.seconds for a, b in pairwise(highs)), default=0)
    most_requests = max((b.ops - a.ops for a, b in pairwise(highs)), default=0)
    end = points[-1]
    by_requests = end.ops - highs[-1].ops > 2 * most_requests or end.ops == points[0].ops
    return by_requests and end.seconds - highs[-1].seconds > 2 * longest_wait
