"""What a rule file says, and how a case went. Plain classes, since importing dataclasses would slow every run."""

from __future__ import annotations

from collections.abc import Iterable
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


class RuleExchange(Scope):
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
        self.exchanges = [RuleExchange("", line)]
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
        """A note about something that is valid but probably a mistake. It is shown if the case fails."""

    @property
    def has_blocks(self) -> bool:
        return bool(self.exchanges[0].name)

    @property
    def pid_may_change(self) -> bool:
        return "pid_may_change" in self.lines


class CaseResult:
    def __init__(self, *, verbose: bool = False) -> None:
        self.failed = False
        self.diagnostics: list[str] = []
        self.evidence: list[str] = []
        """What a leak left behind. It may differ from run to run, so it stays out of the TAP."""
        self._verbose = verbose

    def fail(self, *diagnostics: str) -> None:
        self.fail_each(diagnostics)

    def fail_each(self, diagnostics: Iterable[str], prefix: str = "") -> None:
        for diagnostic in diagnostics:
            self.failed = True
            self.diagnostics.append(prefix + diagnostic)

    def remark(self, text: str) -> None:
        if self._verbose:
            self.diagnostics.append(text)
