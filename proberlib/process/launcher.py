"""Has a run's supervisor start commands and look after folders, for the whole run or for a part of it."""

from __future__ import annotations

import logging
import os
import shlex
import socket
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from proberlib.errors import ProberError, UsageError
from proberlib.process.channel import FOLDER, MAX_DESCRIPTORS, START, WARM_UP, Channel
from proberlib.process.job import Job
from proberlib.process.sandbox.plan import Plan
from proberlib.text import printable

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


class Launcher(ABC):
    """Safe to share between threads. With a `group`, its jobs join that process group."""

    def __init__(self, lifeline: Channel, group: int | None) -> None:
        self._lifeline = lifeline
        self._group = group
        self._jobs: list[Job] = []
        self._folders: list[str] = []

    @property
    @abstractmethod
    def ended_early(self) -> str | None:
        """Why the run was stopped before it was closed: "timeout", "memory" or "aborted"."""

    def make_folder(self, stem: str, parent: Path | None = None) -> Path:
        """A private temporary folder. It outlasts `close`, and goes when the `with` block or this process ends."""
        import tempfile

        folder = Path(parent or tempfile.gettempdir(), f"{stem}.{os.urandom(5).hex()}").absolute()
        # The supervisor learns of it before it exists, so that a kill at any moment leaves nothing.
        self._note_folder(str(folder))
        channel = self._request(FOLDER, folder=os.fsencode(folder))
        with closing(channel.socket):
            if not channel.receive():
                raise RunEnded(f"cannot make {folder}: the run has ended")
        folder.mkdir(0o700)
        return folder

    def _note_folder(self, folder: str) -> None:
        self._folders.append(folder)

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
