"""A doubt: a reason why something that found no bug still proves nothing."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple


class DoubtKind(Enum):
    REFUSED = auto()
    """Most requests got a status that was not meant."""
    UNEXERCISED = auto()
    """A request that we made up was refused. That is harmless if other requests reached the code."""
    MISSED = auto()
    """What the operation is meant to bring about did not happen."""
    SCRIPT_ERROR = auto()
    """Lua or another script failed, so the code after the error never ran."""
    STARTUP_ERROR = auto()
    """The same, as a worker started or in a timer that no request set."""
    WRITE_REFUSED = auto()
    """The confinement made a write fail, so the code after it may not have run."""
    UNREAD = auto()
    """A gauge could not be read, and a leak could hide in it."""
    CUT_SHORT = auto()
    """An incident or a failed operation ended the measuring early."""
    SKIPPED = auto()
    """The suite itself says that this block is not to be run here."""
    UNSUPPORTED = auto()
    """The block needs a module, a service or a feature that is not here."""
    REJECTED = auto()
    """nginx would not start with the block's conf."""
    LIMIT = auto()
    """A limit of ours on time, memory or operations was reached."""
    BROKEN = auto()
    """A Perl error, a full disk or a bug of ours."""
    INTERRUPTED = auto()
    """The user stopped the run."""

    @property
    def spoils_a_suite(self) -> bool:
        """Whether one such block leaves its whole suite with no verdict.

        These do not strike at random: a block that leaks takes the longest, so a timeout cuts it off first.
        """
        return self in (DoubtKind.CUT_SHORT, DoubtKind.LIMIT, DoubtKind.BROKEN, DoubtKind.INTERRUPTED)


class Doubt(NamedTuple):
    kind: DoubtKind
    text: str
    """The cause and, where there is one, the cure."""
    quote: str = ""
    """What the server itself said, which may repeat a user's secret."""
    brief: str = ""
    """For UNEXERCISED: the cause alone, which is all that a report says if the doubt is excused."""

    def __str__(self) -> str:
        if self.quote:
            return f"{self.text}; nginx logged: {self.quote}"
        return self.text
