"""Sends each operation once to servers under a checker, and notes after which one each misuse appears.

A server that has used freed memory, or has lost a worker, is replaced, and the tour goes on with the next operation.
If that is what the plain request does somewhere, every other request would too, so that place gets no more.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import NamedTuple

from proberlib.errors import ProberError
from proberlib.hunting import once
from proberlib.hunting.memcheck.blame import Misuse, NeedsOrigins
from proberlib.hunting.memcheck.checked_server import CheckedServer
from proberlib.hunting.memcheck.courier import Courier
from proberlib.hunting.memcheck.private_copy import PrivateCopy
from proberlib.hunting.memcheck.tools import Tool, Valgrind
from proberlib.hunting.operations.base import Operation
from proberlib.hunting.operations.catalogue import PLAIN_OPERATIONS
from proberlib.hunting.options import HuntOptions
from proberlib.hunting.plan.step import Step
from proberlib.server.boot import OwnServer
from proberlib.server.spec import ServerSpec
from proberlib.text import one_line
from proberlib.verdict.findings import Label, joined
from proberlib.verdict.observations import Checker

_MOST_WRECKS_OF_A_PLACE, _MOST_WRECKS = 3, 12
_REPEATING_SECONDS = 10
_UNKNOWN_INSTRUCTION = "nginx died of SIGILL; valgrind knows no AVX-512, so build without -march=native"
_AT_START = Label("start-up", "")


class Leg(NamedTuple):
    """One operation of a tour, and how it was answered."""

    label: Label
    step: Step
    statuses: Counter[int]


@dataclass
class Diary:
    """What a tour has done and seen by now."""

    checker: Checker
    seconds: float = 0.0
    sent: list[Leg] = field(default_factory=list)
    misuses: list[tuple[Label, Misuse]] = field(default_factory=list)
    wrecks: Counter[str | None] = field(default_factory=Counter)
    """For each place, how many servers had to be replaced after a request to it."""
    given_up: dict[str | None, str] = field(default_factory=dict)
    """For each place that did not get all, why."""
    left_out: list[str] = field(default_factory=list)
    """Why some steps were not taken, where the trials leave them out too."""

    @property
    def has_run(self) -> bool:
        return bool(self.sent or self.misuses)


class Stopped(Exception):
    """The hunt is over, and nobody waits for the tour any more."""


class Tour:
    def __init__(self, copy: PrivateCopy, tool: Tool, options: HuntOptions) -> None:
        self.diary = Diary(tool.checker)
        self._copy = copy
        self._tool = tool
        self._options = options
        self._checked: CheckedServer | None = None
        self._kept: tuple[ServerSpec, OwnServer] | None = None
        """What `_checked` runs, if that has come through a whole `take` unharmed. A boot takes valgrind a second."""
        self._is_stopped = False

    def close(self) -> None:
        """End the server that is kept for the next `take`. The tour may go on."""
        checked, self._checked, self._kept = self._checked, None, None
        if checked:
            checked.close()

    def stop(self) -> None:
        """For another thread. `take` then raises Stopped."""
        self._is_stopped = True
        if checked := self._checked:
            checked.kill()

    def give_up(self, reason: str) -> None:
        """Nothing more is sent to any place."""
        self.diary.given_up.setdefault(_AT_START.path, one_line(reason))

    def take(
        self, spec: ServerSpec, steps: Sequence[Step], is_wanted: Callable[[Label], bool] = bool, repeats: int = 1
    ) -> None:
        """With `repeats`, each operation is repeated until it does harm. Raises ProberError if nginx cannot boot."""
        began = time.monotonic()
        deadline = began + self._options.max_seconds * spec.patience.scale
        done: set[tuple[str, str]] = set()

        def is_due(operation: Operation) -> bool:
            label = operation.label
            if time.monotonic() > deadline:
                self.diary.given_up.setdefault(label.path, "the time ran out (--max-seconds)")
            elif self.diary.wrecks.total() >= _MOST_WRECKS:
                self.diary.given_up.setdefault(label.path, "too many other requests went wrong first")
            key = str(label), repr(operation.step.workload.places)
            if key in done or label.path in self.diary.given_up or not is_wanted(label):
                return False
            done.add(key)
            return True

        is_finished = False
        while not (is_finished or all(map(self._is_given_up, steps))):
            try:
                is_finished = self._take_on_one_server(spec, steps, is_due, repeats)
            except NeedsOrigins:
                self._tool = Valgrind(knows_origins=True)
                done.clear()
            finally:
                if not self._kept:
                    self.close()
        self.diary.seconds += time.monotonic() - began

    def _is_given_up(self, step: Step) -> bool:
        given_up = self.diary.given_up
        if step.is_of_server or _AT_START.path in given_up:
            return bool(given_up)
        return all(workload.name in given_up for workload in step.workloads)

    def _take_on_one_server(
        self, spec: ServerSpec, steps: Sequence[Step], is_due: Callable[[Operation], bool], repeats: int
    ) -> bool:
        """False if there may be more to do on a new server."""
        kept, self._kept, misuses_before = self._kept, None, len(self.diary.misuses)
        server: OwnServer | None
        if self._checked and kept and kept[0] == spec:
            checked, server = self._checked, kept[1]
        else:
            self.close()
            checked = self._checked = CheckedServer(self._copy, self._tool)
            server = self._start(checked, spec)
        if server is None:
            return True

        with closing(Courier(server)) as courier, closing(once.operations(server, steps, self._options)) as operations:
            for operation in operations:
                self._require_running()
                if is_due(operation) and (wreck := self._send(checked, courier, operation, repeats)):
                    self._require_running()
                    self._note_wreck(operation.label, wreck)
                    return False
        if len(self.diary.misuses) == misuses_before:
            self._kept = spec, server
        return True

    def _start(self, checked: CheckedServer, spec: ServerSpec) -> OwnServer | None:
        """None if it goes wrong as it starts. Raises ProberError."""
        self._require_running()
        try:
            server = checked.start(spec)
        except ProberError as error:
            misuses = checked.take_misuses()
            if any(misuse.halt.signal == "SIGILL" for misuse in misuses):
                raise ProberError(_UNKNOWN_INSTRUCTION) from None
            if not any(misuse.halt.kind == "memory" for misuse in misuses):
                raise ProberError(joined(str(error), checked.last_words())) from None
            self._give_up_at_the_start(misuses)
            return None
        misuses = checked.take_misuses()
        if any(misuse.is_fatal for misuse in misuses):
            self._give_up_at_the_start(misuses)
            return None
        self.diary.misuses += [(_AT_START, misuse) for misuse in misuses]
        return server

    def _require_running(self) -> None:
        if self._is_stopped:
            raise Stopped

    def _give_up_at_the_start(self, misuses: Sequence[Misuse]) -> None:
        self.diary.misuses += [(_AT_START, misuse) for misuse in misuses]
        self.give_up("nginx goes wrong as it starts")

    def _note_wreck(self, label: Label, wreck: str) -> None:
        self.diary.wrecks[label.path] += 1
        if label.operation in PLAIN_OPERATIONS or self.diary.wrecks[label.path] >= _MOST_WRECKS_OF_A_PLACE:
            self.diary.given_up[label.path] = wreck

    def _send(self, checked: CheckedServer, courier: Courier, operation: Operation, repeats: int) -> str | None:
        """Return why the server is no longer of use, if it is not."""
        before, label = operation.statuses.copy(), operation.label
        deadline = time.monotonic() + _REPEATING_SECONDS * operation.target.scale
        misuses: list[Misuse] = []
        for remaining in reversed(range(repeats)):
            wreck = courier.perform(operation, runs_timers=not remaining)
            misuses += checked.take_misuses()
            has_done_harm = any(not misuse.is_harmless_read for misuse in misuses)
            if wreck or has_done_harm or time.monotonic() > deadline:
                break
        self.diary.sent.append(Leg(label, operation.step, operation.statuses - before))
        self.diary.misuses += [(label, misuse) for misuse in misuses]
        if any(misuse.halt.signal == "SIGILL" for misuse in misuses):
            return _UNKNOWN_INSTRUCTION
        if any(misuse.is_fatal for misuse in misuses) or (wreck and misuses):
            return "a request there does harm that any other could only show again"
        return wreck
