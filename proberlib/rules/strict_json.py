"""JSON that is refused if two parsers could read it differently, for `json_sort` and for the probe document."""

from __future__ import annotations

import json
import re
from typing import Any, NoReturn

MAX_DEPTH = 32
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} deep"


class _Number(str):
    """Kept as it was spelled, since a float would turn 1.50 into 1.5."""


def canonical(data: bytes) -> bytes:
    """Compact, with keys in byte order at every depth. Raises ValueError."""
    return _written(read(data)).encode()


def read(data: bytes) -> Any:
    """Raises ValueError."""
    if b"\\u" in data.replace(b"\\\\", b""):
        raise ValueError("it holds a \\u escape")
    try:
        value = json.loads(
            data.decode(), object_pairs_hook=_object, parse_int=_Number, parse_float=_Number, parse_constant=_refuse
        )
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    _check_depth(value, 1)
    return value


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = {}
    for key, value in pairs:
        if key in members:
            raise ValueError(f"the key {key[:60]!r} stands twice in one object")
        members[key] = value
    return members


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


def _check_depth(value: Any, depth: int) -> None:
    if isinstance(value, dict | list):
        if depth > MAX_DEPTH:
            raise ValueError(_TOO_DEEP)
        children = value.values() if isinstance(value, dict) else value
        for child in children:
            _check_depth(child, depth + 1)


def _written(value: Any) -> str:
    if isinstance(value, _Number):
        return re.sub(r"[eE]\+?(-?)0*(?=[0-9])", r"e\1", value)
    if isinstance(value, list):
        return f"[{','.join(map(_written, value))}]"
    if isinstance(value, dict):
        # Code points sort as their UTF-8 does.
        return "{" + ",".join(f"{_written(key)}:{_written(value[key])}" for key in sorted(value)) + "}"
    return json.dumps(value, ensure_ascii=False)
