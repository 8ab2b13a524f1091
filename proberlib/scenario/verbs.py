"""What the runner does on request for `env`, a driver and their helpers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from proberlib.errors import ProberError
from proberlib.probe.snapshot import Detail, to_json
from proberlib.process.supervisor import Supervisor
from proberlib.scenario import backend
from proberlib.scenario.conf_gates import check_conf
from proberlib.scenario.shell import Shell
from proberlib.scenario.stage import Stage, log_gates
from proberlib.scenario.transcript import Transcript
from proberlib.server.logs import Gate, valgrind_gate

_LOCAL_NAMES = ("localhost", "::1", "0.0.0.0")


class Verbs:
    def __init__(self, supervisor: Supervisor, stage: Stage, shell: Shell, transcript: Transcript) -> None:
        self._supervisor = supervisor
        self._stage = stage
        self._transcript = transcript
        self.shell = shell
        """The runner's own, which `env` replaces and a driver's changes never reach."""
        self.env_is_sourced = False

    def table(self) -> dict[str, Callable[..., object]]:
        return {
            "describe": self._describe,
            "master": lambda: self._stage.instance(self.shell).master(),
            "snapshot": self._snapshot,
            "before_reload": self._before_reload,
            "shell": self._shell_function,
        }

    def _describe(self, host: str, port: int | None) -> dict[str, object] | None:
        """None for a port that is not this scenario's nginx: its gauges would say nothing of what listens there."""
        if not self.shell.get("PROBER_SERVER_PID") or not (host.startswith("127.") or host in _LOCAL_NAMES):
            return None
        instance, port = self._stage.instance(self.shell), port or self.shell.port
        if port != self.shell.port and not instance.listens_on(port):
            return None
        tls = port == self.shell.port and bool(self.shell.get("PROBER_TLS"))
        with suppress(ProberError):
            tls = tls or instance.conf().speaks_tls(port)
        has_probe = self._stage.has_probe(self.shell)
        return {
            "port": port,
            "tls": tls,
            "prefix": str(instance.prefix),
            "has_probe": has_probe,
            "scale": instance.scale,
        }

    def _snapshot(self, names: Sequence[str] | None, detail: Detail, worker: int | None) -> object:
        return to_json(self._stage.instance(self.shell).reader.snapshot(names, detail, worker))

    def _before_reload(self) -> None:
        # A conf that is missing or unreadable is nginx's to reject.
        with suppress(ProberError, OSError):
            self._stage.confine_again(self.shell)

    def _shell_function(self, name: str, arguments: Sequence[str], state: Mapping[str, Any]) -> dict[str, object]:
        """Answer with the variables that the caller is to set, the lines to print and the status to return."""
        # A driver acts with what `env` set but did not export, except that the backend stays the runner's.
        unseen = self.shell.settings.keys() - self.shell.context.env.keys() - {"PROBER_BACKEND_PID"}
        inherited = {key: self.shell.settings[key] for key in unseen} if self.env_is_sourced else {}
        stage, shell = self._stage, Shell.from_json(state, inherited)
        variables: dict[str, str] = {}
        gates: list[Gate] = []
        match [name, *arguments]:
            case ["adopt"]:
                self.shell, self.env_is_sourced = shell, True
            case ["make_prefix"]:
                variables = {"PROBER_PREFIX": str(stage.make_prefix(shell)), "PROBER_PREFIX_OWNED": "1"}
            case ["render_conf", source]:
                stage.render(shell, Path(shell.context.cwd, source))
            case ["check_conf"]:
                check_conf(shell)
            case ["boot"]:
                variables = {"PROBER_SERVER_PID": str(stage.boot(shell))}
            case ["stop"]:
                stage.stop(shell)
            case ["backend_start", script]:
                variables = backend.start_backend(self._supervisor, shell, script, self._transcript)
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
