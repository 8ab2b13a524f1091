"""Which fault is due, and what it makes of the right reply. No I/O."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from proberlib.upstream.conversation import Command, Reply
from proberlib.upstream.protocols.redis import ENDLESS_SCAN
from proberlib.upstream.script import Fault

NO_COMMAND = Command("", [], Reply(b""))


class Delivery(NamedTuple):
    """What to send, how, and what to do then."""

    data: bytes = b""
    then: str | None = None
    """`stall`, or the journal's reason for closing, of which `reset` sends a RST."""
    piece_bytes: int = 0
    pause_ms: int = 0
    close_in_ms: int | None = None
    withheld: Delivery | None = None
    """What would complete the right reply after a stall."""


class FaultPlan:
    """Counts commands and connections over the whole run."""

    def __init__(self, faults: Iterable[Fault]) -> None:
        self._faults = {(fault.on, fault.nth): fault for fault in faults}
        self._triggers = {on for on, _ in self._faults}
        self._counts: Counter[str] = Counter()
        self.idle = self._faults.get(("idle", None))

    def due(self, *triggers: str) -> tuple[Fault, int] | None:
        """Count one more of each trigger, and return the fault that is due, with its trigger's count.

        A fault for exactly this count wins over one for every count. After that, the earlier trigger wins.
        """
        # Names that no fault mentions are not counted, or a client could fill the memory with them.
        watched = [on for on in triggers if on in self._triggers]
        for on in watched:
            self._counts[on] += 1
        exact = [(on, self._counts[on]) for on in watched]
        for on, nth in [*exact, *((on, None) for on in watched)]:
            if (fault := self._faults.get((on, nth))) and self._counts[on] in fault.among:
                return fault, self._counts[on]
        return None


def correct(command: Command) -> Delivery:
    return Delivery(command.reply.data, "quit" if command.is_last else None)


def spoiled(command: Command, fault: Fault) -> Delivery | None:
    """None if the fault has nothing to act on."""
    reply, right = command.reply, correct(command)
    then = "fault" if fault.then == "close" else fault.then
    match fault.action:
        case "rst":
            return Delivery(then="reset")
        case "accept_close":
            return Delivery(then="fault")
        case "stall":
            return Delivery(then="stall", withheld=right)
        case "close_after" if fault.on == "idle":
            return Delivery(then="idle")
        case "close_after":
            return Delivery(reply.data, close_in_ms=fault.ms)
        case "raw":
            return Delivery(fault.data, then or right.then)
        case "truncate" if reply.data and (kept := _kept_bytes(reply, fault.after)) is not None:
            rest = right._replace(data=reply.data[kept:])
            return Delivery(reply.data[:kept] + fault.data, then or "reset", withheld=rest)
        case "lie_bytes" if reply.with_length_off_by:
            return Delivery(reply.with_length_off_by(fault.delta), then or right.then)
        case "drip" if reply.data:
            piece_bytes = fault.piece_bytes or math.ceil(len(reply.data) / fault.pieces)
            return Delivery(reply.data, then or right.then, piece_bytes, fault.ms)
        case "cursor_never_zero" if command.name == "scan":
            return Delivery(ENDLESS_SCAN)
    return None


def _kept_bytes(reply: Reply, after: int | str) -> int | None:
    if isinstance(after, int):
        return after
    if after == "half-head":
        return (reply.body_start or len(reply.data)) // 2
    if reply.body_start < len(reply.data):
        return (reply.body_start + len(reply.data)) // 2
    return None
