"""Reads a running nginx again and again. It never traces, signals, writes to or sends a request to it.

This file keeps the time: when to look, when to do a slow job, and when to work out the verdict so far.
"""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace

from proberlib.errors import UsageError
from proberlib.probe import running
from proberlib.verdict.decide import Policy, decide
from proberlib.verdict.report import Report
from proberlib.waiting import pause
from proberlib.watching import budget, floors
from proberlib.watching.budget import TimedJob
from proberlib.watching.feeds import Feed, open_feeds
from proberlib.watching.server import WatchedServer

EVERY_SECONDS = 0.25
# We promise a tenth of a core for each worker, and half a core in all. The rest is for our start and our report.
_SHARE_OF_A_CORE, _MOST_SHARES = 0.08, 5
# The parts of that share which the looks may take: alone, and when slow jobs are waiting. Reviews have their own.
_FOR_LOOKS, _FOR_LOOKS_BESIDE_SLOW_JOBS, _FOR_REVIEWS = 0.8, 0.15, 0.1
# Slow jobs may begin with, and keep in reserve, the income of so many seconds.
_RESERVE_SECONDS = 3
# Reviews come every so many looks or seconds, whichever is sooner, and in a long watch ever more seldom.
_LOOKS_BETWEEN_REVIEWS, _SECONDS_BETWEEN_REVIEWS, _MOST_SECONDS_BETWEEN_REVIEWS = 4, 1, 15


def watch(
    pid: running.Pid,
    seconds: float | None = None,
    *,
    every: float | None = None,
    ignore: Collection[str] = (),
    show_contents: bool = False,
    check: bool = True,
    jsonl: str | os.PathLike[str] | None = None,
    prometheus: str | os.PathLike[str] | None = None,
    until: Callable[[Report], object] | None = None,
) -> Report:
    """Read a running nginx for that long, or until Ctrl-C, and fail with the evidence unless it stays flat.

    `pid` is the master's, a worker's, or a pid file. With `check=False` the report is returned whatever its `.verdict`.
    The files `jsonl` and `prometheus` are kept up to date with the report so far. `until` is called with each such
    report, and ends the watch by returning a true value.
    """
    if not all(value is None or value > 0 for value in (seconds, every)):
        raise UsageError("the time to watch for, and the time between readings, must be above 0")
    server = WatchedServer(pid, ignore, show_contents=show_contents)
    report = _Watch(server, seconds or math.inf, every, open_feeds(jsonl, prometheus), until).run()
    if check:
        report.check()
    return report


class _Over(Exception):
    """It also ends the slow job that may be under way."""


class _Watch:
    def __init__(
        self,
        server: WatchedServer,
        seconds: float,
        every: float | None,
        feeds: Sequence[Feed],
        until: Callable[[Report], object] | None,
    ) -> None:
        self._server, self._duration, self._every, self._feeds, self._until = server, seconds, every, feeds, until
        self._began = time.monotonic()
        self._last_look = self._next_look = self._next_review = 0.0
        self._cost_of_last_review = 0.0
        self._slow_jobs: list[TimedJob] = []
        self._reserve = self._share * _RESERVE_SECONDS
        self._failed_writes: dict[str, str] = {}

    @property
    def _seconds(self) -> float:
        return time.monotonic() - self._began

    @property
    def _share(self) -> float:
        return _SHARE_OF_A_CORE * min(_MOST_SHARES, max(1, len(self._server.family.workers)))

    def run(self) -> Report:
        with suppress(KeyboardInterrupt, _Over):
            while True:
                self._look_if_due()
                if job := next((job for job in self._slow_jobs if job.has_saved_enough), None):
                    job.run(meanwhile=self._look_if_due)
                    # It has had its turn, until the next look asks for it again.
                    self._slow_jobs = [other for other in self._slow_jobs if other is not job]
                else:
                    pause(min(self._next_look, self._duration) - self._seconds)
        return self._report(is_final=True)

    def _look_if_due(self) -> None:
        seconds = self._seconds
        # However short the watch, it takes one look.
        if seconds >= self._duration and self._next_look:
            raise _Over
        if seconds < self._next_look:
            return
        began = time.thread_time()
        self._slow_jobs = self._server.look(seconds)
        if self._server.has_exited:
            raise _Over
        cost = time.thread_time() - began
        self._pay_slow_jobs(seconds - self._last_look, cost)
        interval = self._interval(cost)
        self._last_look, self._next_look = seconds, seconds + interval
        if seconds >= self._next_review:
            self._review(interval)
        # However long all that took, a slow job gets some time before the next look.
        self._next_look = max(self._next_look, self._seconds + min(interval, cost))

    def _interval(self, cost: float) -> float:
        if self._every:
            return self._every
        part = _FOR_LOOKS_BESIDE_SLOW_JOBS if self._slow_jobs else _FOR_LOOKS
        # A short watch still gets enough readings.
        longest = self._duration / (floors.MIN_POINTS * 1.5)
        return min(longest, max(EVERY_SECONDS, cost / (part * self._share)))

    def _pay_slow_jobs(self, elapsed: float, cost_of_look: float) -> None:
        """They get what the look has left of the share, but half of it even where looks were asked for more often."""
        earned = elapsed * self._share
        income = max(earned * (1 - _FOR_REVIEWS) - cost_of_look, earned / 2)
        left_over = budget.share_out(self._reserve + income, self._slow_jobs)
        self._reserve = min(left_over, self._share * _RESERVE_SECONDS)

    def _review(self, interval: float) -> None:
        """This also has what grows named, while its worker is still there."""
        began, seconds = time.thread_time(), self._seconds
        report = self._report(is_final=False)
        cost = time.thread_time() - began
        if self._until and self._until(report):
            raise _Over
        usual = min(_LOOKS_BETWEEN_REVIEWS * interval, _SECONDS_BETWEEN_REVIEWS)
        in_a_long_watch = min(seconds / 100, _MOST_SECONDS_BETWEEN_REVIEWS)
        # One review may be costly by chance, with an import or a garbage collection in it. Paying for that alone
        # would leave the verdict out of date for minutes.
        lasting_cost, self._cost_of_last_review = min(cost, self._cost_of_last_review), cost
        self._next_review = seconds + max(usual, in_a_long_watch, lasting_cost / (_FOR_REVIEWS * self._share))

    def _report(self, *, is_final: bool) -> Report:
        run = self._server.observed(self._seconds, is_final=is_final)
        report = decide(run, Policy())
        for feed in self._feeds:
            try:
                feed.write(report, list(self._server.latest_readings()), is_final=is_final)
            except BrokenPipeError:
                # Its reader has left, as `head` does.
                if not is_final:
                    raise _Over from None
            except OSError as error:
                # A full disk must not end a watch of days.
                self._failed_writes[str(feed.path)] = f"Could not always write {feed.path}: {error.strerror}."
        if self._failed_writes:
            return decide(replace(run, remarks=[*run.remarks, *self._failed_writes.values()]), Policy())
        return report
