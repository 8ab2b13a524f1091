"""One nginx in one prefix: test its conf, boot it, find its master, stop it."""

from __future__ import annotations

import os
import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import psutil

from proberlib.errors import ProberError
from proberlib.probe import procfs, sockets
from proberlib.probe.generation import GenerationCounter
from proberlib.probe.outside import SETTLE_SECONDS, OutsideReader
from proberlib.process.supervisor import Job, Supervisor
from proberlib.server.binary import Nginx
from proberlib.server.conf import Conf
from proberlib.server.confine import ERROR_LOG
from proberlib.server.instruments import let_workers_finish
from proberlib.server.logs import LogTail, read_lines
from proberlib.waiting import wait_until

CONF = "conf/nginx.conf"
_BOOT_SECONDS = 30
_STOP_SECONDS = 5
_NO_WORKERS = "nginx's workers cannot start"


@dataclass(frozen=True)
class Context:
    """What a shell hands down to the commands that it starts."""

    env: Mapping[str, str]
    cwd: str | Path
    rlimits: Mapping[int, tuple[int, int]] = field(default_factory=dict)
    umask: int | None = None

    def start(self, supervisor: Supervisor, argv: Sequence[object], phase: str, **streams: int) -> Job:
        stdin, stdout, stderr = map(streams.get, ("stdin", "stdout", "stderr"))
        return supervisor.start(
            [str(word) for word in argv],
            phase=phase,
            env=self.env,
            cwd=self.cwd,
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            rlimits=self.rlimits,
            umask=self.umask,
        )

    def with_env(self, env: Mapping[str, str]) -> Context:
        return replace(self, env=env)


