"""Waiting on a condition with a deadline, on the monotonic clock."""

from __future__ import annotations

import os
import select
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

from proberlib.errors import UsageError

T = TypeVar("T")

MAX_SCALE = 1000


def timeout_scale(variables: Mapping[str, str] = os.environ) -> int:
    """The factor by which a slow server, such as one under valgrind, stretches every wait."""
    text = variables.get("PROBER_TIMEOUT_SCALE") or "1"
    if not (text.isascii() and text.isdigit() and len(text) < 20 and 1 <= int(text) <= MAX_SCALE):
        raise UsageError(f"PROBER_TIMEOUT_SCALE must be a whole number from 1 to {MAX_SCALE}, not {text!r}")
    return int(text)


def pause(seconds: float) -> None:
    # time.sleep() waits for an absolute time, which fails under a preloaded libfaketime.
    select.select([], [], [], max(seconds, 0))


def wait_until(condition: Callable[[], T], timeout: float, interval: float = 0.002) -> T:
    """Return the first true result of `condition`, or its last result once `timeout` seconds are over."""
    deadline = time.monotonic() + timeout
    result = condition()
    if result or timeout <= 0:
        return result

    # Importing tenacity takes longer than a whole helper that does not have to wait.
    import tenacity

    began = 0.0

    def attempt() -> T:
        nonlocal began, result
        began = time.monotonic()
        result = condition()
        return result

    tenacity.Retrying(
        retry=tenacity.retry_if_not_result(bool),
        # Only an attempt begun after the deadline may give up: a stalled caller still gets a fresh look.
        stop=lambda _: began >= deadline,
        wait=tenacity.wait_fixed(interval),
        sleep=pause,
        retry_error_callback=lambda _: None,
    )(attempt)
    return result
