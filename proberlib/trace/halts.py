"""Where a process crashes, and where it hangs."""

from __future__ import annotations

import os
import signal
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from proberlib.probe.activity import signal_name
from proberlib.trace import ptrace
from proberlib.trace.frames import describe, function_of
from proberlib.trace.stack import Halt
from proberlib.trace.tracee import Thread, Watcher
from proberlib.trace.tracer import DOORBELL
from proberlib.trace.unwind import Place
from proberlib.waiting import wait_until

_FATAL = {signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT, signal.SIGSYS, signal.SIGTRAP}
_SAMPLES = 12


class Death(NamedTuple):
    in_master: bool
    places: tuple[Place, ...]
    signal: str | None = None
    address: int | None = None

    def described(self) -> Halt:
        return Halt("crash", describe(self.places), self.signal, self.address)


class Halts(Watcher):
    def __init__(self) -> None:
        self.deaths: list[Death] = []
        self._last_signal: dict[int, Death] = {}
        self._samples: dict[int, list[tuple[Place, ...]]] = {}

    def signalled(self, thread: Thread, signum: int) -> int:
        pid = thread.process.pid
        if signum == DOORBELL and thread.tid in self._samples:
            self._samples[pid].append(thread.trail().places)
        if signum not in _FATAL:
            return signum
        # A sanitizer catches the first signal and then aborts, so an abort must not replace that signal.
        if signum != signal.SIGABRT or pid not in self._last_signal:
            address = ptrace.signal_address(thread.tid)
            self._last_signal[pid] = Death(
                thread.process.is_master, thread.trail().places, signal_name(signum), address
            )
        # SIGKILL prevents a core file even where the kernel pipes cores to a program, which a limit does not.
        return signum if ptrace.has_signal(thread.tid, "SigCgt", signum) else signal.SIGKILL

    def exiting(self, thread: Thread, status: int) -> None:
        if thread.tid == thread.process.pid and status:
            name = signal_name(os.WTERMSIG(status)) if os.WIFSIGNALED(status) else None
            here = Death(thread.process.is_master, thread.trail().places, name)
            self.deaths.append(self._last_signal.pop(thread.tid, here))

    def where_stuck(self, pid: int, timeout: float) -> tuple[Place, ...]:
        """Sample the stack several times, to find the function that loops. Do not call this from a watcher."""
        samples = self._samples[pid] = []

        def has_more_than(count: int) -> bool:
            if len(samples) > count:
                return True
            # A worker that takes too much memory is stopped again and again, perhaps before it has heard the doorbell.
            os.kill(pid, signal.SIGCONT)
            return False

        with suppress(ProcessLookupError):
            for count in range(_SAMPLES):
                os.kill(pid, DOORBELL)
                if not wait_until(partial(has_more_than, count), timeout, interval=0.0005):
                    break
        return _in_common(self._samples.pop(pid))


def _in_common(stacks: Sequence[tuple[Place, ...]]) -> tuple[Place, ...]:
    """The frames that all share, up to the function within which they part."""
    shared: list[Place] = []
    # A sample that lands in a linker's stub cannot be unwound, and would share nothing with the others.
    outermost = max(stacks, key=len, default=())[-1:]
    whole = [stack for stack in stacks if stack[-1:] == outermost]
    for places in zip(*map(reversed, whole), strict=False):
        if len({(place.object, function_of(place)) for place in places}) == 1:
            shared.append(min(places))
        if len(set(places)) > 1:
            break
    return tuple(reversed(shared))
