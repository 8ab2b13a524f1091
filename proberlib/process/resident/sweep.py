"""Ending every descendant of this process: SIGTERM and SIGCONT, a grace period, SIGKILL."""

from __future__ import annotations

import os
import time

from proberlib.process.channel import readable
from proberlib.process.light import signal
from proberlib.process.resident import tree

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Container

# Time to end by itself, for a `tee` that is writing its last line or a child that has yet to exec.
_SETTLE_S, _START_S = 0.05, 0.25
# What outlasts SIGKILL for this long is stuck in the kernel or is another user's.
_GIVE_UP_S = 10
_LOOK_EVERY_S = 0.002
# The report must fit a socket buffer, so that sending it never blocks.
MAX_LISTED = 200


class Sweep:
    """`any_left` reaps what has exited and says whether anything remains."""

    def __init__(self, any_left: Callable[[], bool], spare: Container[int] = ()) -> None:
        self._any_left = any_left
        self._spare = spare
        self._signalled: dict[tuple[int, int], tuple[int, str, str]] = {}
        self._survivors: list[str] = []

    def ask(self, grace: float, hurry: int) -> None:
        """Send SIGTERM and wait out the grace period, or until the descriptor `hurry` is readable."""
        self._repeat(lambda members: any(member.busy for member in members), _SETTLE_S, hurry)
        self._repeat(lambda members: any(member.starting() for member in members), _START_S, hurry)
        self._repeat(self._terminate, grace, hurry)

    def kill(self) -> None:
        self._repeat(self._kill, _GIVE_UP_S)
        if self._any_left():
            for member in tree.members(self._spare):
                self._signalled.pop(member.identity, None)
                if member.alive:
                    self._survivors.append(f"pid {member.pid} ({member.command()}) survived SIGKILL")

    def report(self) -> dict[str, object]:
        reaped = list(self._signalled.values())
        warnings = self._survivors[:10]
        if len(reaped) > MAX_LISTED:
            warnings.append(f"{len(reaped) - MAX_LISTED} more processes were reaped than are listed")
        return {"reaped": reaped[:MAX_LISTED], "warnings": warnings}

    def _repeat(self, step: Callable[[list[tree.Member]], bool], seconds: float, *hurry: int) -> None:
        began = time.monotonic()
        while self._any_left() and not readable(hurry, 0):
            if not step(tree.members(self._spare)):
                return
            elapsed = time.monotonic() - began
            if elapsed >= seconds:
                return
            readable(hurry, max(_LOOK_EVERY_S, min(elapsed / 10, 0.02)))

    def _terminate(self, members: list[tree.Member]) -> bool:
        # A process that already got SIGTERM may start a child to clean up, so its new children are spared.
        doomed = {os.getpid()}
        targets = []
        for member in members:
            if member.parent in doomed and member.identity not in self._signalled:
                doomed.add(member.pid)
                targets.append(member)
        self._signal(targets, "SIGTERM")
        for member in targets:
            tree.send(member.pid, signal.SIGCONT)
        return True

    def _kill(self, members: list[tree.Member]) -> bool:
        self._signal(members, "SIGKILL")
        # Killing whole groups also catches children forked just now. A group in another session holds only ours.
        for group in {member.group for member in members if member.session != os.getsid(0)}:
            if group > 1:
                tree.send(-group, signal.SIGKILL)
        return True

    def _signal(self, members: list[tree.Member], name: str) -> None:
        # Read every command line before any signal, since one process's death often ends others.
        for member in members:
            if member.alive:
                known = self._signalled.get(member.identity)
                command = known[1] if known else member.command()
                self._signalled[member.identity] = (member.pid, command, name)
        for member in members:
            tree.send(member.pid, getattr(signal, name))
