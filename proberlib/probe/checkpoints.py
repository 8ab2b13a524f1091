"""Lets a caller keep control while a reader works.

Reading a large process takes seconds. Every read of its memory passes a checkpoint, as does any other long loop of a
reader. There the caller may do other work, or give the reading up by raising an exception of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_action: ContextVar[Callable[[], None] | None] = ContextVar("action", default=None)


def checkpoint() -> None:
    if action := _action.get():
        action()


def are_in_use() -> bool:
    return _action.get() is not None


@contextmanager
def at_each_checkpoint(action: Callable[[], None] | None) -> Iterator[None]:
    """It holds for this thread only. An inner block replaces the action of an outer one until it ends."""
    earlier = _action.set(action)
    try:
        yield
    finally:
        _action.reset(earlier)
