"""What a scenario's conf must say for its checks to mean anything, and what its logs must not."""

from __future__ import annotations

from collections.abc import Callable

from proberlib.conf.copies import CONF
from proberlib.conf.reader import read_conf
from proberlib.errors import ProberError
from proberlib.rules.pattern import compile_posix
from proberlib.scenario.compat.shell import Shell
from proberlib.server.logs import Gate, log_gate, sanitizer_gate


def check_conf(shell: Shell) -> None:
    conf = read_conf(shell.prefix / CONF)
    workers, daemon = conf.value("worker_processes") or "1", (conf.value("daemon") or "").lower()
    if workers != "1" and not shell.settings.allow_multiworker:
        raise ProberError(
            f"worker_processes is {workers}, so two probes may describe two different workers\n"
            "use 1, or set PROBER_ALLOW_MULTIWORKER=1 in the scenario's env if its checks allow for that"
        )
    if not shell.settings.daemon_mode:
        if daemon != "off":
            raise ProberError(
                "the conf needs `daemon off;`\nto test a daemon, set PROBER_DAEMON_MODE=on in the scenario's env"
            )
    elif daemon != "on":
        raise ProberError("PROBER_DAEMON_MODE=on needs `daemon on;` in the conf")
    elif shell.prefix / (conf.value("pid") or "") != shell.prefix / "nginx.pid":
        raise ProberError("PROBER_DAEMON_MODE=on needs `pid @PREFIX@/nginx.pid;` in the conf")


def excuse(shell: Shell) -> Callable[[str], object]:
    if not shell.settings.allow_log:
        return lambda _: False
    try:
        return compile_posix(shell.settings.allow_log).search
    except ProberError as error:
        raise ProberError(f"PROBER_ALLOW_LOG: {error}") from None


def log_gates(shell: Shell) -> list[Gate]:
    return [sanitizer_gate(shell.prefix / "logs"), log_gate(shell.prefix / "logs", excuse(shell))]
