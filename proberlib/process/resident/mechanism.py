"""What the supervisor asks of a way to bound memory."""

from __future__ import annotations


class Mechanism:
    """As it stands, no bound at all. Each real mechanism is a subclass with just the state that it needs."""

    interval = float("inf")
    """Seconds until `exceeded` should be asked again."""
    measures_peak = True

    def __init__(self, note: str | None = None) -> None:
        self.note = note
        self.warnings: list[str] = []

    def describe(self) -> dict[str, object]:
        return {"note": self.note}

    def confine(self) -> None:
        """Called in each job between fork and exec."""

    def exceeded(self, keepers: set[int]) -> bool:
        return False

    def report(self) -> dict[str, object] | None:
        """The fields of a MemoryReport."""
        return None

    def release(self) -> None:
        """Called once, on every path."""
