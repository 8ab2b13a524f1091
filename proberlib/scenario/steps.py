"""The steps of one scenario, in order: requires, env, backend, server, driver or rules, gates."""

from __future__ import annotations

import glob
import os
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from proberlib import tap
from proberlib.errors import ProberError
from proberlib.process.job import Job
from proberlib.process.supervisor import Supervisor
from proberlib.scenario.compat import backend, variables
from proberlib.scenario.compat.gates import check_conf, excuse, log_gates
from proberlib.scenario.compat.kit import LIB, Kit
from proberlib.scenario.compat.service import RunnerService
from proberlib.scenario.compat.shell import Shell
from proberlib.scenario.compat.verbs import Verbs
from proberlib.scenario.compat.wait_service import WaitService
from proberlib.scenario.directory import Scenario
from proberlib.scenario.transcript import Transcript
from proberlib.server.logs import read_lines, valgrind_gate
from proberlib.server.ports import is_taken, lease_ports
from proberlib.server.spec import ServerSpec
from proberlib.server.target import LOOPBACK
from proberlib.settings import Settings
from proberlib.waiting import wait_until

_CLIENT_TIMEOUT_MS = 5000
# As long as nginx itself would wait for an earlier server to let go.
_PORT_SECONDS = 2.5


class Exit(NamedTuple):
    """How the steps ended."""

    returncode: int | None
    reason: str | None = None
    skipped: bool = False


