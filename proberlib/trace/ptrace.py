"""The kernel's ptrace interface. Every call about a thread must come from the thread that seized it."""

from __future__ import annotations

import ctypes
import errno
import os
import signal
import struct
import subprocess
import sys
from contextlib import suppress
from enum import IntEnum
from functools import cache

from proberlib.probe import procfs, symbols
from proberlib.probe.sections import denial
from proberlib.trace import x86_64 as cpu
from proberlib.trace.stack import Untraceable

# PyDLL keeps the interpreter's lock. These calls never block, and winning the lock back costs more than they do.
_libc = ctypes.PyDLL(None, use_errno=True)
_libc.ptrace.argtypes = (ctypes.c_long, ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p)
_libc.ptrace.restype = ctypes.c_long

# __WALL and __WNOTHREAD: threads too, but never the children of this program's other threads.
_WAIT_FLAGS = 0x40000000 | 0x20000000
# Mark system-call stops; report forks, vforks, clones, execs and exits; kill the tracee if the tracer dies.
_OPTIONS = 0x01 | 0x02 | 0x04 | 0x08 | 0x10 | 0x40 | 0x100000
SYSTEM_CALL_STOP = signal.SIGTRAP | 0x80
# NT_PRSTATUS, the set of registers that holds the general ones.
GENERAL_REGISTERS = 1
_SECCOMP = "a seccomp filter forbids ptrace; allow that call, in Docker with --cap-add SYS_PTRACE"
_TRY_PTRACE = "import ctypes, resource as r; r.setrlimit(r.RLIMIT_CORE, (0, 0)); ctypes.CDLL(None).ptrace(7, 0, 0, 0)"


class Action(IntEnum):
    CONTINUE = 7
    STEP = 9
    DETACH = 17
    CONTINUE_TO_SYSTEM_CALL = 24
    GET_EVENT_MESSAGE = 0x4201
    GET_SIGNAL_INFO = 0x4202
    GET_REGISTERS = 0x4204
    SET_REGISTERS = 0x4205
    SEIZE = 0x4206
    INTERRUPT = 0x4207
    LISTEN = 0x4208


class Event(IntEnum):
    FORK = 1
    VFORK = 2
    CLONE = 3
    EXEC = 4
    EXIT = 6


def call(action: Action, tid: int, data: int = 0, address: int = 0) -> None:
    """Raises ProcessLookupError for a thread that was killed meanwhile."""
    if _libc.ptrace(action, tid, address, data) == -1:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))


def wait(tid: int = -1) -> tuple[int, int]:
    return os.waitpid(tid, _WAIT_FLAGS)


def event_message(tid: int) -> int:
    message = ctypes.c_ulong()
    call(Action.GET_EVENT_MESSAGE, tid, ctypes.addressof(message))
    return message.value


def signal_address(tid: int) -> int | None:
    """The address whose use raised the signal at which the thread stopped. None if a process sent the signal."""
    info = ctypes.create_string_buffer(128)
    call(Action.GET_SIGNAL_INFO, tid, ctypes.addressof(info))
    _, _, code, address = struct.unpack_from("iiiQ", info)
    # 0x80 is SI_KERNEL, which comes with no address, as for a pointer that is not canonical.
    return int(address) if 0 < code < 0x80 else None


def seize(tid: int) -> None:
    try:
        call(Action.SEIZE, tid, _OPTIONS)
    except ProcessLookupError:
        raise
    except OSError as error:
        if not procfs.is_alive(tid):
            raise ProcessLookupError(errno.ESRCH, "exited") from None
        raise Untraceable(_why_refused(tid, error)) from None


def has_signal(tid: int, mask: str, signum: int) -> bool:
    """Whether a mask in the thread's status, such as SigPnd (pending) or SigCgt (caught), holds the signal."""
    return bool(int(procfs.status_field(tid, mask), 16) & (1 << (signum - 1)))


def _why_refused(tid: int, error: OSError) -> str:
    if tracer := int(procfs.status_field(tid, "TracerPid")):
        name = procfs.status_field(tracer, "Name")
        return f"a debugger ({name}, pid {tracer}) is already attached to nginx; detach it"
    try:
        os.close(os.open(f"/proc/{tid}/mem", os.O_RDONLY))
    except PermissionError:
        return denial(tid)
    # Opening a process's memory needs the same right as tracing it, so only the call itself is barred.
    return _SECCOMP if _has_seccomp() else f"the kernel refuses ptrace: {error.strerror}"


def _has_seccomp() -> bool:
    return procfs.status_field(os.getpid(), "Seccomp") not in ("", "0")


@cache
def _is_fatal_to_try() -> bool:
    """systemd's filters kill the caller instead of returning an error, so a throwaway process goes first."""
    return _has_seccomp() and subprocess.run([sys.executable, "-ISc", _TRY_PTRACE], check=False).returncode < 0


def check_process(pid: int) -> None:
    """Raise Untraceable if we can tell, without attaching, that the process cannot be traced."""
    if (machine := os.uname().machine) != cpu.MACHINE:
        raise Untraceable(f"the tracer knows only x86-64, and this machine is {machine}")
    if _is_fatal_to_try():
        raise Untraceable(_SECCOMP)
    with suppress(PermissionError, FileNotFoundError, procfs.Gone):
        executable = os.readlink(f"/proc/{pid}/exe")
        if executable.endswith(("-amd64-linux", "/valgrind")):
            raise Untraceable("nginx runs under valgrind, which never executes its code in place")
        if not (os.path.isfile(executable) and symbols.exported(executable, ("ngx_cycle",))):
            raise Untraceable(f"{executable} is not an nginx that exports its symbols, or was replaced on disk")
        if cpu.has_shadow_stack(pid):
            raise Untraceable("nginx runs with a shadow stack, which forbids the tracer's changes to return addresses")
