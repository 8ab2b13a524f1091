"""prober_signal_wait SIG PID HOST PORT TIMEOUT_MS

Sends SIG, a name or a number, to PID and waits until a worker that was born
after the signal answers. Old workers may still be finishing their requests;
prober_drain_wait waits for those.

    prober_signal_wait HUP "$PROBER_SERVER_PID" 127.0.0.1 8080 5000

Exit status: 0 a new worker answered, 1 none did, 64 bad arguments.
"""

from __future__ import annotations

import signal

from proberlib.cli.helper import integer, run_helper, seconds, server_at
from proberlib.errors import UsageError
from proberlib.oracles.waits import signal_wait


def _signal_number(text: str) -> int:
    if text.isdigit():
        return integer(text, "SIG", most=signal.SIGRTMAX)
    try:
        return signal.Signals["SIG" + text.upper().removeprefix("SIG")]
    except KeyError:
        raise UsageError(f"SIG must be a signal's name or number, such as HUP, not {text!r}") from None


def _wait(sig: str, pid: str, host: str, port: str, timeout_ms: str) -> int:
    signum, process, timeout = _signal_number(sig), integer(pid, "PID", 2, 2**31 - 1), seconds(timeout_ms)
    signal_wait(server_at(host, port), signum, pid=process, timeout=timeout)
    return 0


def main() -> int:
    return run_helper(__doc__, _wait)
