"""Spreads a suite's blocks over worker processes, so that those which sleep do not hold up the rest."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from multiprocessing.connection import wait

from proberlib.building.built import origin_of
from proberlib.hunting.operations import catalogue
from proberlib.hunting.options import HuntOptions, TriedCallSites
from proberlib.process.confinement import Confinement
from proberlib.process.limits import Limits
from proberlib.process.supervisor import Supervisor
from proberlib.server.spec import ServerSpec
from proberlib.settings import Settings
from proberlib.suites.hunter import ANY_PROGRAM, Brief
from proberlib.suites.outline import Heading
from proberlib.suites.program import find_perl
from proberlib.suites.worker import Worker
from proberlib.verdict.observations import BlockRun

MAX_MEMORY = 2 << 30
_TRIALS_PER_BLOCK = 10
# Each is a whole Python process.
_MOST_WAITING = 16
_POLL_SECONDS = 0.1


def brief_for(settings: Settings, named: Sequence[str], options: HuntOptions, confinement: Confinement) -> Brief:
    """Test::Nginx's own variables name the binary and the modules, where our settings do not. Raises ProberError."""
    find_perl(settings.environment)
    catalogue.choose(named)
    modules = settings.environment.get("TEST_NGINX_LOAD_MODULES", "").split()
    nginx = settings.nginx or settings.environment.get("TEST_NGINX_BINARY")
    spec = ServerSpec.from_settings(settings.replace(nginx=nginx, load=(*modules, *settings.load)))
    # `memcheck` may start ASan or valgrind, which RLIMIT_AS would stop.
    may_be_checked = "memcheck" in catalogue.choose(named) and bool(named or spec.modules or origin_of(spec.nginx.path))
    limits = replace(
        Limits.of(settings),
        timeout=settings.timeout or _TRIALS_PER_BLOCK * options.max_seconds * settings.scale,
        max_memory=settings.max_memory or MAX_MEMORY,
        instrumented=spec.sanitized or bool(spec.wrapper) or (may_be_checked and settings.memory_mechanism == "auto"),
        measures_peak=False,
    )
    return Brief(spec, named, options, limits, confinement)


class Pool:
    """`jobs` blocks compute at a time; by default, one for each core."""

    def __init__(self, brief: Brief, jobs: int | None = None) -> None:
        self._jobs = jobs or len(os.sched_getaffinity(0))
        self._most_workers = self._jobs + _MOST_WAITING
        self._workers: list[Worker] = []
        self._shared = ExitStack()
        try:
            self._brief = brief
            if "faults" in catalogue.choose(brief.operations):
                folder = self._shared.enter_context(Supervisor()).make_folder("prober")
                options = replace(brief.options, tried_call_sites=TriedCallSites(folder))
                self._brief = replace(self._brief, options=options)
            self._workers.append(Worker(self._brief))
            self._check_isolation()
        except BaseException:
            self.close()
            raise

    def _check_isolation(self) -> None:
        is_private = self._workers[0].has_private_network()
        replace(self._brief.confinement, is_sealed=True, has_private_network=is_private).require_enforced(ANY_PROGRAM)
        if not is_private:
            # Blocks listen on ports of their own choosing, so on a shared network they take turns.
            self._most_workers = 1

    def hunt(
        self, headings: Sequence[Heading], started: Callable[[str], object] = str
    ) -> Iterator[tuple[Heading, BlockRun]]:
        """Gives each block as soon as it is done."""
        waiting = deque(headings)
        while waiting or self._busy():
            while waiting and (worker := self._free_worker()):
                started(waiting[0].place)
                worker.give(waiting.popleft())
            wait([worker.connection for worker in self._busy()], _POLL_SECONDS)
            in_hand = [(worker.heading, worker.result()) for worker in self._busy()]
            self._workers = [worker for worker in self._workers if worker.is_alive]
            for heading, result in in_hand:
                if heading and result:
                    yield heading, result

    def _busy(self) -> list[Worker]:
        return [worker for worker in self._workers if worker.heading]

    def _free_worker(self) -> Worker | None:
        busy = self._busy()
        if sum(not worker.is_waiting() for worker in busy) >= self._jobs or len(busy) >= self._most_workers:
            return None
        if len(busy) == len(self._workers):
            self._workers.append(Worker(self._brief))
        return next(worker for worker in self._workers if not worker.heading)

    def close(self) -> None:
        for worker in self._workers:
            worker.connection.close()
        while self._workers:
            self._workers.pop().close()
        self._shared.close()
