"""Tells a worker that hangs from one that works or sleeps. It touches no server or clock."""

from __future__ import annotations

HANG_SECONDS = 5


class Pulse:
    """A worker updates its cached time on each turn of its event loop, unless `timer_resolution` makes that rarer."""

    def __init__(self) -> None:
        self.stuck_for = self.longest = 0.0
        self._stuck_at_clock: int | None = None
        self._stuck_since = 0.0

    def add(self, clock: int, *, is_at_rest: bool, began: float, ended: float) -> None:
        """The clock was read at some time between `began` and `ended`, which are far apart if we were held up.

        Only the time between two sightings of a worker at work counts: before the first it may have slept.
        """
        if is_at_rest:
            self._stuck_at_clock, self.stuck_for = None, 0.0
        elif clock != self._stuck_at_clock:
            self._stuck_at_clock, self._stuck_since, self.stuck_for = clock, ended, 0.0
        else:
            self.stuck_for = began - self._stuck_since
            self.longest = max(self.longest, self.stuck_for)

    def has_hung(self, timer_resolution: float) -> bool:
        return self.longest >= HANG_SECONDS + timer_resolution
