"""An account of a process's memory, as data."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

from proberlib.probe.snapshot import Role


class PartKind(str, Enum):
    LUA = "lua"
    HEAP = "heap"
    LOST = "lost"
    FREE = "free"
    POOL = "pool"
    ZONE = "zone"
    CODE = "code"
    OTHER = "other"

    def __str__(self) -> str:
        return self.value


class MemoryPart(NamedTuple):
    kind: PartKind
    name: str
    bytes: int
    count: int = 0  # type: ignore[assignment]
    unit: str = ""
    """What `count` counts, in the singular, such as "block". Empty if nothing is counted."""
    contents: Sequence[str] = ()
    """What may be secret, such as a shared dict's key prefixes. Empty unless that was asked for."""


class ProcessAccount(NamedTuple):
    pid: int
    role: Role
    resident: int
    parts: Sequence[MemoryPart]
    """The largest first. They do not overlap, and they add up to `resident`."""
    shared: int | None = None
    """The part of `resident` that other processes have too. A core file does not tell."""
    kept_by: Sequence[str] = ()
    """For an old worker: the connections and timers that it waits for."""
    remarks: Sequence[str] = ()
    """What could not be told apart, and why."""

    def bytes_of(self, kind: str) -> int:
        return sum(part.bytes for part in self.parts if part.kind == PartKind(kind))


class MemoryAccount(NamedTuple):
    processes: Sequence[ProcessAccount]
