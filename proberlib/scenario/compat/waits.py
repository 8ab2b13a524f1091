"""The two waits of a reload, as the runner does them for a driver.

It takes only the usual call, which is about the scenario's own master. It declines any other, and the command itself
then runs, with the driver's own rights and its messages for a mistake.
"""

from __future__ import annotations

import re
import signal
from collections.abc import Mapping, Sequence
from enum import Enum

from proberlib.errors import ProberError
from proberlib.server.drain import wait_drained
from proberlib.server.reload import signal_until_answered
from proberlib.server.target import LOOPBACK, Target
from proberlib.settings import Settings

_MAX_PORT = 65535


class WaitOutcome(Enum):
    """The values are the words that `launcher.sh` knows."""

    DONE = "done"
    FAILED = "failed"
    DECLINED = "declined"


def wait_for_driver(command: str, words: Sequence[str], environment: Mapping[str, str]) -> WaitOutcome:
    """A wait that fails raises what the command would print."""
    if command == "prober_signal_wait":
        return _signal_wait(words, environment)
    if command == "prober_drain_wait":
        return _drain_wait(words, environment)
    return WaitOutcome.DECLINED


def _signal_wait(words: Sequence[str], environment: Mapping[str, str]) -> WaitOutcome:
    match words:
        case ["HUP" | "SIGHUP", pid, host, port, timeout_ms] if _are_numbers(pid, port, timeout_ms):
            if 0 < int(port) <= _MAX_PORT and (target := _own_server(int(pid), host, int(port), environment)):
                signal_until_answered(target, signal.SIGHUP, int(pid), int(timeout_ms) / 1000 * target.scale)
                return WaitOutcome.DONE
    return WaitOutcome.DECLINED


def _drain_wait(words: Sequence[str], environment: Mapping[str, str]) -> WaitOutcome:
    match words:
        case [pid, workers, timeout_ms] if _are_numbers(pid, workers, timeout_ms):
            if _own_server(int(pid), LOOPBACK, None, environment):
                wait_drained(int(pid), int(workers), int(timeout_ms) / 1000 * Settings(environment).scale)
                return WaitOutcome.DONE
    return WaitOutcome.DECLINED


def _are_numbers(*words: str) -> bool:
    return all(re.fullmatch("[0-9]{1,9}", word) for word in words)


def _own_server(master: int, host: str, port: int | None, environment: Mapping[str, str]) -> Target | None:
    """None unless the scenario's nginx has that master and listens there, and the driver's settings are sound."""
    settings = Settings(environment)
    try:
        target = Target.at(host, port, settings)
        if host.isascii() and settings.scale and target.outside and target.master() == master:
            return target
    except ProberError:
        return None
    return None
