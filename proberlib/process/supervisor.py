"""The caller's side of a run's supervisor, a process that outlives the caller for long enough to sweep."""

from __future__ import annotations

import copy
import importlib.util
import logging
import os
import shlex
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from proberlib.errors import ProberError, UsageError
from proberlib.process.channel import ABORT, ASK, FOLDER, MAX_DESCRIPTORS, START, WARM_UP, Channel
from proberlib.process.folders import remove_folder
from proberlib.process.job import Job
from proberlib.process.limits import Limits
from proberlib.process.outcome import Ending, MemoryReport, Reaped
from proberlib.process.sandbox.plan import Plan
from proberlib.text import printable

__all__ = ["CannotStart", "Job", "RunEnded", "Supervisor", "command_words"]

_ENTRY = Path(__file__).absolute().with_name("resident") / "entry.py"
_UNLIMITED = Limits()
_log = logging.getLogger(__name__)


class CannotStart(ProberError):
    def __init__(self, what: str, errno: int) -> None:
        super().__init__(f"cannot {what}: {os.strerror(errno)}")
        self.errno = errno


class RunEnded(ProberError):
    """Nothing more can be started."""


def command_words(argv: Sequence[str | Path]) -> list[str]:
    if isinstance(argv, str | bytes | Path) or not argv:
        raise UsageError(f"a command is a list of words, such as ['sh', '-c', 'make test'], not {argv!r}")
    return [os.fsdecode(word) for word in argv]


def _encode_command(argv: Sequence[str], env: Mapping[str, str]) -> dict[str, object]:
    words = [os.fsencode(word) for word in command_words(argv)]
    variables = {os.fsencode(name): os.fsencode(value) for name, value in env.items()}
    if any(b"\0" in text for text in (*words, *variables, *variables.values())):
        raise UsageError("a command and its environment cannot hold a NUL character")
    program = words[0]
    if not program:
        paths = []
    elif b"/" in program:
        paths = [program]
    else:
        paths = [os.path.join(os.fsencode(folder), program) for folder in os.get_exec_path(env)]
    return {"argv": words, "env": variables, "paths": paths}


