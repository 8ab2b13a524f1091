"""Waiting on a condition with a deadline, on the monotonic clock."""

from __future__ import annotations

import select
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from proberlib.errors import ProberError

T = TypeVar("T")

# Shorter waits are many, and would drown the rest of -v.
_WORTH_LOGGING_SECONDS = 0.05
_is_abandoned: ContextVar[Callable[[], bool]] = ContextVar("is_abandoned", default=lambda: False)


@contextmanager
def abandoned_when(condition: Callable[[], bool]) -> Iterator[None]:
    """Within the block, each `wait_until` of this thread raises ProberError as soon as the condition holds."""
    token = _is_abandoned.set(condition)
    try:
        yield
    finally:
        _is_abandoned.reset(token)


def stop_if_abandoned() -> None:
    """Raises ProberError. See `abandoned_when`."""
    if _is_abandoned.get()():
        raise ProberError("nobody waits for this any longer")


def pause(seconds: float) -> None:
    # time.sleep() waits for an absolute time, which fails under a preloaded libfaketime.
    select.select([], [], [], max(seconds, 0))


def wait_until(condition: Callable[[], T], timeout: float, interval: float = 0.002) -> T:
    """Return the first true result of `condition`, or its last result once `timeout` seconds are over."""
    start = time.monotonic()
    deadline = start + timeout
    result = condition()
    if result or timeout <= 0:
        return result

    # Importing these takes longer than a whole helper that does not have to wait.
    import logging

    import tenacity

    began = 0.0

    def attempt() -> T:
        nonlocal began, result
        stop_if_abandoned()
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
    if (waited := time.monotonic() - start) >= _WORTH_LOGGING_SECONDS:
        name = getattr(condition, "__qualname__", "a condition").replace(".<locals>", "").replace(".<lambda>", "")
        logging.getLogger(__name__).debug("waited %.2f s in %s%s", waited, name, "" if result else ", and gave up")
    return result