class Instance:
    def __init__(self, supervisor: Supervisor, prefix: Path, scale: int) -> None:
        self.prefix = prefix
        self.scale = scale
        self._supervisor = supervisor
        self._jobs: list[Job] = []
        self._master = 0
        self._under_valgrind = False
        self._pid_file: Path | None = None
        self._is_daemon = False
        self._generations = GenerationCounter(self.master)
        self.reader = OutsideReader(self.master, SETTLE_SECONDS * scale, self._generations, self._masters_on_file)

    def conf(self) -> Conf:
        return Conf.read(self.prefix / CONF)

    def master(self) -> int:
        """After a binary upgrade, or a restart by a driver's own hand, only the pid files name the live one."""
        if not self._is_daemon and procfs.is_alive(self._master):
            return self._master
        master = next(iter(self._pids_on_file()), self._master)
        if not master:
            raise ProberError("nginx has not been booted")
        return master

    def _masters_on_file(self) -> list[int]:
        return self._pids_on_file() if self._is_daemon else []

    def _pids_on_file(self, suffixes: Sequence[str] = ("", ".oldbin")) -> list[int]:
        """Those that are alive and ours. A file can outlive its process, and then name a stranger."""
        pids = []
        for suffix in suffixes if self._pid_file else ():
            with suppress(OSError, ValueError):
                pids.append(int(Path(f"{self._pid_file}{suffix}").read_text()))
        return [pid for pid in pids if procfs.is_alive(pid) and (pid == self._master or is_ours(pid))]

    def listens_on(self, port: int) -> bool:
        with suppress(procfs.Gone, PermissionError):
            return any(held.state == "LISTEN" and held.port == port for held in sockets.held_by(self.master()))
        return False

    def boot(self, nginx: Nginx, context: Context, wrapper: Sequence[str] = ()) -> int:
        """Return the master's pid once its workers wait for clients. `wrapper` is a valgrind command."""
        command = [nginx.path, "-p", self.prefix, "-c", CONF]
        # Before it has read the conf, nginx logs to its built-in path. The option came with 1.19.5.
        if nginx.configured.get("error-log-path", "stderr") != "stderr" and nginx.is_at_least(1, 19, 5):
            command += ["-e", ERROR_LOG]
        self._test_conf(context, command)

        conf, logs = self.conf(), self.prefix / "logs"
        log = LogTail(self.prefix / ERROR_LOG)
        self._under_valgrind = bool(wrapper)
        wrapper = [*wrapper, f"--log-file={logs}/valgrind.%p"] if wrapper else []
        with (logs / "server.err").open("ab") as file:
            job = context.start(
                self._supervisor, [*wrapper, *command], "server", stdout=file.fileno(), stderr=file.fileno()
            )
        self._jobs.append(job)

        self._master, self._is_daemon = job.pid, (conf.value("daemon") or "on").lower() != "off"
        self._pid_file = self.prefix / (conf.value("pid") or f"logs/{nginx.flavor}.pid")
        if self._is_daemon:
            launched = job.wait(_BOOT_SECONDS * self.scale) == 0
            if not (launched and (pids := wait_until(lambda: self._pids_on_file([""]), _STOP_SECONDS * self.scale))):
                raise self._boot_failure("nginx did not go into the background", log)
            self._master = pids[0]
        self._await_workers(log, lone=conf.value("master_process") == "off")
        return self._master

    def _test_conf(self, context: Context, command: Sequence[object]) -> None:
        output = self.prefix / "logs" / "conftest"
        with output.open("wb") as file:
            job = context.start(
                self._supervisor, [*command, "-t"], "config test", stdout=file.fileno(), stderr=file.fileno()
            )
        status = job.wait(_BOOT_SECONDS * self.scale)
        job.sweep()
        if status != 0:
            said = "\n".join(dict.fromkeys(read_lines(output)))
            how = "rejected the conf" if status and status > 0 else "crashed or hung while testing the conf"
            raise ProberError(f"nginx {how}\n{said}".rstrip())

    def _await_workers(self, log: LogTail, lone: bool) -> None:
        # No connection is made: one could reach another program on the port, and would count against nginx.
        def ready() -> bool:
            try:
                if lone:
                    listening = any(held.state == "LISTEN" for held in sockets.held_by(self._master))
                    return listening and procfs.rest_mark(self._master) is not None
                if not procfs.status(self._master).awaits_signals:
                    return False
                if procfs.children(self._master):
                    return True
            except procfs.Gone:
                raise self._boot_failure("nginx exited while starting", log) from None
            if log.first("cannot be respawned"):
                raise self._boot_failure(_NO_WORKERS, log)
            return False

        if not wait_until(ready, _BOOT_SECONDS * self.scale):
            raise self._boot_failure(f"nginx was not ready after {_BOOT_SECONDS * self.scale} s", log)
        try:
            has_workers = bool(self.reader.snapshot(["config_generation"]).workers)
        except ProberError:
            has_workers = False
        if not has_workers:
            raise self._boot_failure(_NO_WORKERS, log)

    def _boot_failure(self, headline: str, log: LogTail) -> ProberError:
        said = list(dict.fromkeys(read_lines(self.prefix / "logs" / "server.err"))) or list(log.matching(""))
        return ProberError("\n".join([headline, *said[-10:]]))

    def stop(self, also: int | None = None, signum: int = signal.SIGTERM) -> bool:
        """Signal the masters, and say whether they left by themselves in time. The sweep ends whatever did not."""
        named = [also or self._master, *(self._pids_on_file() if self._is_daemon else ())]
        pids = set(filter(is_ours, named))
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signum)
            if self._under_valgrind and signum == signal.SIGTERM:
                let_workers_finish(pid, self.scale)
        # Until it is reaped a pid still answers `kill -0`, which drivers poll.
        left = wait_until(lambda: not any(map(psutil.pid_exists, pids)), _STOP_SECONDS * self.scale)
        for job in list(self._jobs):
            if job.pid in pids or job.wait(0) is not None:
                job.sweep()
                self._jobs = [other for other in self._jobs if other is not job]
        return left

    def close(self) -> None:
        self._generations.close()
        for job in self._jobs[::-1]:
            self.stop(job.pid)


def is_ours(pid: int) -> bool:
    """Whether it descends from this process. A stale pid may by now belong to a stranger."""
    try:
        return pid > 1 and any(parent.pid == os.getpid() for parent in psutil.Process(pid).parents())
    except psutil.Error:
        return False
