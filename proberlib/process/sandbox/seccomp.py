"""A filter for the system calls that neither the mounts nor this kernel's Landlock can judge."""

from __future__ import annotations

import errno
import os
import struct

from proberlib.process.light import socket
from proberlib.process.sandbox import landlock, referee
from proberlib.process.sandbox.libc import address_of, call
from proberlib.process.sandbox.plan import Plan
from proberlib.process.sandbox.refusals import WRITE_CALLS
from proberlib.process.sandbox.system_calls import ARCHITECTURE, NUMBERS

ALLOW, ASK_REFEREE, FAIL = 0x7FFF0000, 0x7FC00000, 0x50000
_SET_FILTER, _NEW_LISTENER = 1, 8
# Some kernels would otherwise slow the command down, with a defence that is meant for hostile code.
_ALLOW_SPECULATION = 4
_LOAD, _AND, _IF_EQUAL, _RETURN = 0x20, 0x54, 0x15, 0x06
_NUMBER_AT, _ARCHITECTURE_AT, _ARGUMENTS_AT = 0, 4, 16
# A network namespace does not hold every other family: vsock, for one, leads to the hypervisor.
_FAMILIES = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK)
# FS_IOC_SETFLAGS and FS_IOC_FSSETXATTR, which `chattr` uses.
_SET_FILE_FLAGS = (0x40086602, 0x401C5820)
_FLAGS_OF_OPEN = {"open": 1, "openat": 2}
_IPC_CALLS = (
    *("semget", "semop", "semtimedop", "semctl"),
    *("msgget", "msgsnd", "msgrcv", "msgctl", "mq_open", "mq_unlink"),
)


def rules_for(plan: Plan) -> dict[str, bytes]:
    """For each call that is not simply allowed, the code that decides."""
    allow, ask, missing = returning(ALLOW), returning(ASK_REFEREE), returning(FAIL | errno.ENOSYS)
    rules = dict.fromkeys(refereed_calls(plan), ask)
    if rules:
        # These would get past the referee. Programs take them for missing, and use the older calls.
        rules |= dict.fromkeys(["io_uring_setup", "pidfd_send_signal"], missing)
    if "sendto" in rules:
        # Without an address, it is the `send` of a socket that is connected already.
        rules["sendto"] = _by_argument(5, (0,), ALLOW) + ask
    if plan.is_sealed:
        rules["socket"] = _by_argument(0, _FAMILIES, ALLOW) + returning(FAIL | errno.EAFNOSUPPORT)
    if not plan.uses_mounts:
        rules["ioctl"] = _by_argument(1, _SET_FILE_FLAGS, FAIL | errno.EACCES) + allow
        # There is no IPC namespace either, so the machine's semaphores and queues would be in reach.
        rules |= dict.fromkeys(_IPC_CALLS, missing)

    can_truncate = not plan.uses_mounts and plan.landlock_abi < landlock.TRUNCATION_ABI
    for name, flags in _FLAGS_OF_OPEN.items():
        if name in rules:
            # A file that is only read is of no interest to the referee.
            rules[name] = _by_argument(flags, (os.O_RDONLY,), ALLOW, mask=os.O_ACCMODE | os.O_CREAT) + ask
        if can_truncate:
            # Linux truncates a file that is opened with O_TRUNC, even if only for reading.
            truncating = _by_argument(flags, (os.O_TRUNC,), FAIL | errno.EACCES, mask=os.O_TRUNC | os.O_ACCMODE)
            rules[name] = truncating + rules.get(name, allow)
    if can_truncate:
        rules["openat2"] = missing
    return rules


def refereed_calls(plan: Plan) -> list[str]:
    calls: list[str] = []
    if not plan.uses_seccomp:
        return calls
    if plan.landlock_abi < landlock.SIGNALS_ABI:
        calls += referee.SIGNAL_CALLS
    if plan.is_sealed and (plan.addresses is not None or plan.landlock_abi < landlock.UNIX_SOCKETS_ABI):
        calls += referee.SOCKET_CALLS
    if not plan.uses_mounts:
        calls += [*referee.FILE_CALLS, *referee.SEGMENT_CALLS]
    if plan.refusals:
        calls += WRITE_CALLS
    return calls


def install(rules: dict[str, bytes], *, with_listener: bool) -> int:
    """For this thread and all that it starts. Return the descriptor on which the referee is asked, if wanted."""
    if ARCHITECTURE is None:
        raise OSError(errno.ENOSYS, f"the system calls of {os.uname().machine} are not known")
    # A program for another architecture has other numbers, so none of its calls can be allowed.
    code = _instruction(_LOAD, _ARCHITECTURE_AT) + _instruction(_IF_EQUAL, ARCHITECTURE, skip_if=1)
    code += returning(FAIL | errno.ENOSYS) + _instruction(_LOAD, _NUMBER_AT)
    for name, rule in rules.items():
        if name in NUMBERS:
            code += _instruction(_IF_EQUAL, NUMBERS[name], skip_unless=len(rule) // 8) + rule
    code += returning(ALLOW)
    flags = _ALLOW_SPECULATION
    if with_listener:
        flags |= _NEW_LISTENER
    program = struct.pack("HP", len(code) // 8, address_of(code))
    return call("syscall", NUMBERS["seccomp"], _SET_FILTER, flags, program, name="seccomp")


def returning(action: int) -> bytes:
    return _instruction(_RETURN, action)


def _by_argument(index: int, values: tuple[int, ...], action: int, *, mask: int = 0xFFFFFFFF) -> bytes:
    """Takes the action if the argument has one of these values, and otherwise goes on with the code that follows."""
    code = _instruction(_LOAD, _ARGUMENTS_AT + 8 * index) + _instruction(_AND, mask)
    for value in values:
        code += _instruction(_IF_EQUAL, value, skip_unless=1) + returning(action)
    return code


def _instruction(operation: int, operand: int, *, skip_if: int = 0, skip_unless: int = 0) -> bytes:
    return struct.pack("HBBI", operation, skip_if, skip_unless, operand)
