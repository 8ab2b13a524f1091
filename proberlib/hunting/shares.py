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
    """What an assistant tells after each step, and once more when its server has quit."""

    first: int
    observations: Sequence[Observation]
    """Those from number `first` on. One is told again, since it is charged with what a server logs as it quits."""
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
        self.is_done = False
        self._steps = steps
        self._steps_done = 0
        self._spec = spec
        self._assistant = Assistant(_serve, Limits(), (steps, spec, options, excuses))
        self.connection = self._assistant.connection

    @property
    def step_in_hand(self) -> Step | None:
        if self._steps_done < len(self._steps):
            return self._steps[self._steps_done]
        return None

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
        self.is_done = self.step_in_hand is None
        self._steps_done += 1

    def close(self) -> None:
        self._assistant.close()


def await_all(
    shares: Sequence[RunningShare], started: Callable[[str], object], finished: Callable[[str], object]
) -> None:
    """Raises ProberError."""

    def announce(share: RunningShare, tell: Callable[[str], object]) -> None:
        if step := share.step_in_hand:
            tell(str(step.label()))

    for share in shares:
        announce(share, started)
    while busy := [share for share in shares if not share.is_done]:
        ready = wait([share.connection for share in busy])
        for share in busy:
            if share.connection in ready:
                announce(share, finished)
                share.take_news()
                announce(share, started)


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
    first = 0

    def tell() -> None:
        nonlocal first
        tally = counter.take_tally() if counter else None
        caller.send(_News(first, ground.observations[first:], ground.not_run, ground.changes, tally, missing_code))
        first = max(0, len(ground.observations) - 1)

    for step in steps:
        ground.move_to(step)
        for taken in splitter.take(step):
            ground.record(taken)
        tell()
    ground.retire_last_server()
    tell()
