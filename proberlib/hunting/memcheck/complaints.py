"""What a checker complains of, in the same terms for ASan and for valgrind."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple


class Act(Enum):
    READ = auto()
    WRITE = auto()
    FREE = auto()
    BRANCH_ON_UNWRITTEN = auto()
    FOLLOW_UNWRITTEN = auto()
    """An unwritten value was used as a pointer or an index."""
    PASS_UNWRITTEN = auto()
    """Unwritten bytes were given to a system call."""
    OTHER = auto()
    CRASH = auto()

    @property
    def uses_unwritten(self) -> bool:
        return self in (Act.BRANCH_ON_UNWRITTEN, Act.FOLLOW_UNWRITTEN, Act.PASS_UNWRITTEN)


class Spot(Enum):
    """Where the address lies, as seen from the nearest block or variable."""

    PAST = auto()
    BEFORE = auto()
    INSIDE = auto()
    FREED = auto()
    NOWHERE = auto()


class GivenFrame(NamedTuple):
    """One frame, as the checker gave it."""

    address: int
    path: str | None = None
    address_in_file: int | None = None
    function: str | None = None
    file: str | None = None
    line: int | None = None


@dataclass(frozen=True)
class Complaint:
    act: Act
    stack: Sequence[GivenFrame]
    size: int | None = None
    """The bytes that were read or written."""
    spot: Spot = Spot.NOWHERE
    block_size: int | None = None
    variable: str = ""
    """If the memory is no block: such as "the local variable `word`"."""
    allocated: Sequence[GivenFrame] = ()
    freed: Sequence[GivenFrame] = ()
    name: str = ""
    """Of the system call, of the signal or, for OTHER, of the checker's own kind of error."""
    address: int | None = None
    """The address whose use raised the signal."""
