"""The histories of one process's gauges, their trends, and which gauge stands in for one that cannot be read.

It touches no server or clock.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from proberlib.probe import gauges
from proberlib.probe.evidence import Leftover
from proberlib.probe.gauges import Margin
from proberlib.verdict.findings import Key
from proberlib.watching import floors
from proberlib.watching.floors import History, Moment, Trend
from proberlib.watching.readings import READ, RESIDENT, gauge_of

LUA = "lua_bytes"
# A gauge that has not been read in this last part of the time says nothing of the end.
_STALE = 1 / 3
# A worker's trend is forgotten once a later one is flat after so many times its life, in time and in requests.
_LIVES = 3
# The most that one TLS session takes, which it does with a client's certificate.
_PER_SESSION = {"heap_chunks": 200, "heap_bytes": 16 << 10, RESIDENT: 16}


class Course(NamedTuple):
    """How one gauge went in one process."""

    key: Key
    pid: int
    trend: Trend
    points: Sequence[Moment]
    limit: int | None
    facts: Sequence[Leftover] | None
    """What grew. None if it did not, or only as the effect of another gauge."""
    set_aside: int = 0
    """So much of the limit is taken by what the gauge leaves out."""

    @property
    def is_of_one_process(self) -> bool:
        gauge = gauges.find(self.key.gauge)
        return gauge is None or gauge.scope != "server"

    @property
    def seconds_to_limit(self) -> float | None:
        if self.limit is None or self.trend.growth <= 0:
            return None
        return max(0, self.limit - self.set_aside - self.trend.last.value) / self.trend.per_second


class Judged(NamedTuple):
    trend: Trend
    points: Sequence[Moment]


class Histories:
    def __init__(self, margins: Mapping[str, Margin], *, is_master: bool) -> None:
        """`margins` has one for each gauge that is read."""
        self.looks = 0
        self.by_name: dict[str, History] = defaultdict(History)
        self.lua_collections = History()
        """What was left of Lua's heap after each of its own collections."""
        self.tls_sessions = History()
        """How many the process keeps in its heap."""
        self._margins = margins
        self._is_master = is_master
        self._first_look = self._last_look = 0.0

    def add(self, name: str, point: Moment) -> None:
        if name == LUA and name not in self.by_name:
            # Other gauges can only read too high. But a busy worker may move a part of its Lua from under our count.
            self.by_name[name] = History(dip=self._margins[name].steady_slack)
        # An inventory is a reading too, and may be the second of its look.
        if not self.by_name[name].points or self.by_name[name].latest.seconds < point.seconds:
            self.by_name[name].add(point)

    def note_look(self, seconds: float) -> None:
        if not self.looks:
            self._first_look = seconds
        self.looks += 1
        self._last_look = seconds

    def judged(self) -> dict[str, Judged]:
        found = {name: self._judge(name, history) for name, history in self.by_name.items()}
        if LUA in self._margins and self.lua_collections.points and not is_known(found, LUA):
            collected = self._judge(LUA, self.lua_collections)
            if collected.trend.state != "unknown":
                found[LUA] = collected
        heap = [name for name in self._margins if READ[name].in_heap]
        if heap and RESIDENT in found:
            # A leak may fill memory that is resident already. So beside a heap that can be read, if only in a
            # longer watch, resident memory may convict but never acquit.
            is_needed = not all(is_known(found, name) for name in heap)
            if not (is_needed and found[RESIDENT].trend.state == "growing"):
                del found[RESIDENT]
        return found

    def _judge(self, name: str, history: History) -> Judged:
        points, margin = list(history.points), self._margins[gauge_of(name)]
        if self._is_master:
            # A master has no requests in flight, which are what the slack in descriptors is for.
            return Judged(floors.judge_master(points, 0 if name == "fds" else margin.slack), points)
        if len(points) < floors.MIN_POINTS <= self.looks:
            trend = floors.judge_few(points, margin)
        else:
            trend = floors.judge_history(history, margin)
        if trend.state == "growing" and self._sessions_explain(name, trend):
            trend = trend._replace(state="filling")
        is_stale = self._last_look - history.latest.seconds > _STALE * (self._last_look - self._first_look)
        if is_stale and trend.state in ("flat", "settled"):
            trend = Trend("unknown", points[0], points[-1])
        return Judged(trend, points)

    def _sessions_explain(self, name: str, trend: Trend) -> bool:
        """They must have grown in the second half of the trend too. Otherwise the gauge went on without them."""
        if name not in _PER_SESSION or not (points := self.tls_sessions.points):
            return False
        middle = (trend.first.seconds + trend.last.seconds) / 2
        at_middle = min(points, key=lambda point: abs(point.seconds - middle)).value
        gained_lately = self.tls_sessions.latest.value - at_middle
        return trend.growth <= 2 * gained_lately * _PER_SESSION[name]


def is_outlived(departed: Course, successor: Course) -> bool:
    """Whether a later worker has shown that what an earlier one gained was warm-up, such as a cache that filled."""
    (began, ended), (next_began, next_ended) = ((one.points[0], one.points[-1]) for one in (departed, successor))
    if successor.trend.state not in ("flat", "settled") or next_began.seconds < ended.seconds:
        return False
    has_lived_longer = next_ended.seconds - next_began.seconds >= _LIVES * (ended.seconds - began.seconds)
    return has_lived_longer and next_ended.ops - next_began.ops >= _LIVES * (ended.ops - began.ops)


def is_known(judged: Mapping[str, Judged], name: str) -> bool:
    """For `shm_bytes`, whether all zones are."""
    states = [one.trend.state for other, one in judged.items() if gauge_of(other) == name]
    return bool(states) and "unknown" not in states
