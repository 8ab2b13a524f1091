"""What a rule file says. These are plain classes, since importing dataclasses would slow every run."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from proberlib.traffic.pacing import WritePace
from proberlib.traffic.reading import FULL_SPEED

if TYPE_CHECKING:
    from regex import Pattern


class Expectation(NamedTuple):
    """One assertion on a response. `subject` is as written, such as `body~`."""

    subject: str
    value: int | bytes | Pattern[bytes]
    text: bytes
    wanted: bool = True


class Comparison(NamedTuple):
    path: str
    operator: str
    value: str


class LogCheck(NamedTuple):
    pattern: Pattern[bytes]
    text: bytes
    wanted: bool


class Invariant(NamedTuple):
    form: str
    path: str
    last: Comparison | None


class Fanout(NamedTuple):
    legs: int
    min_workers: int


class Quiesce(NamedTuple):
    path: str
    ms: int


class Scope:
    def __init__(self, name: str, line: int) -> None:
        self.name = name
        self.line = line
        self.lines: dict[str, list[int]] = {}
        """Where each of its directives stands."""


class Exchange(Scope):
    """One request and its response: a block, which has a name, or all of a case without blocks."""

    def __init__(self, name: str, line: int) -> None:
        super().__init__(name, line)
        # Repeats are written out only when the case runs, so loading costs no more than the file's size.
        self.parts: list[tuple[bytes, int]] = []
        self.length = 0
        self.paces: list[WritePace] = []
        self.shutdown: int | None = None
        self.abort_at: int | None = None
        self.hold_ms: int | None = None
        self.idle_ms: int | None = None
        self.close_within_ms: int | None = None
        self.rcvbuf: int | None = None
        self.read_pace = FULL_SPEED
        self.expectations: list[Expectation] = []

    def append(self, text: bytes, times: int = 1) -> None:
        self.parts.append((text, times))
        self.length += len(text) * times

    def request(self) -> bytes:
        return b"".join(text * times for text, times in self.parts)


class Case(Scope):
    def __init__(self, name: str, line: int) -> None:
        super().__init__(name, line)
        self.exchanges = [Exchange("", line)]
        self.source: str | None = None
        self.fault: str | None = None
        self.xfail: str | None = None
        self.open_conns = 0
        self.concurrent = 0
        self.fanout: Fanout | None = None
        self.quiesce: Quiesce | None = None
        self.probes: list[Comparison] = []
        self.deltas: list[Comparison] = []
        self.baselines: list[Comparison] = []
        self.invariants: list[Invariant] = []
        self.log_checks: list[LogCheck] = []
        self.hint: str | None = None
        """A likely slip that is also valid, shown if the case fails."""

    @property
    def has_blocks(self) -> bool:
        return bool(self.exchanges[0].name)

    @property
    def pid_may_change(self) -> bool:
        return "pid_may_change" in self.lines
