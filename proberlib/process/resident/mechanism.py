"""What the supervisor asks of a way to bound memory."""

from __future__ import annotations


class Mechanism:
    """This base class sets no bound. Each real mechanism is a subclass with just the state that it needs."""

    interval = float("inf")
    """Seconds until `exceeded` should be asked again."""
    measures_peak = True

    def __init__(self, note: str | None = None) -> None:
        self.note = note
        self.cure: str | None = None
        """How to get a cgroup, if this mechanism stands in for one."""
        self.warnings: list[str] = []

    def describe(self) -> dict[str, object]:
        return {"note": self.note, "cure": self.cure}

    def limit_this_process(self) -> None:
        """Called in each job between fork and exec."""

    def exceeded(self, keepers: set[int]) -> bool:
        return False

    def report(self) -> dict[str, object] | None:
        """The fields of a MemoryReport."""
        return None

    def release(self) -> None:
        """Called once, on every path."""
