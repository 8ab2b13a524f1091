"""Judging `PATH OP VALUE`. The document's type at PATH decides how VALUE is read."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable
from typing import Any

from proberlib.errors import CheckFailed, UsageError
from proberlib.probe import gauges
from proberlib.probe.document import SENTINEL
from proberlib.probe.gauges import Unavailable
from proberlib.probe.snapshot import ProcessSnapshot
from proberlib.rules.model import Comparison

_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "~": operator.contains,
}


def double(number: float) -> float:
    """Going through text makes an integer that is too large for a double infinite, where `float` would raise."""
    return float(str(number))


def want(comparison: Comparison) -> str:
    return f"want {comparison.operator} {comparison.value}"


def holds(number: float, comparison: Comparison) -> bool:
    """Raises CheckFailed if VALUE is no number."""
    if not _NUMBER.fullmatch(comparison.value):
        note = "; a comment needs a line of its own" if "#" in comparison.value else ""
        raise CheckFailed(f'it is a number, and "{comparison.value}" is not a JSON number{note}')
    if comparison.operator == "~":
        raise UsageError(f"probe {comparison.path} ~ {comparison.value}: it is a number, and ~ is for strings")
    return OPERATORS[comparison.operator](double(number), float(comparison.value))


def probe_failure(worker: ProcessSnapshot, comparison: Comparison) -> str | None:
    try:
        have = _refuting_value(worker, comparison)
    except CheckFailed as error:
        return f"{comparison.path}: {error}"
    return have and f"{comparison.path}: have {have}"


def _refuting_value(worker: ProcessSnapshot, comparison: Comparison) -> str | None:
    _, relation, text = comparison
    value = worker.get(comparison.path)
    if isinstance(value, Unavailable):
        return _unread(worker, comparison, value)
    if isinstance(value, bool):
        if relation not in ("==", "!=") or text not in ("true", "false"):
            raise CheckFailed("it is a boolean, which takes == or != and true or false")
        if OPERATORS[relation](value, text == "true"):
            return None
        return f"{str(value).lower()}, {want(comparison)}"
    if isinstance(value, str):
        if relation not in ("==", "!=", "~"):
            raise CheckFailed("it is a string, which takes ==, != or ~")
        if OPERATORS[relation](value, text):
            return None
        return f'"{value}", want {relation} "{text}"'
    if isinstance(value, int | float):
        return None if holds(value, comparison) else f"{double(value):g}, {want(comparison)}"
    raise CheckFailed(f"it is {'null' if value is None else 'an array'}, which cannot be compared")


def _unread(worker: ProcessSnapshot, comparison: Comparison, value: Unavailable) -> str | None:
    """An unavailable gauge reads -1. A rule may test for that, but `fds <= 20` must not pass because of it."""
    path = worker.path_of(comparison.path)
    gauge = gauges.find(path)
    if gauge and gauge.sentinel and path in worker.values:
        if not holds(SENTINEL, comparison):
            return f"{SENTINEL}, {want(comparison)}"
        below_any_reading = comparison.operator in ("<", "<=") and not holds(0, comparison)
        if below_any_reading or float(comparison.value) == SENTINEL:
            return None
    raise CheckFailed(f"unavailable: {value.reason}")
