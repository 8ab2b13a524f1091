"""What a scenario's conf must say for its checks to mean anything, and what its logs must not."""

from __future__ import annotations

import re
from collections.abc import Callable

from proberlib.errors import ProberError
from proberlib.rules.pattern import compile_posix
from proberlib.scenario.compat.shell import Shell
from proberlib.server.conf import read_text
from proberlib.server.configure import CONF
from proberlib.server.logs import Gate, log_gate, sanitizer_gate


def check_conf(shell: Shell) -> None:
    text = read_text(shell.prefix / CONF)

    def values(directive: str) -> list[str]:
        # --load puts its directives in front of the first line of a conf that has no @LOAD@.
        found = re.findall(rf"^[ \t]*(?:load_module [^;\n]*; )*{directive}\s([^;\n]*);", text, re.MULTILINE)
        return [value.strip().strip("\"'") for value in found]

    workers = (values("worker_processes") or ["1"])[-1]
    if workers != "1" and not shell.settings.allow_multiworker:
        raise ProberError(
            f"worker_processes is {workers}, so two probes may describe two different workers\n"
            "use 1, or set PROBER_ALLOW_MULTIWORKER=1 in the scenario's env if its checks allow for that"
        )
    if not shell.settings.daemon_mode:
        if "off" not in values("daemon"):
            raise ProberError(
                "the conf needs `daemon off;` at the start of a line\n"
                "to test a daemon, set PROBER_DAEMON_MODE=on in the scenario's env"
            )
    elif "on" not in values("daemon"):
        raise ProberError("PROBER_DAEMON_MODE=on needs `daemon on;` at the start of a line in the conf")
    elif shell.prefix / "nginx.pid" not in [shell.prefix / value for value in values("pid")]:
        raise ProberError("PROBER_DAEMON_MODE=on needs `pid @PREFIX@/nginx.pid;` at the start of a line in the conf")


def excuse(shell: Shell) -> Callable[[str], object]:
    try:
        return compile_posix(shell.settings.allow_log).search if shell.settings.allow_log else lambda _: False
    except ProberError as error:
        raise ProberError(f"PROBER_ALLOW_LOG: {error}") from None


def log_gates(shell: Shell) -> list[Gate]:
    return [sanitizer_gate(shell.prefix / "logs"), log_gate(shell.prefix / "logs", excuse(shell))]