class Supervisor:
    """One run: any number of jobs under one deadline and one memory limit. Safe to share between threads.

    Jobs get sessions of their own, unless `foreground` keeps them in our process group, on our terminal.
    With `in_background`, the caller goes on while the supervisor starts, and uses it only through `part`.
    """

    def __init__(self, limits: Limits = _UNLIMITED, *, foreground: bool = False, in_background: bool = False) -> None:
        self._caller = os.getpid()
        self._group = os.getpgrp() if foreground else None
        self._jobs: list[Job] = []
        self._folders: list[str] = []
        """Those of the whole run. Its parts share this list."""
        self._folders_of_part: list[str] = []
        self._closing = threading.Lock()
        self._last_word: dict[str, Any] | None = None
        self._cgroup: bytes | None = None
        self._is_ready = False
        self.mechanism_note: str | None = None
        self.mechanism_cure: str | None = None
        self._lifeline, theirs = Channel.pair()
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
    def part(self) -> Iterator[Supervisor]:
        """A handle for some of the run's jobs and folders, which go when the block ends. It is not to be closed."""
        self._await_readiness()
        part = copy.copy(self)
        part._jobs, part._folders_of_part = [], []
        try:
            yield part
        finally:
            if os.getpid() == self._caller:
                # If we are interrupted here, the end of the run takes care of them.
                for job in part._jobs:
                    job.sweep()
                for folder in part._folders_of_part:
                    remove_folder(folder)

    def make_folder(self, stem: str, parent: Path | None = None) -> Path:
        """A private temporary folder. It outlasts `close`, and goes when the `with` block or this process ends."""
        import tempfile

        folder = Path(parent or tempfile.gettempdir(), f"{stem}.{os.urandom(5).hex()}").absolute()
        # The supervisor learns of it before it exists, so that a kill at any moment leaves nothing.
        self._folders.append(str(folder))
        self._folders_of_part.append(str(folder))
        channel = self._request(FOLDER, folder=os.fsencode(folder))
        with closing(channel.socket):
            if not channel.receive():
                raise RunEnded(f"cannot make {folder}: the run has ended")
        folder.mkdir(0o700)
        return folder

    def _remove_folders(self) -> None:
        if self._folders:
            for folder in self._folders:
                remove_folder(folder)
            # It stayed on only to do this in our place.
            self._process.kill()
            self._process.wait()

    def start(
        self,
        argv: Sequence[str],
        *,
        phase: str,
        env: Mapping[str, str] | None = None,
        cwd: str | Path | None = None,
        stdin: int | None = None,
        stdout: int | None = None,
        stderr: int | None = None,
        rlimits: Mapping[int, tuple[int, int]] | None = None,
        umask: int | None = None,
        pass_fds: Sequence[int] = (),
        plan: Plan | None = None,
    ) -> Job:
        """A stream left at None is /dev/null; `pass_fds` keep their numbers. `plan` confines the command.

        Raises CannotStart, RunEnded.
        """
        command = _encode_command(argv, os.environ if env is None else env)
        _log.debug("%s: %s", phase, printable(shlex.join(command_words(argv))))
        streams = {0: stdin, 1: stdout, 2: stderr, **{descriptor: descriptor for descriptor in pass_fds}}
        if any(descriptor is not None and descriptor < 0 for descriptor in streams.values()):
            raise UsageError("a stream is an open file or descriptor; subprocess.PIPE and its like do not apply")
        if len(streams) > MAX_DESCRIPTORS:
            raise UsageError(f"a command can be given at most {MAX_DESCRIPTORS} open descriptors")
        with ExitStack() as opened:
            try:
                directory = os.open(cwd or ".", getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY)
            except OSError as error:
                raise CannotStart(f"enter {cwd}", error.errno or 0) from None
            opened.callback(os.close, directory)
            null = opened.enter_context(open(os.devnull, "r+b", buffering=0)).fileno()
            keeper = self._request(START, directory, *(null if fd is None else fd for fd in streams.values()))
        with ExitStack() as undo:
            undo.callback(keeper.socket.close)
            limits = {int(which): tuple(pair) for which, pair in (rlimits or {}).items()}
            command["plan"] = vars(plan) if plan else None
            keeper.send(**command, targets=list(streams), rlimits=limits, umask=umask, group=self._group)
            answer = keeper.receive()
            if "unconfined" in answer:
                raise ProberError(f"cannot confine {argv[0]}: {answer['unconfined']}")
            if "errno" in answer:
                raise CannotStart(f"run {argv[0]}", answer["errno"])
            if "pid" not in answer:
                raise RunEnded(f"cannot run {argv[0]}: the run has ended ({self.ended_early or 'closed'})")
            undo.pop_all()
        job = Job(answer["pid"], phase, keeper)
        self._jobs.append(job)
        return job

    def _request(self, verb: bytes, *descriptors: int, **details: object) -> Channel:
        """The channel for the answer. It is at its end if the supervisor is gone.

        `details` are in the channel before the supervisor has it, so it never waits for a caller that was interrupted.
        """
        ours, theirs = Channel.pair()
        with closing(theirs):
            if details:
                ours.send(**details)
            try:
                socket.send_fds(self._lifeline.socket, [verb], [theirs.fileno(), *descriptors])
            except OSError as error:
                if not isinstance(error, ConnectionError) and self._lifeline.socket.fileno() >= 0:
                    ours.socket.close()
                    raise
        return ours

    def prepare_to_confine(self) -> None:
        """Have the sandbox's code loaded now, while the caller goes on. Otherwise each confined job loads it anew."""
        with suppress(OSError):
            self._lifeline.socket.send(WARM_UP, socket.MSG_NOSIGNAL)

    def abort(self) -> None:
        """Have everything swept now. Returns at once; those who wait on a job wake as it ends."""
        with suppress(OSError):
            self._lifeline.socket.send(ABORT, socket.MSG_NOSIGNAL)

    @property
    def ended_early(self) -> str | None:
        """Why the run was stopped before it was closed: "timeout", "memory" or "aborted"."""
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
