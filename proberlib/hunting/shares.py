"""Spreads the trials of a very large conf over the cores.

Its locations are divided into shares. Each share goes to an assistant process with a server of its own, which takes the
same steps in the same order as a hunt of those locations alone would. That includes the steps of the whole server, such
as `reload`, since what they show may depend on the requests that this very server has had.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import NamedTuple

from proberlib.errors import CheckFailed, ProberError
from proberlib.hunting.ground import Ground
from proberlib.hunting.options import HuntOptions
from proberlib.hunting.plan import mixes
from proberlib.hunting.plan.step import Step
from proberlib.process.assistant import Assistant
from proberlib.process.limits import Limits
from proberlib.server import hunted
from proberlib.server.missing_code import MissingCode
from proberlib.server.spec import ServerSpec
from proberlib.trace.line_counter import Tally
from proberlib.verdict.causes import Excuses
from proberlib.verdict.observations import NotRun, Observation


class _News(NamedTuple):
    """What an assistant tells whenever it has got further, since the caller may be interrupted at any moment."""

    steps_done: int
    has_server_quit: bool
    first: int
    observations: Sequence[Observation]
    """Those from number `first` on, and then what the trial in hand has found by now.

    One is told again, since it is charged with what a server logs as it quits.
    """
    not_run: Sequence[NotRun]
    changes: Mapping[str, int]
    tally: Tally | None
    missing_code: MissingCode | None


class RunningShare:
    """The caller's side of one share. Its trials begin at once."""

    def __init__(self, steps: Sequence[Step], spec: ServerSpec, options: HuntOptions, excuses: Excuses) -> None:
        self.observations: list[Observation] = []
        self.not_run: Sequence[NotRun] = ()
        self.changes: Mapping[str, int] = {}
        self.has_server_quit = False
        self.steps_done = 0
        self.steps = steps
        self._spec = spec
        self._assistant = Assistant(_serve, Limits(), (steps, spec, options, excuses))
        self.connection = self._assistant.connection

    def take_news(self) -> None:
        """It waits for some. Raises ProberError."""
        try:
            news: _News | ProberError = self.connection.recv()
        except (EOFError, OSError):
            raise ProberError("a process that hunted some of the locations has died; try --jobs 1") from None
        if isinstance(news, ProberError):
            raise news
        self.observations[news.first :] = news.observations
        self.not_run, self.changes = news.not_run, news.changes
        if self._spec.line_counter and news.tally:
            self._spec.line_counter.add(news.tally)
        if self._spec.missing_code and news.missing_code:
            self._spec.missing_code.add(news.missing_code)
        self.steps_done, self.has_server_quit = news.steps_done, news.has_server_quit

    def close(self) -> None:
        self._assistant.close()


def await_all(
    shares: Sequence[RunningShare], started: Callable[[str], object], finished: Callable[[str], object]
) -> None:
    """Raises ProberError."""

    def announce_step_in_hand(share: RunningShare) -> None:
        if share.steps_done < len(share.steps):
            started(str(share.steps[share.steps_done].label()))

    for share in shares:
        announce_step_in_hand(share)
    while busy := [share for share in shares if not share.has_server_quit]:
        ready = wait([share.connection for share in busy])
        for share in busy:
            if share.connection not in ready:
                continue
            done_before = share.steps_done
            share.take_news()
            if share.steps_done > done_before:
                finished(str(share.steps[done_before].label()))
                announce_step_in_hand(share)


def _serve(caller: Connection, folder: Path, orders: tuple[Sequence[Step], ServerSpec, HuntOptions, Excuses]) -> None:
    """The assistant's side."""
    steps, spec, options, excuses = orders
    try:
        # This process finds out for itself what the kernel can enforce.
        if not hunted.can_have_company(spec):
            raise ProberError("a second process cannot confine its server here; try --jobs 1")
        assert spec.confinement
        # The prefixes lie in this folder, which the workers must be able to enter.
        spec = replace(spec, confinement=replace(spec.confinement, own=[*spec.confinement.own, folder]))
        with closing(Ground(spec, options, excuses, ())) as ground:
            _take_steps(steps, ground, caller)
    except (ProberError, CheckFailed, OSError) as error:
        caller.send(ProberError(str(error)))


def _take_steps(steps: Sequence[Step], ground: Ground, caller: Connection) -> None:
    splitter = mixes.Splitter(ground.options, ground.take_alone, ground.attempt)
    counter, missing_code = ground.spec.line_counter, ground.spec.missing_code
    first = steps_done = 0

    def tell(*, has_server_quit: bool = False) -> None:
        nonlocal first
        tally = counter.take_tally() if counter else None
        seen = ground.observed_by_now()[first:]
        caller.send(
            _News(steps_done, has_server_quit, first, seen, ground.not_run, ground.changes, tally, missing_code)
        )
        first = max(0, len(ground.observations) - 1)

    ground.on_finding = tell
    for step in steps:
        ground.move_to(step)
        for taken in splitter.take(step):
            ground.record(taken)
        steps_done += 1
        tell()
    ground.retire_last_server()
    tell(has_server_quit=True)
