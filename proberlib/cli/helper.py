"""What the prober_* helpers share. They take fixed words, and argparse would cost more than their work."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from proberlib.cli.edge import run_command
from proberlib.errors import UsageError
from proberlib.settings import Settings

if TYPE_CHECKING:
    from proberlib.server.server import Server

# Drivers read status 2 as "skip", so a mistake in a call must not give that.
USAGE_STATUS = 64


def run_helper(manual: str | None, command: Callable[..., int]) -> int:
    """The manual's first line is the usage, and says how many words `command` takes."""
    usage = (manual or "").partition("\n")[0]
    program, *parameters = usage.partition(" [")[0].split()
    given = sys.argv[1:]

    def call() -> int:
        if given in (["-h"], ["--help"]):
            print(f"usage: {manual}".rstrip())
            return 0
        if len(given) < len(parameters) or (len(given) > len(parameters) and "[" not in usage):
            raise UsageError(f"needs {len(parameters)} arguments, got {len(given)}\nusage: {usage}")
        return command(*given)

    status = run_command(program, call, error_status=1, usage_status=USAGE_STATUS)
    # The interpreter's last collection would cost milliseconds, and free nothing that the exit does not.
    gc.freeze()
    return status


def integer(text: str, name: str, least: int = 0, most: int = 10**15) -> int:
    """Blanks around it are fine, as in what `wc -l` or a pid file holds."""
    digits = text.strip().removeprefix("-")
    if not (digits.isascii() and digits.isdigit() and len(digits) < 20):
        raise UsageError(f"{name} must be a whole number, not {text[:40]!r}")
    if int(text) < least:
        raise UsageError(f"{name} must be at least {least}, not {text}")
    if int(text) > most:
        raise UsageError(f"{name} must be at most {most}, not {text}")
    return int(text)


def address(host: str, port: str) -> tuple[str, int]:
    if not host or not host.isascii():
        raise UsageError(f"HOST must be a name or an address, not {host!r}")
    return host, integer(port, "PORT", 1, 65535)


def server_at(host: str, port: str) -> Server:
    # prober_drain_wait needs no server, and starts faster without these.
    from proberlib.server.server import Server
    from proberlib.server.target import Target

    return Server(Target.at(*address(host, port), Settings.from_environment()))


def seconds(timeout_ms: str) -> float:
    return integer(timeout_ms, "TIMEOUT_MS") / 1000
