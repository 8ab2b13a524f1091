"""The ways in which `hunt --op upstream` has the fake upstream misbehave. They suit any protocol and any reply."""

from __future__ import annotations

from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

from proberlib.upstream.script import Fault, Script

REFUSED, CLOSED, IDLE_CLOSED, CLIENT_LEAVES = "refused", "closed", "idle-closed", "client-leaves"
STALLS = ("stall", "stall-in-body")

_GARBAGE = b"\xff\x00\x7f garbage \x80\r\n" * 4 + b"\r\n"
# Longer than the buffer that nginx reads a head into.
_ENDLESS_LINE = b"x" * (33 << 10)


class Variant(NamedTuple):
    """One form of a misbehaviour. `played_on` replaces a trigger of `*` with the name of a command."""

    fault: Fault
    chunked: bool = False

    def played_on(self, script: Script, trigger: str, among: range) -> Script:
        faults = [replace(self.fault, on=trigger, among=among)]
        return replace(script, faults=faults, chunked=script.chunked or self.chunked, idle_ms=0)


def _variant(action: str, on: str = "*", *, chunked: bool = False, **parameters: Any) -> Variant:
    return Variant(Fault(on, None, action, **parameters), chunked)


def _cut_in_body(*endings: str) -> list[Variant]:
    forms = product((False, True), endings)
    return [_variant("truncate", after="half-body", then=ending, chunked=chunked) for chunked, ending in forms]


MISBEHAVIOURS = {
    # A script has no such action. The service plays it by no longer listening.
    REFUSED: [_variant("refuse", "connect")],
    "reset": [_variant("rst"), _variant("rst", "connect")],
    CLOSED: [_variant("accept_close")],
    "stall": [_variant("stall")],
    "stall-in-body": _cut_in_body("stall"),
    "cut-in-head": [_variant("truncate", after="half-head", then=ending) for ending in ("close", "reset")],
    "cut-in-body": _cut_in_body("close", "reset"),
    "length-too-long": [_variant("lie_bytes", delta=delta, then="close") for delta in (100, 2**31)],
    "length-too-short": [_variant("lie_bytes", delta=-1, then="close")],
    "garbage": [
        _variant("raw", data=_GARBAGE, then="close"),
        _variant("truncate", after="half-head", data=_GARBAGE, then="close"),
        _variant("truncate", after="half-head", data=_ENDLESS_LINE, then="close"),
    ],
    "drip": [_variant("drip", pieces=3, ms=1), _variant("drip", pieces=7, ms=1, chunked=True)],
    IDLE_CLOSED: [_variant("close_after", "idle"), _variant("rst", "idle")],
    CLIENT_LEAVES: [_variant("stall"), _variant("truncate", after="half-body", then="stall")],
}
