"""A server on which the search runs, under the tracer. Nothing is judged here: what it finds gets a trial elsewhere."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager

from proberlib.errors import CheckFailed
from proberlib.hunting.explore.clues import Block
from proberlib.hunting.explore.operation import NAME, Explore
from proberlib.hunting.explore.scout import Scout
from proberlib.hunting.explore.search import Fate, Sent
from proberlib.hunting.explore.territory import Territory
from proberlib.hunting.measure.progress import NoProcessorTime
from proberlib.hunting.operations.base import Misbehaved
from proberlib.hunting.options import HuntOptions
from proberlib.hunting.plan.step import Step
from proberlib.hunting.plan.workload import Workload
from proberlib.hunting.variety.plan import ShapedWorkload
from proberlib.hunting.variety.request_shapes import PLAIN
from proberlib.hunting.variety.shape import Shape
from proberlib.probe import procfs
from proberlib.probe.snapshot import NoSnapshot
from proberlib.server.boot import OwnServer
from proberlib.trace.tracer import Tracer


class Outing:
    """The search's `Destination`: one workload on the traced server."""

    def __init__(self, workload: Workload, sender: Explore, scout: Scout, tracer: Tracer, deadline: float) -> None:
        self.path = workload.requests[-1].path.partition("?")[0]
        self.scout = scout
        self._workload = workload
        self._sender = sender
        self._lock = tracer.lock
        self._deadline = deadline

    def send(self, shape: Shape, *, study: bool = False, awaited: Sequence[Block] = ()) -> Sent:
        if time.monotonic() > self._deadline:
            raise TimeoutError("the time ran out (--max-seconds)")
        scout = self.scout
        with self._lock:
            scout.await_blocks(awaited)
            if study:
                scout.begin_study()
        fate = self._send(ShapedWorkload.of(self._workload, shape))
        with self._lock:
            scout.end_study()
            sent = Sent(fate, scout.new_blocks, scout.clues, self._sender.last_status, not scout.awaited)
            if fate is not Fate.ANSWERED:
                scout.forget(scout.new_blocks)
            scout.new_blocks, scout.clues = [], []
        return sent

    def _send(self, part: ShapedWorkload) -> Fate:
        try:
            return Fate.ANSWERED if self._sender.send_alone(part) else Fate.LEFT_OUT
        except (Misbehaved, ConnectionError):
            return Fate.WENT_WRONG if procfs.is_alive(self._sender.target.master()) else Fate.ENDED_THE_SERVER
        except (OSError, CheckFailed, NoSnapshot, NoProcessorTime):
            return Fate.ENDED_THE_SERVER


@contextmanager
def outing_to(
    server: OwnServer, workload: Workload, territories: Mapping[str, Territory], options: HuntOptions, deadline: float
) -> Iterator[Outing]:
    """Raises Untraceable and DoesNotApply."""
    scout = Scout(territories)
    with ExitStack() as opened:
        step = Step(NAME, (ShapedWorkload.of(workload, PLAIN),))
        sender = opened.enter_context(closing(Explore(server, step, options)))
        tracer = opened.enter_context(Tracer(server.master(), sender.workers, [scout]))
        yield Outing(workload, sender, scout, tracer, deadline)
