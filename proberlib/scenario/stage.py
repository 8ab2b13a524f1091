"""The prefix and the server of one scenario. The runner acts on them, and so does a driver, through lib.sh."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from pathlib import Path

from proberlib.errors import ProberError
from proberlib.process.supervisor import Supervisor
from proberlib.rules.pattern import compile_posix
from proberlib.scenario.plan import Plan
from proberlib.scenario.scratch import Scratch
from proberlib.scenario.shell import Shell
from proberlib.server import conf, instruments, template
from proberlib.server.binary import Nginx, find_nginx
from proberlib.server.build import Build
from proberlib.server.confine import confine
from proberlib.server.instance import CONF, Instance
from proberlib.server.logs import Gate, log_gate, sanitizer_gate
from proberlib.server.prefix import make_prefix
from proberlib.waiting import timeout_scale


class Stage:
    def __init__(self, supervisor: Supervisor, plan: Plan, build: Build, scratch: Scratch) -> None:
        self._supervisor = supervisor
        self._plan = plan
        self._build = build
        self._scratch = scratch
        self._instances: dict[Path, Instance] = {}

    def make_prefix(self, shell: Shell) -> Path:
        parent = Path(shell.context.cwd, shell.context.env.get("TMPDIR") or tempfile.gettempdir())
        return self._scratch.adopt(make_prefix(str(parent)))

    def has_probe(self, shell: Shell) -> bool:
        """Without its module, a probe directive that `env` names gives way to reading from outside."""
        return self._build.can_serve(shell.get("PROBER_PROBE"))

    def _nginx(self, shell: Shell) -> Nginx:
        return find_nginx(Path(shell.context.cwd, shell.get("PROBER_SERVER_BIN")))

    def render(self, shell: Shell, source: Path) -> None:
        text = conf.read_text(source)
        if self._plan.options.load:
            text = template.with_load_placeholder(text)
        if not (shell.prefix / "conf").is_dir() or not (shell.prefix / "logs").is_dir():
            raise ProberError(f"PROBER_PREFIX is used as it is, so {shell.prefix} must hold conf/ and logs/")
        if template.mentions(text, template.LOCATION):
            template.write_index_page(shell.prefix)
        settings = shell.settings if self.has_probe(shell) else {**shell.settings, "PROBER_PROBE": ""}
        objs = Path(shell.get("PROBER_RESOLVED_BUILD"), "objs")
        text = template.render(text, settings, objs=objs, port=shell.port, prefix=shell.prefix)
        conf.write_text(shell.prefix / CONF, confine(text, self._nginx(shell), shell.prefix))

    def confine_again(self, shell: Shell) -> None:
        """A driver may have written a whole new conf, without what was added to the first."""
        text = conf.read_text(shell.prefix / CONF)
        if (confined := confine(text, self._nginx(shell), shell.prefix)) != text:
            conf.write_text(shell.prefix / CONF, confined)

    def instance(self, shell: Shell) -> Instance:
        if shell.prefix not in self._instances:
            self._instances[shell.prefix] = Instance(self._supervisor, shell.prefix, timeout_scale(shell.settings))
        return self._instances[shell.prefix]

    def boot(self, shell: Shell) -> int:
        self.confine_again(shell)
        variables = instruments.server_variables(shell.context.env, self._build.modules, self._plan.options.tunables)
        # Our own command is kept as words, since the path of the suppressions may hold a blank.
        valgrind, memcheck = shell.get("PROBER_VALGRIND"), self._plan.memcheck
        wrapper = memcheck if valgrind == " ".join(memcheck) else valgrind.split()
        return self.instance(shell).boot(self._nginx(shell), shell.context.with_env(variables), wrapper)

    def stop(self, shell: Shell) -> None:
        pid = shell.get("PROBER_SERVER_PID")
        if pid.isdecimal():
            self.instance(shell).stop(int(pid))

    def stop_all(self) -> None:
        for instance in list(self._instances.values()):
            instance.close()


def excuse(shell: Shell) -> Callable[[str], object]:
    try:
        return compile_posix(shell.get("PROBER_ALLOW_LOG")).search if shell.get("PROBER_ALLOW_LOG") else lambda _: False
    except ProberError as error:
        raise ProberError(f"PROBER_ALLOW_LOG: {error}") from None


def log_gates(shell: Shell) -> list[Gate]:
    return [sanitizer_gate(shell.prefix / "logs"), log_gate(shell.prefix / "logs", excuse(shell))]
