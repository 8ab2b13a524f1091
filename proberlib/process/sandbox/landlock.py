"""Landlock, whose rights came in steps. The kernel's ABI number says which it has."""

from __future__ import annotations

import os
import struct

from proberlib.process.sandbox.libc import call
from proberlib.process.sandbox.plan import HARMLESS_DEVICES, Plan

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

TRUNCATION_ABI, SIGNALS_ABI, UNIX_SOCKETS_ABI = 3, 6, 9

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_FOR_ABI, _PATH_BENEATH = 1, 1
_WRITE_FILE, _CONNECT_UNIX = 1 << 1, 1 << 16
# Bits 4 to 12 are for removing and making each kind of file.
_MAKE_AND_REMOVE, _MOVE, _TRUNCATE, _CONTROL_DEVICE = 0x1FF0, 1 << 13, 1 << 14, 1 << 15
_WRITES_BY_ABI = {1: _WRITE_FILE | _MAKE_AND_REMOVE, 2: _MOVE, TRUNCATION_ABI: _TRUNCATE, 5: _CONTROL_DEVICE}
_SCOPE_SIGNALS = 2


def abi() -> int:
    """0 if there is no Landlock."""
    try:
        return call("syscall", _CREATE_RULESET, None, 0, _ASK_FOR_ABI)
    except OSError:
        return 0


def restrict(plan: Plan, layered: Sequence[bytes]) -> None:
    """Any ruleset also forbids mounts, and access to other processes by ptrace or /proc/PID/root."""
    writes = sum(rights for since, rights in _WRITES_BY_ABI.items() if plan.landlock_abi >= since)
    handled = writes
    if plan.is_sealed and plan.landlock_abi >= UNIX_SOCKETS_ABI:
        handled |= _CONNECT_UNIX
    scopes = _SCOPE_SIGNALS if plan.landlock_abi >= SIGNALS_ABI else 0
    request = struct.pack("3Q", handled, 0, scopes)
    ruleset = call("syscall", _CREATE_RULESET, request, len(request), 0, name="landlock_create_ruleset")
    for folder in plan.own:
        _allow(ruleset, folder, handled)
    for folder in (*plan.opened, *layered):
        _allow(ruleset, folder, writes)
    for device in filter(os.path.exists, HARMLESS_DEVICES):
        _allow(ruleset, device, writes & (_WRITE_FILE | _CONTROL_DEVICE))
    call("syscall", _RESTRICT_SELF, ruleset, 0, name="landlock_restrict_self")


def _allow(ruleset: int, path: bytes, rights: int) -> None:
    descriptor = os.open(path, os.O_PATH)
    call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0, name="landlock")
    os.close(descriptor)