class Steps:
    """What is added to `cleanup` runs after the supervisor has ended every process of the scenario."""

    def __init__(
        self,
        scenario: Scenario,
        settings: Settings,
        spec: ServerSpec | ProberError,
        supervisor: Supervisor,
        transcript: Transcript,
        cleanup: ExitStack,
    ) -> None:
        self._scenario = scenario
        self._settings = settings
        self._spec = spec
        self._supervisor = supervisor
        self._transcript = transcript
        self._cleanup = cleanup
        self._kit = Kit(supervisor.make_folder("proberlib"))
        self.prefix: Path | None = None

    def run(self) -> Exit:
        """Raises ProberError to bail out."""
        settings, spec = self._settings, self._spec
        found = None if isinstance(spec, ProberError) else spec
        shell = variables.for_requires(settings, found, self._kit)
        self._kit.add_fakesrv(shell.settings.fakesrv)
        if reason := self._unmet_requirement(shell, variables.build_name(settings, found)):
            return self._skip(reason)
        if found is None:
            raise ProberError(str(spec))
        port = shell.settings.port or self._cleanup.enter_context(lease_ports())

        shell = variables.for_env(shell, settings, found, port)
        # A conf with no @LOAD@ may load PROBER_MODULE by a line of its own, so only --load is forced on it.
        verbs = Verbs(self._supervisor, found, shell, self._kit, self._transcript, must_load=bool(settings.load))
        # Once more, for a server that a helper was still booting when the run was cut short.
        self._cleanup.callback(verbs.stop_all)
        self._cleanup.callback(RunnerService(str(self._kit.socket), verbs.table()).close)
        self._cleanup.callback(WaitService(self._kit.waits).close)
        with ExitStack() as running:
            running.callback(verbs.stop_all)
            if (status := self._source_env(verbs, running)) is not None:
                return self._after_env_exited(status)
            running.callback(lambda: backend.stop_backend(verbs.shell))
            return self._test(verbs)

    def _skip(self, reason: str) -> Exit:
        self._transcript.say(*tap.skip_all(reason))
        return Exit(0, reason.splitlines()[0], skipped=True)

    def _exit(self, status: int | None) -> Exit:
        """A script that exits 0 passes, unless its own TAP shows a failure. Any other status fails."""
        self._transcript.say()
        said = self._transcript.tap
        if status != 0:
            return Exit(status)
        if said.failure:
            return Exit(1, f"the driver exited 0, but it {said.failure}")
        return Exit(0, said.skip_reason, skipped=said.skip_reason is not None)

    def _unmet_requirement(self, shell: Shell, build_name: tuple[str, str]) -> str | None:
        script = self._scenario.file("requires")
        if script is None:
            return None
        if not os.access(script, os.X_OK):
            self._transcript.comment(f"{script} is ignored, since it is not executable", stream=2)
            return None
        argv = [*self._kit.command_for(script), self._scenario.path, *build_name]
        with (self._kit.private / "requires.out").open("wb") as said:
            job = shell.context.start(self._supervisor, argv, "requires", stdout=said.fileno(), stderr=said.fileno())
        if self._finish(job) == 0:
            return None
        lines = islice(read_lines(said.name), 50)
        return "\n".join(lines).strip() or "the scenario's requirements are not met"

    def _finish(self, job: Job) -> int | None:
        """Wait for a phase and sweep up after it. If the supervisor killed it, its status means nothing."""
        status = job.wait()
        job.sweep()
        if job.phase != "driver" and self._supervisor.ended_early:
            raise ProberError(f"the run ended during {job.phase}")
        return status

    def _source_env(self, verbs: Verbs, running: ExitStack) -> int | None:
        """Its shell lives until the scenario ends, as do its traps and jobs. Returns its status if it exits instead."""
        script = self._scenario.file("env")
        if script is None:
            return None
        argv = ["bash", LIB.with_name("source_env.sh"), self._scenario.path, self._kit.with_unix_line_ends(script)]
        held, release = os.pipe()
        with open(release, "wb") as lifeline, open(held, "rb"):
            streams = {"stdin": held, "stdout": self._transcript.stdout, "stderr": self._transcript.stderr}
            job = verbs.shell.context.start(self._supervisor, argv, "env", **streams)
            running.callback(job.wait, 5 * verbs.shell.settings.scale)
            running.callback(os.close, os.dup(lifeline.fileno()))
        wait_until(lambda: verbs.env_is_sourced or job.wait(0) is not None, float("inf"))
        if verbs.env_is_sourced:
            return None
        return self._finish(job)

    def _after_env_exited(self, status: int) -> Exit:
        if (ended := self._exit(status)).skipped:
            return ended
        if not self._transcript.tap.bailed_out:
            raise ProberError(f"env ended with status {status} before the scenario began")
        return Exit(status or 1, "env bailed out")

    def _test(self, verbs: Verbs) -> Exit:
        shell = variables.after_env(verbs.shell)
        excuse(shell)  # Refuses a bad PROBER_ALLOW_LOG before anything starts.
        checks, source = self._checks(shell), self._template(shell)
        shell = shell.assigning(**verbs.make_prefix(shell))
        self.prefix = shell.prefix
        if script := self._scenario.file("backend"):
            script = self._kit.with_unix_line_ends(script)
            started = backend.start_backend(self._supervisor, shell, self._kit, str(script), self._transcript)
            shell = shell.assigning(**started)
        verbs.shell = shell
        verbs.render_conf(shell, source)
        check_conf(shell)
        # nginx alone would not notice if its conf shares the port with `reuseport`, or listens elsewhere.
        if not wait_until(lambda: not is_taken(shell.port), _PORT_SECONDS, interval=0.05):
            raise ProberError(f"port {shell.port} is in use by another program\nunset PROBER_PORT to get a free one")
        verbs.shell = shell = shell.assigning(**verbs.boot(shell))

        context = variables.for_driver(shell, self._scenario.path, verbs.spec_for(shell).has_probe).context
        self._transcript.restart_tap()
        streams = {"stdout": self._transcript.stdout, "stderr": self._transcript.stderr}
        status = self._finish(context.start(self._supervisor, checks, "driver", **streams))
        if self._supervisor.ended_early:
            return Exit(status or None)

        ended, gates = self._exit(status), [backend.backend_gate(shell)]
        backend.stop_backend(shell)
        verbs.stop_all()
        gates += [*log_gates(shell), valgrind_gate(shell.prefix / "logs", required=self._settings.valgrind)]
        self._transcript.comment(*(line for gate in gates for line in gate.lines))
        failures = [gate.failure for gate in gates if gate.failure]
        return Exit(1, "; ".join(failures)) if failures else ended

    def _template(self, shell: Shell) -> Path:
        named = shell.settings.conf
        if source := self._scenario.file("nginx.conf") or next(iter(_matches(shell, glob.escape(named))), None):
            return Path(source)
        raise ProberError(f"no conf template: there is no {named} (PROBER_CONF), and the scenario has no nginx.conf")

    def _checks(self, shell: Shell) -> Sequence[object]:
        scale = shell.settings.scale
        if driver := self._scenario.driver():
            if driver.suffix == ".sh" and not os.access(driver, os.X_OK):
                raise ProberError(f"driver.sh is not executable\nrun: chmod +x {driver}")
            return self._kit.command_for(driver)
        named = shell.settings.rules
        rules = self._scenario.rules() or _matches(shell, named)
        if not rules:
            rules = [path for pattern in named.split() for path in _matches(shell, pattern)]
        if not rules:
            raise ProberError(
                f"nothing to assert: no file matches {named} (PROBER_RULES), "
                "and the scenario has no driver.sh, driver.py or *.rule file"
            )
        options = ["-H", LOOPBACK, "-p", shell.port, "-t", _CLIENT_TIMEOUT_MS * scale]
        if shell.settings.tls:
            options.append("--tls")
        return [self._kit.folder / "prober", *options, *rules]


def _matches(shell: Shell, pattern: str) -> list[str]:
    """A relative pattern is tried where `env` left off, and then where the run was started."""
    for folder in (shell.context.cwd, os.getcwd()):
        if found := glob.glob(os.path.join(glob.escape(str(folder)), pattern)):
            return sorted(found)
    return []
