"""The smaller functions of lib.sh. Each docstring is the function's usage."""

from __future__ import annotations

import os
import sys
from contextlib import suppress

from proberlib.cli.helper import address, integer, seconds
from proberlib.oracles.waits import wait_for_generation
from proberlib.probe.link import RunnerLink
from proberlib.probe.snapshot import NoSnapshot
from proberlib.scenario.compat import text_functions
from proberlib.server.logs import read_lines
from proberlib.server.target import Patience, Target
from proberlib.settings import Settings
from proberlib.traffic.connection import Endpoint
from proberlib.waiting import wait_until


def _plaintext(host: str, port: str) -> Target:
    settings = Settings.from_environment()
    return Target(Endpoint(*address(host, port)), Patience.of(settings), RunnerLink.of(settings))


def probe_body(host: str, port: str) -> int:
    """prober_probe_body HOST PORT"""
    # Silent on failure, as are the next ones: drivers call them in loops while a server comes and goes.
    with suppress(NoSnapshot):
        sys.stdout.buffer.write(_plaintext(host, port).probe.whole_response().rstrip(b"\n") + b"\n")
        return 0
    return 1


def probe_pid(host: str, port: str) -> int:
    """prober_probe_pid HOST PORT"""
    with suppress(NoSnapshot):
        print(_plaintext(host, port).probe.ask()[1].pid)
        return 0
    return 1


def config_wait(host: str, port: str, was: str, streak: str, timeout_ms: str) -> int:
    """prober_config_wait HOST PORT WAS STREAK TIMEOUT_MS"""
    old, reads = integer(was, "WAS", least=-1), integer(streak, "STREAK", least=1)
    generation, exists = wait_for_generation(_plaintext(host, port), old, reads, seconds(timeout_ms))
    if generation is None:
        return 1 if exists else 2
    print(generation)
    return 0


def wait_listen(host: str, port: str, timeout_ms: str) -> int:
    """prober_wait_listen HOST PORT TIMEOUT_MS"""
    target = _plaintext(host, port)
    return 0 if wait_until(target.endpoint.is_listening, seconds(timeout_ms) * target.scale) else 1


def stimulus_get(host: str, port: str, path: str) -> int:
    """prober_stimulus_get HOST PORT PATH"""
    with suppress(OSError):
        _plaintext(host, port).get(path)
    return 0


def probe_normalize() -> int:
    """prober_probe_normalize"""
    sys.stdout.buffer.write(os.fsencode(text_functions.normalize(os.fsdecode(sys.stdin.buffer.read()))))
    return 0


def strace_counts(file: str) -> int:
    """prober_strace_counts FILE"""
    for name, calls in text_functions.strace_counts(read_lines(file)):
        print(name, calls)
    return 0 if os.path.isfile(file) else 1


def strace_family_sum(family: str) -> int:
    """prober_strace_family_sum FAMILY"""
    total = text_functions.strace_family_sum(os.fsdecode(sys.stdin.buffer.read()), family)
    if total is None:
        return 1
    print(total)
    return 0
