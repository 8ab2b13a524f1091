"""A process that hunts blocks. It has a network of its own, which holds the Perl programs, nginx and the clients."""

from __future__ import annotations

import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path

from proberlib.errors import ProberError
from proberlib.probe import procfs
from proberlib.process.assistant import Assistant
from proberlib.server.ports import lease_ports
from proberlib.suites.hunter import Brief, Hunter
from proberlib.suites.outline import Heading
from proberlib.trace.line_counter import Tally
from proberlib.verdict.doubts import Doubt, DoubtKind
from proberlib.verdict.observations import BlockRun

# Test::Nginx's own, which some suites spell out.
_USUAL_PORT = 1984
# A worker that computes for less than this share of so many seconds is waiting for its block.
_IDLE_SHARE, _IDLE_SECONDS = 0.25, 0.3


class Worker:
    """The caller's side."""

    def __init__(self, brief: Brief) -> None:
        self.heading: Heading | None = None
        """The block in hand."""
        self.is_alive = True
        self._limits = brief.limits
        self._line_counter = brief.spec.line_counter
        self._began = time.monotonic()
        self._is_waiting = False
        self._computed = (self._began, dict[int, float]())
        context = brief.spec.context
        self._assistant = Assistant(_serve, replace(brief.limits, timeout=None), brief, context.env, context.cwd)
        self.connection = self._assistant.connection

    def has_private_network(self) -> bool:
        """Ask before the first block. It waits for the process to start."""
        self._assistant.send(None)
        try:
            answer: bool = self.connection.recv()
        except (EOFError, OSError):
            raise ProberError("a process to hunt blocks in did not start; is --max-memory too low?") from None
        return answer

    def give(self, heading: Heading) -> None:
        self.heading, self._began, self._is_waiting = heading, time.monotonic(), False
        self._computed = (self._began, _runnable_seconds(self._assistant.pid))
        self._assistant.send(heading)

    def result(self) -> BlockRun | None:
        """None while the block in hand is under way."""
        assert self.heading
        seconds, limit = time.monotonic() - self._began, self._limits.timeout
        if self.connection.poll():
            try:
                answer: tuple[BlockRun, Tally] = self.connection.recv()
            except (EOFError, OSError):
                is_memory = self._assistant.supervisor.ended_early == "memory"
                doubt = "it went over the memory limit (--max-memory)" if is_memory else "its hunt was killed"
            else:
                hunted, tally = answer
                self.heading = None
                if self._line_counter:
                    self._line_counter.add(tally)
                return hunted
        elif limit and seconds > limit:
            doubt = f"it took more than {limit:g} s (--timeout)"
        else:
            return None
        self.close()
        return self.heading.without_a_hunt(Doubt(DoubtKind.LIMIT, doubt), seconds)

    def is_waiting(self) -> bool:
        """Whether its block sleeps, and so leaves the processor to others."""
        (since, before), now = self._computed, time.monotonic()
        if now - since >= _IDLE_SECONDS:
            self._computed = (now, after := _runnable_seconds(self._assistant.pid))
            # The time of a process that has ended is lost, but a tree that changes is at work.
            is_same = after.keys() == before.keys()
            self._is_waiting = is_same and sum(after.values()) - sum(before.values()) < _IDLE_SHARE * (now - since)
        return self._is_waiting

    def close(self) -> None:
        self.is_alive = False
        self._assistant.close()


def _runnable_seconds(root: int) -> dict[int, float]:
    """For each process of a tree. Time in line for a processor counts, or on a busy machine all would seem to sleep."""
    seconds, pids = {}, [root]
    for pid in pids:
        seconds[pid] = 0.0
        with suppress(procfs.Gone, PermissionError):
            pids += procfs.children(pid)
            seconds[pid] = sum(map(int, procfs.read(pid, "schedstat").split()[:2])) / 1e9
    return seconds


def _serve(caller: Connection, folder: Path, brief: Brief) -> None:
    """The worker's side. It ends when the caller hangs up."""
    with ExitStack() as resources:
        confinement = replace(brief.confinement, own=[folder]).sealed()
        port = _USUAL_PORT if confinement.has_private_network else resources.enter_context(lease_ports())
        hunter = Hunter(brief, folder, port, confinement)
        while True:
            heading = caller.recv()
            if heading is None:
                caller.send(confinement.has_private_network)
            else:
                counter = brief.spec.line_counter
                caller.send((hunter.hunt(heading), counter and counter.take_tally()))
