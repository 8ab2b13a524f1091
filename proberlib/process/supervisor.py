"""The caller's side of a run's supervisor, a process that outlives the caller for long enough to sweep."""

from __future__ import annotations

import importlib.util
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from proberlib.errors import ProberError
from proberlib.process.channel import ABORT, ASK, FORGET_FOLDER, Channel
from proberlib.process.folders import remove_folder
from proberlib.process.launcher import Launcher
from proberlib.process.limits import Limits
from proberlib.process.outcome import Ending, MemoryReport, Reaped

_ENTRY = Path(__file__).absolute().with_name("resident") / "entry.py"
_UNLIMITED = Limits()


class Supervisor(Launcher):
    """One run: any number of jobs under one deadline and one memory limit. Safe to share between threads.

    Jobs get sessions of their own, unless `foreground` keeps them in our process group, on our terminal.
    With `in_background`, the caller goes on while the supervisor starts, and uses it only through `part`.
    """

    def __init__(self, limits: Limits = _UNLIMITED, *, foreground: bool = False, in_background: bool = False) -> None:
        self._caller = os.getpid()
        self._closing = threading.Lock()
        self._last_word: dict[str, Any] | None = None
        self._cgroup: bytes | None = None
        self._is_ready = False
        self.mechanism_note: str | None = None
        self.mechanism_cure: str | None = None
        lifeline, theirs = Channel.pair()
        super().__init__(lifeline, os.getpgrp() if foreground else None)
        with closing(theirs):
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", str(_ENTRY)],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                cwd="/",
                # Nothing preloaded into the caller may apply, but the interpreter must find its libraries.
                env={name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"},
                start_new_session=not foreground,
            )
        try:
            self._send_limits(limits)
            if not in_background:
                self._await_readiness()
        except BaseException:
            self._lifeline.hang_up()
            self._process.wait()
            self._lifeline.socket.close()
            raise

    def _send_limits(self, limits: Limits) -> None:
        psutil = importlib.util.find_spec("psutil")
        self._lifeline.send(
            caller=self._caller,
            path=[os.fsencode(Path(psutil.origin).parents[1])] if psutil and psutil.origin else [],
            **{**vars(limits), "timeout": limits.timeout and float(limits.timeout)},
        )

    def _await_readiness(self) -> None:
        if self._is_ready:
            return
        answer = self._lifeline.receive()
        if "note" not in answer:
            raise ProberError(answer.get("error", f"the supervisor did not start under {sys.executable}"))
        self._cgroup = answer.get("cgroup")
        self.mechanism_cure = answer["cure"]
        self.mechanism_note = answer["note"]
        self._is_ready = True

    def __enter__(self) -> Supervisor:
        return self

    def __exit__(self, *_: object) -> None:
        # A fork of the caller that unwinds its stack must not end the caller's run.
        if os.getpid() == self._caller:
            try:
                self.close()
            finally:
                self._remove_folders()

    @contextmanager
    def part(self) -> Iterator[Launcher]:
        """For some of the run's jobs and folders, which go when the block ends."""
        self._await_readiness()
        part = _Part(self)
        try:
            yield part
        finally:
            if os.getpid() == self._caller:
                # If we are interrupted here, the end of the run takes care of them.
                part.end()

    def _give_up_folder(self, folder: str) -> None:
        """Once it is deleted, another user may take its name. So neither we nor the supervisor may delete it again."""
        remove_folder(folder)
        channel = self._request(FORGET_FOLDER, folder=os.fsencode(folder))
        with closing(channel.socket):
            # Without an answer, the supervisor may still stay on for it, and must be ended with the run.
            if channel.receive():
                self._folders.remove(folder)

    def _remove_folders(self) -> None:
        if self._folders:
            for folder in self._folders:
                remove_folder(folder)
            # It stayed on only to do this in our place.
            self._process.kill()
            self._process.wait()

    def abort(self) -> None:
        """Have everything swept now. Returns at once; those who wait on a job wake as it ends."""
        with suppress(OSError):
            self._lifeline.socket.send(ABORT, socket.MSG_NOSIGNAL)

    @property
    def ended_early(self) -> str | None:
        channel = self._request(ASK)
        with closing(channel.socket):
            answer = channel.receive()
        ended: str | None = (answer or self._finish()).get("ended", "aborted")
        return ended

    def close(self) -> Ending:
        """Sweep all that is left and remove the cgroup. May be called again, also after an interruption."""
        last = self._finish()
        reaped = [process for job in self._jobs for process in job.sweep()]
        reaped += (Reaped(pid, command, sent, "run") for pid, command, sent in last.get("reaped", ()))
        warnings = [warning for job in self._jobs for warning in job.warnings]
        if last:
            warnings += last["warnings"] + last["memory_warnings"]
        else:
            warnings.append("the supervisor was killed")
        return Ending(
            timed_out=last.get("ended") == "timeout",
            memory=MemoryReport(**last["memory"]) if last.get("memory") else None,
            reaped=reaped,
            duration_s=last.get("duration_s", 0.0),
            warnings=warnings,
        )

    def _finish(self) -> dict[str, Any]:
        with self._closing:
            if self._last_word is None:
                self._lifeline.hang_up()
                message = self._lifeline.receive()
                if "note" in message or "error" in message:
                    # That was its first message, for which nobody had waited.
                    message = self._lifeline.receive()
                self._last_word = message
                self._lifeline.socket.close()
                if not self._last_word and self._cgroup:
                    from proberlib.process.resident.cgroup import remove

                    with suppress(OSError):
                        remove(os.fsdecode(self._cgroup))
            if not self._folders:
                self._process.wait()
            return self._last_word


class _Part(Launcher):
    def __init__(self, whole: Supervisor) -> None:
        super().__init__(whole._lifeline, whole._group)
        self._whole = whole

    @property
    def ended_early(self) -> str | None:
        return self._whole.ended_early

    def _note_folder(self, folder: str) -> None:
        self._whole._note_folder(folder)
        super()._note_folder(folder)

    def end(self) -> None:
        for job in self._jobs:
            job.sweep()
        for folder in self._folders:
            self._whole._give_up_folder(folder)
