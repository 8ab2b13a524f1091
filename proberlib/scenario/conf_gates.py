"""What a scenario's conf must say for its checks to mean anything."""

from __future__ import annotations

import re

from proberlib.errors import ProberError
from proberlib.scenario.shell import Shell
from proberlib.server.conf import read_text
from proberlib.server.instance import CONF


def check_conf(shell: Shell) -> None:
    text = read_text(shell.prefix / CONF)

    def values(directive: str) -> list[str]:
        # --load puts its directives in front of the first line of a conf that has no @LOAD@.
        found = re.findall(rf"^[ \t]*(?:load_module [^;\n]*; )*{directive}\s([^;\n]*);", text, re.MULTILINE)
        return [value.strip().strip("\"'") for value in found]

    workers = (values("worker_processes") or ["1"])[-1]
    if workers != "1" and shell.get("PROBER_ALLOW_MULTIWORKER") != "1":
        raise ProberError(
            f"worker_processes is {workers}, so two probes may describe two different workers\n"
            "use 1, or set PROBER_ALLOW_MULTIWORKER=1 in the scenario's env if its checks allow for that"
        )
    if shell.get("PROBER_DAEMON_MODE") != "on":
        if "off" not in values("daemon"):
            raise ProberError(
                "the conf needs `daemon off;` at the start of a line\n"
                "to test a daemon, set PROBER_DAEMON_MODE=on in the scenario's env"
            )
    elif "on" not in values("daemon"):
        raise ProberError("PROBER_DAEMON_MODE=on needs `daemon on;` at the start of a line in the conf")
    elif shell.prefix / "nginx.pid" not in [shell.prefix / value for value in values("pid")]:
        raise ProberError("PROBER_DAEMON_MODE=on needs `pid @PREFIX@/nginx.pid;` at the start of a line in the conf")
