"""A scenario's fake upstream: ours, the program named by PROBER_FAKESRV, or one that `env` started itself."""

from __future__ import annotations

import os
import signal
from contextlib import suppress

from proberlib.errors import ProberError
from proberlib.probe import procfs
from proberlib.process.supervisor import Supervisor
from proberlib.scenario.compat.kit import Kit
from proberlib.scenario.compat.shell import Shell
from proberlib.scenario.transcript import Transcript
from proberlib.server.boot import is_ours
from proberlib.server.logs import Gate, failing_gate, read_lines
from proberlib.server.target import LOOPBACK
from proberlib.traffic.connection import Endpoint
from proberlib.waiting import wait_until

_WAIT_SECONDS = 5


def start_backend(
    supervisor: Supervisor, shell: Shell, kit: Kit, script: str, transcript: Transcript
) -> dict[str, str]:
    """Return the variables that describe it."""
    port_file, journal, errors = (shell.prefix / f"backend.{suffix}" for suffix in ("port", "jsonl", "err"))
    port_file.unlink(missing_ok=True)
    argv = [shell.settings.fakesrv or kit.own_fakesrv, "-script", script, "-listen", f"{LOOPBACK}:0"]
    argv += ["-portfile", str(port_file), "-journal", str(journal), "-errfile", str(errors)]
    job = shell.context.start(supervisor, argv, "backend", stdout=transcript.stderr, stderr=transcript.stderr)

    def announced_port() -> str:
        if job.wait(0) is not None:
            raise ProberError("\n".join(["the backend exited while starting", *read_lines(errors)]))
        text = next(read_lines(port_file), "").strip()
        return text if text.isdecimal() else ""

    timeout = _WAIT_SECONDS * shell.settings.scale
    port = wait_until(announced_port, timeout)
    # Exactly one connection: drivers count the accepts in the journal.
    if not (port and wait_until(Endpoint(LOOPBACK, int(port)).is_listening, timeout)):
        raise ProberError(f"the backend was not listening after {timeout} s")
    return {"PROBER_BACKEND_PID": str(job.pid), "PROBER_BACKEND_PORT": port, "PROBER_BACKEND_JOURNAL": str(journal)}


def backend_gate(shell: Shell) -> Gate:
    pid = shell.settings.backend_pid
    if pid is not None and not procfs.is_alive(pid) and not shell.settings.backend_allow_exit:
        failure = f"the backend (pid {pid}) exited before the scenario ended"
        return Gate(failure, [failure, *read_lines(shell.prefix / "backend.err")])
    return failing_gate("the backend reported errors", filter(str.strip, read_lines(shell.prefix / "backend.err")))


def stop_backend(shell: Shell) -> None:
    """If it ignores SIGTERM, the supervisor kills it when the scenario ends."""
    pid = shell.settings.backend_pid
    if pid is not None and is_ours(pid):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
        wait_until(lambda: not procfs.is_alive(pid), _WAIT_SECONDS * shell.settings.scale)
