"""All that the tracer knows of x86-64: registers, calling conventions, instructions and the numbers of system calls.

Only the files whose names begin like this one's, and memcheck's `pool_patch`, name a register or an opcode. Another
architecture needs its own of each.
One assumption reaches beyond it: a `tracee.Diversion` takes the return address to be in memory on entry to a function.
"""

from __future__ import annotations

import ctypes
import errno
import re
import struct
from operator import attrgetter
from typing import Any

import capstone
from capstone import x86

from proberlib.probe import procfs
from proberlib.probe.memory import Memory
from proberlib.trace.call_frames import FrameRow, FrameRule, SavedIn, SaveRule

MACHINE = "x86_64"
TRAP = b"\xcc"
LONGEST_INSTRUCTION = 16
_RETURN_ADDRESS_SIZE = 8

# Our names for the registers, in the order in which DWARF numbers them. The last stands for the return address.
_DWARF_ORDER = ("result", "rdx", "rcx", "rbx", "rsi", "rdi", "rbp", "sp", *(f"r{n}" for n in range(8, 16)), "pc")
DWARF_SP, DWARF_PC = _DWARF_ORDER.index("sp"), _DWARF_ORDER.index("pc")
# DWARF's rules on entry to a function: its frame begins just above the return address, which the call has pushed.
AT_ENTRY = FrameRow(
    FrameRule(DWARF_SP, _RETURN_ADDRESS_SIZE), {DWARF_PC: SaveRule(SavedIn.FRAME, -_RETURN_ADDRESS_SIZE)}
)
in_dwarf_order = attrgetter(*_DWARF_ORDER)
callee_saved = attrgetter("rbx", "rbp", "r12", "r13", "r14", "r15")
# The registers whose fields in `Registers` are not named as a disassembler names them.
RENAMED_REGISTERS = {"rax": "result", "rsp": "sp"}
_ARGUMENTS = ("rdi", "rsi", "rdx", "rcx", "r8", "r9")
_SYSTEM_CALL_ARGUMENTS = ("rdi", "rsi", "rdx", "r10", "r8", "r9")

_NUMBERS = """
    read:0 write:1 open:2 stat:4 fstat:5 lstat:6 mmap:9 munmap:11 ioctl:16 pread:17 pwrite:18 readv:19 writev:20 pipe:22
    mremap:25 shmat:30 dup:32 dup2:33 sendfile:40 socket:41 connect:42 accept:43 sendto:44 recvfrom:45 sendmsg:46
    recvmsg:47 bind:49 listen:50 socketpair:53 fcntl:72 rename:82 mkdir:83 creat:85 epoll_create:213 getdents64:217
    mq_open:240 inotify_init:253 openat:257 mkdirat:258 fstatat:262 signalfd:282 timerfd_create:283 eventfd:284
    accept4:288 signalfd4:289 eventfd2:290 epoll_create1:291 dup3:292 pipe2:293 inotify_init1:294 preadv:295 pwritev:296
    perf_event_open:298 fanotify_init:300 open_by_handle_at:304 memfd_create:319 userfaultfd:323 statx:332
    io_uring_setup:425 pidfd_open:434 openat2:437 pidfd_getfd:438 memfd_secret:447
"""
_SYSTEM_CALLS = {int(number): name for name, number in re.findall(r"(\w+):(\d+)", _NUMBERS)}
# A system call's result from here up is a negated errno.
_FIRST_ERROR = 2**64 - 4095

_JUMP = b"\xe9"
_DEPEND_ON_THEIR_PLACE = (
    capstone.CS_GRP_JUMP,
    capstone.CS_GRP_CALL,
    capstone.CS_GRP_INT,
    capstone.CS_GRP_BRANCH_RELATIVE,
)
# glibc's __errno_location begins by loading errno's distance from the thread's base: mov DISTANCE(%rip), %rax.
_LOADS_ERRNO_DISTANCE = re.compile(rb"(?:\xf3\x0f\x1e\xfa)?\x48\x8b\x05(....)", re.DOTALL)


