"""The exceptions that users see. Commands print their message and no traceback."""

from collections.abc import Iterable


class ProberError(Exception):
    """The work could not be done, so there is no verdict."""


class UsageError(ProberError, ValueError):
    """An argument, a setting or a file that the user wrote is wrong."""


class CheckFailed(AssertionError):
    """A check ran and its assertion does not hold. `evidence` names what was left behind, where that is known."""

    def __init__(self, summary: str, evidence: Iterable[str] = ()) -> None:
        self.summary = summary
        self.evidence = tuple(evidence)
        super().__init__("\n  ".join([summary, *self.evidence]))


class GaugeUnavailable(CheckFailed):
    """A check needed a gauge that could not be read, and must not pass without it."""
