"""What the runner does for a scenario's shell: as its own steps, and when `env`, a driver or a helper asks."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from proberlib.conf.copies import Copies
from proberlib.conf.prepare import prepare_scenario
from proberlib.errors import ProberError
from proberlib.probe import procfs
from proberlib.probe.link import to_message
from proberlib.probe.snapshot import Detail
from proberlib.process.supervisor import Supervisor
from proberlib.scenario.compat import backend
from proberlib.scenario.compat.gates import check_conf, log_gates
from proberlib.scenario.compat.kit import Kit
from proberlib.scenario.compat.shell import Shell
from proberlib.scenario.transcript import Transcript
from proberlib.server import configure
from proberlib.server.binary import nginx_at
from proberlib.server.boot import OwnServer, boot_in, make_prefix
from proberlib.server.logs import Gate, valgrind_gate
from proberlib.server.spec import ServerSpec
from proberlib.server.target import Patience

_LOCAL_NAMES = ("localhost", "::1", "0.0.0.0")


class Verbs:
    """A verb that changes a shell returns the variables to assign in it."""

    def __init__(
        self,
        supervisor: Supervisor,
        spec: ServerSpec,
        shell: Shell,
        kit: Kit,
        transcript: Transcript,
        *,
        must_load: bool,
    ) -> None:
        """With `must_load`, a conf without @LOAD@ gets the modules all the same."""
        self._supervisor = supervisor
        self._kit = kit
        self._spec = spec
        self._transcript = transcript
        self._must_load = must_load
        self._written: Copies | None = None
        self._servers: list[OwnServer] = []
        self.shell = shell
        """The runner's shell. It takes on what `env` sets, but nothing that a driver sets."""
        self.env_is_sourced = False

    def spec_for(self, shell: Shell) -> ServerSpec:
        """The run's spec, with whatever the scenario's scripts have changed."""
        settings = shell.settings
        # PROBER_VALGRIND is split at blanks, which the path of our own suppressions may hold.
        keeps_wrapper = list(settings.wrapper) == " ".join(self._spec.wrapper).split()
        # The binary is often a link under TMPDIR. Inspect its target, since `sh` can run only paths that are UTF-8.
        binary = Path(shell.context.cwd, settings.server_bin)
        return replace(
            self._spec,
            nginx=replace(nginx_at(os.path.realpath(binary)), path=binary),
            context=shell.context,
            wrapper=self._spec.wrapper if keeps_wrapper else settings.wrapper,
            patience=Patience(settings.scale),
            location=settings.location,
            http=settings.http,
            probe=settings.probe,
            probe_zone=settings.probe_zone,
        )

    def make_prefix(self, shell: Shell) -> dict[str, str]:
        """If the user or `env` has named a prefix, that one is used, and is not deleted afterwards."""
        if shell.settings.prefix:
            return {"PROBER_PREFIX": str(shell.prefix)}
        parent = shell.context.env.get("TMPDIR")
        prefix = make_prefix(self._supervisor, Path(shell.context.cwd, parent) if parent else None)
        return {"PROBER_PREFIX": str(prefix), "PROBER_PREFIX_OWNED": "1"}

    def render_conf(self, shell: Shell, source: Path) -> None:
        if not (shell.prefix / "conf").is_dir() or not (shell.prefix / "logs").is_dir():
            raise ProberError(f"PROBER_PREFIX is used as it is, so {shell.prefix} must hold conf/ and logs/")
        spec, settings = self.spec_for(shell), shell.settings
        values = replace(
            configure.placeholders_for(spec, shell.port),
            objs=Path(settings.resolved_build, "objs"),
            load=settings.load_text,
            backend_port=str(settings.backend_port or ""),
        )
        self._written = prepare_scenario(source, shell.prefix, values, spec.nginx.configured, must_load=self._must_load)

    def boot(self, shell: Shell) -> dict[str, str]:
        # Each handle has a thread that counts reloads, and a driver may restart nginx hundreds of times.
        for ended in [server for server in self._servers if not procfs.is_alive(server.master())]:
            ended.close()
        server = boot_in(shell.prefix, shell.port, self.spec_for(shell), self._supervisor, self._written)
        self._servers.append(server)
        return {"PROBER_SERVER_PID": str(server.master())}

    def stop_all(self) -> None:
        for server in self._servers[::-1]:
            server.close()

    def _stop(self, shell: Shell) -> None:
        pid = shell.settings.server_pid
        if pid and self._servers:
            booted = (server for server in reversed(self._servers) if server.master() == pid)
            server = next(booted, None) or self._server(shell)
            server.terminate(pid)

    def _server(self, shell: Shell) -> OwnServer:
        """The latest server in the shell's prefix, since a driver may stop one and boot another."""
        if not self._servers:
            raise ProberError("nginx has not been booted")
        return next((server for server in self._servers[::-1] if server.folder == shell.prefix), self._servers[-1])

    def table(self) -> dict[str, Callable[..., object]]:
        """What the helpers may ask for."""
        return {
            "describe": self._describe,
            "master": lambda: self._server(self.shell).master(),
            "snapshot": self._snapshot,
            "before_reload": self._before_reload,
            "shell": self._shell_function,
        }

    def _describe(self, host: str, port: int | None) -> dict[str, object] | None:
        """None for a port that is not this scenario's nginx: its gauges would say nothing of what listens there."""
        if not self.shell.settings.server_pid or not (host.startswith("127.") or host in _LOCAL_NAMES):
            return None
        server, port = self._server(self.shell), port or self.shell.port
        if port != self.shell.port and not server.listens_on(port):
            return None
        tls = port == self.shell.port and self.shell.settings.tls
        with suppress(ProberError):
            tls = tls or configure.speaks_tls(server.folder, port)
        return {"port": port, "tls": tls, "prefix": server.prefix, "has_probe": server.has_probe, "scale": server.scale}

    def _snapshot(self, names: Sequence[str] | None, detail: Detail, worker: int | None) -> object:
        return to_message(self._server(self.shell).reader.snapshot(names, detail, worker))

    def _before_reload(self) -> None:
        # A conf that is missing or unreadable is nginx's to reject.
        with suppress(ProberError, OSError):
            configure.complete_conf(self.spec_for(self.shell), self.shell.prefix)

    def _shell_function(self, name: str, arguments: Sequence[str], state: Mapping[str, Any]) -> dict[str, object]:
        """Answer with the variables that the caller is to set, the lines to print and the status to return."""
        # Variables that `env` did not export still apply to a driver's calls. The backend's pid does not, so that
        # a driver's prober_backend_stop leaves the runner's backend alone.
        unseen = self.shell.variables.keys() - self.shell.context.env.keys() - {"PROBER_BACKEND_PID"}
        inherited = {key: self.shell.variables[key] for key in unseen} if self.env_is_sourced else {}
        shell = Shell.from_message(state, inherited)
        variables: dict[str, str] = {}
        gates: list[Gate] = []
        match [name, *arguments]:
            case ["adopt"]:
                self.shell, self.env_is_sourced = shell, True
            case ["make_prefix"]:
                variables = self.make_prefix(shell)
            case ["render_conf", source]:
                self.render_conf(shell, Path(shell.context.cwd, source))
            case ["check_conf"]:
                check_conf(shell)
            case ["boot"]:
                variables = self.boot(shell)
            case ["stop"]:
                self._stop(shell)
            case ["backend_start", script]:
                variables = backend.start_backend(self._supervisor, shell, self._kit, script, self._transcript)
            case ["backend_stop"]:
                backend.stop_backend(shell)
                variables = {"PROBER_BACKEND_PID": ""}
            case ["backend_scrape"]:
                gates = [backend.backend_gate(shell)]
            case ["scrape_log"]:
                gates = log_gates(shell)
            case ["scrape_valgrind"]:
                gates = [valgrind_gate(shell.prefix / "logs")]
            case _:
                raise ProberError(f"prober_{name}: wrong number of arguments")
        failed = any(gate.failure for gate in gates)
        return {"variables": variables, "lines": [line for gate in gates for line in gate.lines], "status": int(failed)}