class Registers(ctypes.Structure):
    """The kernel's user_regs_struct. Other files use only `pc` (rip), `sp` (rsp), `result` (rax) and the methods."""

    _fields_ = tuple(
        (name, ctypes.c_uint64)
        for name in (
            *("r15", "r14", "r13", "r12", "rbp", "rbx", "r11", "r10", "r9", "r8", "result", "rcx", "rdx", "rsi", "rdi"),
            *("orig_rax", "pc", "cs", "eflags", "sp", "ss", "fs_base", "gs_base", "ds", "es", "fs", "gs"),
        )
    )

    def argument(self, index: int) -> int:
        """Valid on entry to a function. The first has index 0."""
        return int(getattr(self, _ARGUMENTS[index]))

    def return_slot(self) -> int:
        """On entry to a function, where its return address is kept."""
        return int(self.sp)

    def has_returned_through(self, slot: int) -> bool:
        return bool(self.sp == slot + _RETURN_ADDRESS_SIZE)

    def return_address(self, memory: Memory) -> int:
        return memory.word(self.return_slot())

    def return_at_once(self, memory: Memory, result: int) -> None:
        """On entry to a function, leave it without running it."""
        self.result = result
        self.pc = self.return_address(memory)
        self.sp += _RETURN_ADDRESS_SIZE

    def call_instead(self, function: int, argument: int) -> None:
        """On entry to a function, run another in its place."""
        self.pc, self.rdi = function, argument

    def trap_address(self) -> int:
        """Where the trap is, if the thread has just run one."""
        return int(self.pc) - len(TRAP)

    def errno_address(self, memory: Memory, errno_location: int) -> int | None:
        """This thread's errno, given the address of `__errno_location`. None if that is not glibc's."""
        match = _LOADS_ERRNO_DISTANCE.match(memory.read(errno_location, 16))
        if not match:
            return None
        distance = memory.word(errno_location + match.end() + struct.unpack("i", match[1])[0])
        return int(self.fs_base + distance) % 2**64

    def system_call(self) -> str | None:
        """The name of the call that the thread is entering or leaving, if we know it."""
        return _SYSTEM_CALLS.get(self.orig_rax)

    def successful_system_call(self) -> str | None:
        """The name of the call that the thread is leaving, unless that failed."""
        return self.system_call() if self.result < _FIRST_ERROR else None

    def system_call_argument(self, index: int) -> int:
        return int(getattr(self, _SYSTEM_CALL_ARGUMENTS[index]))

    def is_entering_system_call(self) -> bool:
        """The kernel presets the result to ENOSYS until the call has run."""
        return bool(self.result == -errno.ENOSYS % 2**64)

    def fail_system_call(self, error: int) -> None:
        """The kernel skips a call numbered -1, and leaves the result as it is. The C library then sets errno."""
        self.orig_rax = -1
        self.result = -error


def has_shadow_stack(pid: int) -> bool:
    return "shstk" in procfs.status_field(pid, "x86_Thread_features")


def detour(code: bytes, distance: int) -> bytes | None:
    """Code to put `distance` bytes after `code`, which runs its first instruction and jumps back to its second.

    None for a jump or a call, which cannot be run from another place.
    """
    instruction = _moved(code, distance)
    if instruction is None:
        return None
    return instruction + _JUMP + struct.pack("i", -distance - len(_JUMP) - 4)


def _moved(code: bytes, distance: int) -> bytes | None:
    instruction = next(decoder().disasm(code, 0, 1), None)
    if instruction is None or any(map(instruction.group, _DEPEND_ON_THEIR_PLACE)):
        return None
    moved = bytearray(instruction.bytes)
    for operand in instruction.operands:
        if operand.type == x86.X86_OP_MEM and operand.mem.base == x86.X86_REG_RIP:
            # The operand's address is relative to the instruction, so it must be corrected.
            struct.pack_into("i", moved, instruction.disp_offset, operand.mem.disp - distance)
    return bytes(moved)


def decoder() -> Any:
    """It tells the operands of each instruction too. Two threads cannot share one."""
    made = capstone.Cs(capstone.CS_ARCH_X86, capstone.CS_MODE_64)
    made.detail = True
    return made
