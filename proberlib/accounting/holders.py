"""The things that can hold a block, and the number that stands for each in a table of owners."""

from __future__ import annotations

from typing import NamedTuple

from proberlib.accounting.blocks import BlockState
from proberlib.accounting.parts import PartKind


class Holder(NamedTuple):
    kind: PartKind
    name: str
    """For the kind HEAP, this is what follows "held by". For any other, it names the blocks themselves."""


CYCLE_POOL = Holder(PartKind.POOL, "the cycle pool")
SLOTS = Holder(PartKind.POOL, "connection slots and their events")
CONNECTION_POOLS = Holder(PartKind.POOL, "the pools of open connections")
REQUEST_POOLS = Holder(PartKind.POOL, "the pools of requests in progress")
UNTRACED = Holder(PartKind.OTHER, "live blocks whose holders were not traced")
_FURTHER = Holder(PartKind.HEAP, "further variables")
_MOST = 65_000


class HolderNumbers:
    def __init__(self) -> None:
        self._numbers: dict[Holder, int] = {}

    def of(self, holder: Holder) -> int:
        if holder not in self._numbers and len(self._numbers) >= _MOST:
            holder = _FURTHER
        return self._numbers.setdefault(holder, len(BlockState) + len(self._numbers))

    def held_by(self, name: str) -> int:
        return self.of(Holder(PartKind.HEAP, name))

    def by_number(self) -> dict[int, Holder]:
        return {number: holder for holder, number in self._numbers.items()}
