"""A finding: one gauge that kept growing in one trial, or one incident."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import NamedTuple

from proberlib.probe.evidence import counted


class TextEnum(str, Enum):
    """An enum whose members print and compare as their values, which are what the JSON and the manual show."""

    __str__ = str.__str__
    __repr__ = str.__repr__


class Kind(TextEnum):
    """The kinds of bug. A report is headed by the first of them that it holds."""

    MEMORY = "memory"
    CRASH = "crash"
    HANG = "hang"
    STUCK = "stuck"
    REPLY = "reply"
    LOCK = "lock"
    BLOCKING = "blocking"
    LEAK = "leak"

    @property
    def words(self) -> str:
        longer = {
            Kind.MEMORY: "memory error",
            Kind.STUCK: "stuck request",
            Kind.REPLY: "broken reply",
            Kind.LOCK: "missing lock",
            Kind.BLOCKING: "blocking call",
        }
        return longer.get(self, self.value)


class Incident(TextEnum):
    """What can go wrong in a server other than growth. The value takes the place of a gauge's name in a finding."""

    kind: Kind
    words: str

    def __new__(cls, value: str, kind: Kind, words: str) -> Incident:
        member = str.__new__(cls, value)
        member._value_ = value
        member.kind = kind
        member.words = words
        return member

    CRASH = "crashes", Kind.CRASH, "a worker crashed"
    UNDEFINED_BEHAVIOR = "undefined_behavior", Kind.CRASH, "UBSan reported undefined behavior"
    HANG = "hangs", Kind.HANG, "a worker hung"
    UNANSWERED = "unanswered", Kind.HANG, "a request got no answer"
    STUCK_REQUEST = "stuck_requests", Kind.STUCK, "a request is stuck"
    BROKEN_REPLY = "broken_replies", Kind.REPLY, "a reply was broken"
    MEMORY_ERROR = "memory_errors", Kind.MEMORY, "memory was misused"
    MISSING_LOCK = "missing_locks", Kind.LOCK, "a zone was changed without its lock"
    BLOCKING_CALL = "blocking_calls", Kind.BLOCKING, "a call blocked the event loop"
    GROWTH_WITHIN = "growth_in_request", Kind.LEAK, "memory kept growing within one request"
    EXHAUSTION = "exhaustion", Kind.LEAK, "a worker ran out of descriptors, slots, timers or memory"
    RETIRING_WORKER = "retiring_workers", Kind.LEAK, "an old worker failed to exit"
    OPEN_SOCKETS = "open_sockets", Kind.LEAK, "sockets were left open"
    LOCK_HELD = "locks", Kind.LEAK, "a zone's lock was left held"


class Occurrence(NamedTuple):
    """How often an incident happened, and what was seen or logged of it."""

    incident: Incident
    times: int
    evidence: Sequence[str]
    process: str = "worker"


class ConfPlace(NamedTuple):
    """A location of the conf, or a server that has none, or a listener that no hunt can use."""

    server: str
    location: str
    file: str
    line: int
    number: int
    """It tells apart the inclusions of one file."""


class Key(NamedTuple):
    process: str
    """"worker" for all of them together, or "master"."""
    gauge: str


def joined(*parts: str | None) -> str:
    """How reports name a trial: by those of its operation, its path and its way that it has."""
    return " ".join(filter(None, parts))


class BlockFate(NamedTuple):
    """Whether the commonest of the new heap blocks are lost, or what holds them."""

    size: int
    """Of one block, with malloc's header."""
    words: str
    is_lost: bool
    """Not if something may hold them instead."""


@dataclass(frozen=True)
class Finding:
    operation: str
    process: str
    gauge: str
    """A gauge's name, or an Incident."""
    per_op: float
    evidence: Sequence[str]
    """What was left behind or, for an incident, what was seen or logged."""
    ops: int
    """The operations over which `per_op` and the evidence were taken."""
    path: str | None = None
    way: str = ""
    unit: str = "operation"
    """What one operation is, such as "request"."""
    locations: Sequence[ConfPlace] = ()
    """Those that the operation's requests passed."""
    contents: Sequence[str] = ()
    """The part of the evidence that a stack does not tell: the Lua tables that hold the memory, or text from it."""
    fate: BlockFate | None = None
    replay: str = ""
    """For a shape of `variety`: the command that sends only that."""
    per_second: float | None = None
    """Only a watch gives this and the next two."""
    limit: int | None = None
    seconds_to_limit: float | None = None

    @property
    def key(self) -> Key:
        return Key(self.process, self.gauge)

    @property
    def incident(self) -> Incident | None:
        return self.gauge if isinstance(self.gauge, Incident) else None

    @property
    def kind(self) -> Kind:
        return self.incident.kind if self.incident else Kind.LEAK

    @property
    def label(self) -> str:
        return joined(self.operation, self.path, self.way)

    def __str__(self) -> str:
        if self.incident:
            return f"{self.label}: {self.incident.words}, in a run of {counted(self.ops, self.unit)}"
        growing = f"{self.process} {self.gauge}"
        if self.per_second is None:
            return f"{self.label}: {growing} {_rate(self.per_op)} per operation, over {self.ops} operations"
        text = f"{growing} {_rate(self.per_second)} a second"
        if self.ops:
            text += f", or {_rate(self.per_op)} a {self.unit} over {self.ops} {self.unit}s"
        return text


def _rate(rate: float) -> str:
    return f"{rate:+.4g}" if abs(rate) < 1000 else f"{rate:+.0f}"


class Label(NamedTuple):
    """What a trial did. Each of its findings carries a copy."""

    operation: str
    path: str | None = None
    way: str = ""
    unit: str = "operation"
    locations: Sequence[ConfPlace] = ()
    replay: str = ""

    def __str__(self) -> str:
        return joined(self.operation, self.path, self.way)

    def growth(
        self, key: Key, amount: float, ops: int, evidence: Sequence[str], contents: Sequence[str] = ()
    ) -> Finding:
        """The finding for a gauge that rose by `amount` in `ops` operations."""
        per_op = round(amount / ops, 6)
        finding = Finding(self.operation, key.process, key.gauge, per_op, list(evidence), ops, self.path, self.way)
        return replace(finding, unit=self.unit, locations=self.locations, contents=contents, replay=self.replay)

    def occurrence(self, seen: Occurrence, ops: int) -> Finding:
        """The finding for an incident in a run of `ops` operations."""
        return self.growth(Key(seen.process, seen.incident), seen.times, max(ops, 1), seen.evidence)
