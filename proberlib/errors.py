"""The exceptions that users see. Commands print their message and no traceback."""


class ProberError(Exception):
    """The work could not be done, so there is no verdict."""


class UsageError(ProberError, ValueError):
    """An argument, a setting or a file that the user wrote is wrong."""


class CheckFailed(AssertionError):
    """A check ran and its assertion does not hold."""


class GaugeUnavailable(CheckFailed):
    """A check needed a gauge that could not be read, and must not pass without it."""
