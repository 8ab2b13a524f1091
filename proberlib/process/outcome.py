"""How a run ended and why, as one line and as outcomes.json."""

from __future__ import annotations

import json
import os
import signal as signals
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from proberlib.errors import ProberError
from proberlib.text import format_size, printable

Status = Literal["passed", "failed", "skipped", "timeout"]

_NAMED_ON_THE_LINE = 5


def signal_name(signum: int) -> str:
    try:
        return signals.Signals(signum).name
    except ValueError:
        return f"SIGRTMIN{signum - signals.SIGRTMIN:+}"


def measured(fields: dict[str, object]) -> dict[str, object]:
    """In the files that we write, a value that was not measured is absent."""
    return {key: value for key, value in fields.items() if value is not None}


@dataclass(frozen=True)
class Reaped:
    """A process that a sweep had to end, and the last signal that it was sent."""

    pid: int
    command: str
    signal: str
    phase: str

    def __str__(self) -> str:
        return f"{self.command} (pid {self.pid}, {self.signal})"


@dataclass(frozen=True)
class MemoryReport:
    """None stands for a figure that was not measured."""

    limit: int
    mechanism: str
    peak: int | None = None
    exceeded: bool | None = None
    oom_kill: int | None = None

    @property
    def out_of_memory(self) -> bool:
        return bool(self.exceeded or self.oom_kill)

    @property
    def neared_rlimit(self) -> bool:
        """A reason to look for ENOMEM, but no evidence of it."""
        return self.mechanism == "rlimit" and not self.exceeded and (self.peak or 0) > self.limit / 2

    def __str__(self) -> str:
        figures = f"limit {format_size(self.limit)} ({self.mechanism})"
        if self.peak is not None:
            figures = f"peak {format_size(self.peak)}, {figures}"
        if self.oom_kill:
            figures += f", oom_kill {self.oom_kill}"
        if self.exceeded:
            return f"out of memory: {figures}"
        if self.oom_kill:
            return f"out of memory at a limit outside this run: {figures}"
        return figures


@dataclass(frozen=True)
class Ending:
    """What the supervisor knows once a run is over."""

    timed_out: bool = False
    memory: MemoryReport | None = None
    reaped: Sequence[Reaped] = ()
    duration_s: float = 0.0
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class ProcessOutcome:
    name: str
    status: Status
    exit_code: int | None = None
    signal: str | None = None
    duration_s: float = 0.0
    memory: MemoryReport | None = None
    reaped: Sequence[Reaped] = ()
    log: str | None = None
    reason: str | None = None
    """Why it was skipped, or why it failed."""
    warnings: Sequence[str] = ()

    @classmethod
    def of(
        cls,
        name: str,
        returncode: int | None,
        ending: Ending,
        *,
        skipped: bool = False,
        reason: str | None = None,
        log: str | None = None,
    ) -> ProcessOutcome:
        """A `returncode` of None, for a command that never ran or never ended, is not a pass."""
        status: Status = "failed"
        if ending.timed_out:
            status = "timeout"
        elif skipped:
            status = "skipped"
        elif returncode == 0:
            status = "passed"
        exit_code, signal = returncode, None
        if returncode is not None and returncode < 0:
            exit_code, signal = None, signal_name(-returncode)
        elif ending.memory and ending.memory.out_of_memory:
            signal = "SIGKILL"
        return cls(
            name,
            status,
            exit_code,
            signal,
            ending.duration_s,
            ending.memory,
            ending.reaped,
            log,
            reason,
            ending.warnings,
        )

    @property
    def out_of_memory(self) -> bool:
        """It failed, and the kernel or the watchdog is known to have killed it for its memory."""
        return self.status == "failed" and self.memory is not None and self.memory.out_of_memory

    @property
    def failed(self) -> bool:
        return self.status in ("failed", "timeout")

    def causes(self) -> list[str]:
        """What is known of why it did not pass."""
        causes = []
        if self.reason:
            causes.append(self.reason)
        if self.exit_code:
            causes.append(f"exit code {self.exit_code}")
        if self.signal:
            causes.append(f"killed by {self.signal}")
        return causes

    def line(self) -> str:
        parts = [f"{self.name}: {self.status} after {self.duration_s:.2f} s", *self.causes()]
        if self.memory:
            parts.append(str(self.memory))
            if self.status == "failed" and self.memory.neared_rlimit:
                parts.append("RLIMIT_AS refuses allocations without telling us, so see the output")
        if self.reaped:
            named = ", ".join(map(str, self.reaped[:_NAMED_ON_THE_LINE]))
            if len(self.reaped) > _NAMED_ON_THE_LINE:
                named += f" and {len(self.reaped) - _NAMED_ON_THE_LINE} more"
            parts.append(f"reaped {named}")
        parts += (f"warning: {warning}" for warning in self.warnings)
        return printable("; ".join(parts))

    def document(self) -> dict[str, object]:
        return measured(
            {
                "name": self.name,
                "status": self.status,
                "exit_code": self.exit_code,
                "signal": self.signal,
                "duration_s": round(self.duration_s, 3),
                "memory": self.memory and measured(asdict(self.memory)),
                "reaped": [{"pid": r.pid, "command": r.command, "signal": r.signal} for r in self.reaped],
                "log": self.log,
                "reason": self.reason,
                "warnings": list(self.warnings) or None,
            }
        )


def summarize(outcomes: Sequence[ProcessOutcome]) -> dict[str, int]:
    """`out_of_memory` counts some of the `failed` a second time."""
    summary = dict.fromkeys(("passed", "failed", "skipped", "timeout", "out_of_memory"), 0)
    for outcome in outcomes:
        summary[outcome.status] += 1
        if outcome.out_of_memory:
            summary["out_of_memory"] += 1
    return summary


def write_outcomes(path: Path, outcomes: Sequence[ProcessOutcome]) -> None:
    """A reader sees the old file or the new one, never a part. Raises ProberError."""
    document = {"version": 1, "outcomes": [o.document() for o in outcomes], "summary": summarize(outcomes)}
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(json.dumps(document, indent=1) + "\n")
        draft.replace(path)
    except OSError as error:
        raise ProberError(f"cannot write {path}: {error.strerror}") from None
    finally:
        with suppress(OSError):
            draft.unlink()
