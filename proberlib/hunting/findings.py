"""A finding: one gauge that kept growing in one trial, or one incident."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from proberlib.probe.evidence import Leftover, in_words
from proberlib.text import format_duration

Kind = Literal["leak", "crash", "hang"]

INCIDENTS = {
    "crashes": "a worker crashed",
    "hangs": "a worker hung",
    "exhaustion": "a worker ran out of descriptors, slots or memory",
    "retiring_workers": "an old worker failed to exit",
    "open_sockets": "sockets were left open",
    "unanswered": "a request got no answer",
    "locks": "a zone's lock was left held",
    "undefined_behavior": "UBSan reported undefined behavior",
}
_KINDS: dict[str, Kind] = {"crashes": "crash", "undefined_behavior": "crash", "hangs": "hang", "unanswered": "hang"}


def label(*parts: str | None) -> str:
    """How reports name a trial: its operation, its path and its way."""
    return " ".join(filter(None, parts))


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


@dataclass(frozen=True)
class Finding:
    operation: str
    process: str
    gauge: str
    """A gauge's name, or one of INCIDENTS."""
    per_op: float
    facts: Sequence[Leftover | str]
    """What was left behind or, for an incident, what was seen or logged."""
    ops: int
    """The operations over which `per_op` and the evidence were taken."""
    path: str | None = None
    way: str = ""
    unit: str = "operation"
    """What one operation is, such as "request"."""
    places: Sequence[ConfPlace] = ()
    """Those that the operation's requests passed."""
    per_second: float | None = None
    """Only a watch gives this and the next two."""
    limit: int | None = None
    seconds_to_limit: float | None = None

    @property
    def kind(self) -> Kind:
        return _KINDS.get(self.gauge, "leak")

    @property
    def label(self) -> str:
        return label(self.operation, self.path, self.way)

    @property
    def evidence(self) -> list[str]:
        if self.seconds_to_limit is None:
            return in_words(self.facts)
        return [
            *in_words(self.facts),
            f"at this rate it reaches its limit of {self.limit} in {format_duration(self.seconds_to_limit)}",
        ]

    def __str__(self) -> str:
        if self.gauge in INCIDENTS and self.operation == "watch":
            return INCIDENTS[self.gauge]
        if self.gauge in INCIDENTS:
            return f"{self.label}: {INCIDENTS[self.gauge]}, in a run of {self.ops} operation{'s' * (self.ops != 1)}"
        if self.per_second is not None:
            by_traffic = f", or {_rate(self.per_op)} a {self.unit} over {self.ops} {self.unit}s" * bool(self.ops)
            return f"{self.process} {self.gauge} {_rate(self.per_second)} a second{by_traffic}"
        return (
            f"{self.label}: {self.process} {self.gauge} {_rate(self.per_op)} per operation, over {self.ops} operations"
        )


def _rate(rate: float) -> str:
    return f"{rate:+.4g}" if abs(rate) < 1000 else f"{rate:+.0f}"
