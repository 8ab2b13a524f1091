"""The supervisor process: it forks a keeper for each job, and ends the run when a limit is reached."""

from __future__ import annotations

import os
import sys
import time

from proberlib.errors import ProberError
from proberlib.process.channel import ABORT, FOLDER, FORGET_FOLDER, START, WARM_UP, Channel, readable
from proberlib.process.light import signal
from proberlib.process.resident import tree
from proberlib.process.resident.keeper import keep
from proberlib.process.resident.mechanism import Mechanism
from proberlib.process.resident.sweep import Sweep
from proberlib.process.resident.wakeup import Wakeup


class _Alarm:
    """A pipe that every keeper watches. It rings by closing, so it also rings if we are killed."""

    def __init__(self) -> None:
        self.descriptor, self._writer = os.pipe()

    def release(self) -> None:
        if self._writer >= 0:
            os.close(self._writer)
            self._writer = -1


class _Service:
    def __init__(self, lifeline: Channel, wakeup: Wakeup, mechanism: Mechanism, grace: float) -> None:
        self._lifeline = lifeline
        self._wakeup = wakeup
        self._mechanism = mechanism
        self._grace = grace
        self._keepers: set[int] = set()
        self._stop, self._hurry = _Alarm(), _Alarm()
        self.folders: set[bytes] = set()
        self._closing = False
        self._ended: str | None = None
        self._next_check = 0.0
        self._strays = Sweep(self._any_strays, spare=self._keepers)

    def serve(self, caller: int, timeout: float | None) -> dict[str, object]:
        began = time.monotonic()
        deadline = began + (timeout or float("inf"))
        line = self._lifeline.socket.fileno()
        while self._keepers or not self._closing:
            watched, wake_at = [self._wakeup.descriptor], float("inf")
            if not self._closing:
                watched.append(line)
                if not self._ended:
                    wake_at = deadline
            if self._keepers:
                wake_at = min(wake_at, self._next_check)
            ready = readable(watched, wake_at - time.monotonic())
            self._wakeup.clear()
            if self._reap_keepers():
                self._strays.kill()
            if time.monotonic() >= self._next_check:
                self._check_memory()
            if time.monotonic() >= deadline:
                self._end("timeout")
            if self._wakeup.told_to_stop:
                self._end("aborted")
            if line in ready:
                self._answer()
            # A fork of the caller can hold the lifeline open after the caller's death.
            if os.getppid() != caller:
                self._close()
        return {"ended": self._ended, "duration_s": time.monotonic() - began, **self._strays.report()}

    def _end(self, why: str) -> None:
        if not self._closing:
            self._ended = self._ended or why
        self._stop.release()

    def _close(self) -> None:
        self._closing = True
        self._stop.release()

    def _check_memory(self) -> None:
        if self._mechanism.exceeded(self._keepers):
            # A grace period would be spent allocating.
            self._hurry.release()
            self._end("memory")
        self._next_check = time.monotonic() + self._mechanism.interval

    def _answer(self) -> None:
        verb, descriptors = self._lifeline.receive_request()
        if not verb:
            self._close()
        elif verb == ABORT:
            self._end("aborted")
        elif verb == WARM_UP:
            __import__("proberlib.process.sandbox.box")
        elif descriptors:
            asker = Channel.adopt(descriptors.pop(0))
            # The kernel may just have killed the job that the caller is asking about.
            self._check_memory()
            if verb == START and not self._ended:
                self._fork_keeper(asker, descriptors)
            else:
                if verb == FOLDER:
                    self.folders.add(asker.receive()["folder"])
                elif verb == FORGET_FOLDER:
                    self.folders.discard(asker.receive()["folder"])
                asker.send(ended=self._ended)
            asker.socket.close()
        for descriptor in descriptors:
            os.close(descriptor)

    def _fork_keeper(self, asker: Channel, descriptors: list[int]) -> None:
        try:
            pid = os.fork()
        except OSError as error:
            asker.send(errno=error.errno)
            return
        if pid:
            self._keepers.add(pid)
            return
        try:
            self._lifeline.socket.close()
            self._stop.release()
            self._hurry.release()
            alarms = self._stop.descriptor, self._hurry.descriptor
            keep(asker, descriptors, self._mechanism.limit_this_process, self._grace, *alarms)
        except BaseException as error:
            sys.excepthook(type(error), error, error.__traceback__)
            os._exit(1)
        os._exit(0)

    def _reap_keepers(self) -> bool:
        """True if one was killed, which leaves its job to us."""
        killed = False
        for keeper in list(self._keepers):
            pid, status = os.waitpid(keeper, os.WNOHANG | os.WUNTRACED)
            if pid and os.WIFSTOPPED(status):
                tree.send(keeper, signal.SIGCONT)
            elif pid:
                self._keepers.remove(keeper)
                killed |= status != 0
        return killed

    def _any_strays(self) -> bool:
        strays = set(tree.children(os.getpid())) - self._keepers
        for pid in strays:
            os.waitpid(pid, os.WNOHANG)
        return bool(strays)


def _remove_after(caller: int, folders: set[bytes], wakeup: Wakeup) -> None:
    """A caller that lives copies what it wants from the folders, deletes them itself and kills us."""
    while os.getppid() == caller:
        readable([wakeup.descriptor], None)
        wakeup.clear()

    from proberlib.process.folders import remove_folder

    for folder in folders:
        remove_folder(os.fsdecode(folder))


def main() -> None:
    lifeline = Channel.adopt(os.dup(0))
    os.dup2(1, 0)
    wakeup = Wakeup()
    tree.adopt_orphans()
    tree.wake_when_parent_exits()
    setup = lifeline.receive()
    if not setup or os.getppid() != setup["caller"]:
        return
    sys.path += map(os.fsdecode, setup["path"])
    mechanism = Mechanism()
    if setup["max_memory"]:
        from proberlib.process.resident.choice import choose

        try:
            mechanism = choose(setup["max_memory"], setup["mechanism"], setup["instrumented"], setup["may_move"])
        except ProberError as error:
            lifeline.send(error=str(error))
            return
    mechanism.measures_peak = setup["measures_peak"]
    service = _Service(lifeline, wakeup, mechanism, setup["grace"])
    try:
        lifeline.send(**mechanism.describe())
        ending = service.serve(setup["caller"], setup["timeout"])
        memory = mechanism.report()
    finally:
        mechanism.release()
    lifeline.send(**ending, memory=memory, memory_warnings=mechanism.warnings)
    # A caller that was interrupted as it took that message would otherwise wait for it again.
    lifeline.hang_up()
    if service.folders:
        _remove_after(setup["caller"], service.folders, wakeup)
