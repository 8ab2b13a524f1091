"""The bounds of one run."""

from __future__ import annotations

from dataclasses import dataclass

from proberlib.errors import UsageError
from proberlib.parsing import checked_size
from proberlib.settings import MECHANISMS, Settings


@dataclass(frozen=True)
class Limits:
    timeout: float | None = None
    """Seconds, for the whole run."""
    max_memory: int | None = None
    """Bytes, for all of the run's processes together."""
    mechanism: str = "auto"
    instrumented: bool = False
    """Sanitized or under valgrind, so RLIMIT_AS must not be used."""
    grace: float = 2.0
    """Seconds between a sweep's SIGTERM and its SIGKILL."""
    may_move: bool = False
    """The caller may be moved into a child of its cgroup while the run lasts, to make room for the run's."""
    measures_peak: bool = True
    """Without it the watchdog only enforces the limit, which takes far less of the processor."""

    def __post_init__(self) -> None:
        for name, seconds in (("timeout", self.timeout), ("grace", self.grace)):
            if seconds is not None and not (isinstance(seconds, int | float) and 0 < seconds < float("inf")):
                raise UsageError(f"the {name} must be a number of seconds above 0, not {seconds!r}")
        if self.max_memory is not None:
            checked_size(self.max_memory, self.max_memory)
        if self.mechanism not in MECHANISMS:
            raise UsageError(f"the memory mechanism must be one of {', '.join(MECHANISMS)}, not {self.mechanism!r}")

    @classmethod
    def of(cls, settings: Settings, *, may_move: bool = False) -> Limits:
        return cls(settings.timeout, settings.max_memory, settings.memory_mechanism, may_move=may_move)
