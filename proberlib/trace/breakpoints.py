"""The breakpoints in one process's memory, and how a thread gets past one."""

from __future__ import annotations

import os
import re
import struct
from functools import lru_cache

from elftools.elf.elffile import ELFFile

from proberlib.probe import symbols
from proberlib.probe.memory import PAGE_SIZE, Memory
from proberlib.trace.objects import Object, Objects

_TRAP = b"\xcc"
_JUMP = b"\xe9"
_LONGEST_COPY = 16
# What functions begin with. First, whole instructions: endbr64, push, and mov of a constant.
_WITHOUT_OPERAND = re.compile(rb"\xf3\x0f\x1e\xfa|\x41?[\x50-\x57]|\x41?[\xb8-\xbf]....", re.DOTALL)
# Then the opcodes of arithmetic, test, mov and lea, which a ModRM byte follows, and the size of any constant after it.
_WITH_OPERAND = re.compile(rb"[\x40-\x4f]?([\x01\x03\x29\x2b\x31\x33\x39\x3b\x63\x80\x81\x83-\x85\x89\x8b\x8d])")
_CONSTANT_SIZE = {b"\x80": 1, b"\x81": 4, b"\x83": 1}


def moved(code: bytes, distance: int) -> bytes | None:
    """The first instruction of `code`, changed to do the same `distance` bytes further on. None for an unknown one."""
    if match := _WITHOUT_OPERAND.match(code):
        return match[0]
    if not (match := _WITH_OPERAND.match(code)):
        return None
    at, constant = match.end() + 1, _CONSTANT_SIZE.get(match[1], 0)
    mode, base = code[at - 1] >> 6, code[at - 1] & 7
    if (mode, base) == (0, 5):
        # The operand's address is relative to the instruction.
        relative = struct.unpack_from("i", code, at)[0] - distance
        return code[:at] + struct.pack("i", relative) + code[at + 4 : at + 4 + constant]
    has_index = mode != 3 and base == 4
    displacement = 4 if mode == 0 and has_index and code[at] & 7 == 5 else (0, 1, 4, 0)[mode]
    return code[: at + has_index + displacement + constant]


@lru_cache(maxsize=32)
def _layout(path: str, _: object) -> tuple[int, range]:
    """The offsets of the entry point, and of the unused bytes between the end of the code and the end of its page."""
    with open(path, "rb") as file:
        elf = ELFFile(file)
        first = symbols.first_address(elf)
        end = max(s["p_vaddr"] + s["p_memsz"] for s in elf.iter_segments("PT_LOAD") if s["p_flags"] & 1) - first
        return elf["e_entry"] - first, range(end, end + -end % PAGE_SIZE)


class Breakpoints:
    """A thread goes on in a copy of the instruction that the trap replaced.

    So the trap stays in place for the other threads, and a hit costs one stop instead of two.
    """

    def __init__(self, pid: int, objects: Objects) -> None:
        self._file = os.open(f"/proc/{pid}/mem", os.O_RDWR)
        self._objects = objects
        self.originals: dict[int, bytes] = {}
        self.copies: dict[int, int] = {}
        """Where each displaced instruction can be run. One that is missing must be stepped over."""
        self._used: dict[Object, int] = {}
        nginx = objects.nginx
        self.return_trap = nginx.start + _layout(nginx.path, symbols.version(nginx.path))[0]
        """Calls whose result is wanted return here. It is the program's entry point, which never runs again."""

    def close(self) -> None:
        os.close(self._file)

    def write(self, address: int, data: bytes) -> None:
        if os.pwrite(self._file, data, address) != len(data):
            raise ProcessLookupError

    def plant(self, address: int, memory: Memory) -> None:
        code = memory.read(address, _LONGEST_COPY)
        if address != self.return_trap and (holder := self._objects.at(address)):
            self._copy(address, code, holder)
        self.originals[address] = code[:1]
        self.arm(address)

    def _copy(self, address: int, code: bytes, holder: Object) -> None:
        spare = _layout(holder.path, symbols.version(holder.path))[1][self._used.get(holder, 0) :]
        copy = holder.start + spare.start
        instruction = moved(code, copy - address)
        if instruction and len(spare) >= len(instruction) + 5:
            self.write(copy, instruction + _JUMP + struct.pack("i", address - copy - 5))
            self.copies[address] = copy
            self._used[holder] = self._used.get(holder, 0) + len(instruction) + 5

    def arm(self, address: int) -> None:
        self.write(address, _TRAP)

    def disarm(self, address: int) -> None:
        self.write(address, self.originals[address])
