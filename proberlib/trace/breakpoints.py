"""The breakpoints in one process's memory, and how a thread gets past one."""

from __future__ import annotations

import os

from elftools.elf.elffile import ELFFile

from proberlib.probe import symbols
from proberlib.probe.memory import PAGE_SIZE, Memory
from proberlib.trace import x86_64 as cpu
from proberlib.trace.objects import Object, Objects


@symbols.cached_per_build
def _layout(path: str) -> tuple[int, range]:
    """The offsets of the entry point, and of the unused bytes between the end of the code and the end of its page."""
    with open(path, "rb") as file:
        elf = ELFFile(file)
        first = symbols.first_address(elf)
        end = max(s["p_vaddr"] + s["p_memsz"] for s in elf.iter_segments("PT_LOAD") if s["p_flags"] & 1) - first
        return elf["e_entry"] - first, range(end, end + -end % PAGE_SIZE)


class Breakpoints:
    """A thread that hits a trap goes on in a copy of the instruction that the trap replaced."""

    def __init__(self, pid: int, objects: Objects) -> None:
        self._file = os.open(f"/proc/{pid}/mem", os.O_RDWR)
        self._objects = objects
        self.originals: dict[int, bytes] = {}
        self.copies: dict[int, int] = {}
        """Where each displaced instruction can be run. One that is missing must be stepped over."""
        self._used: dict[Object, int] = {}
        nginx = objects.nginx
        self.return_trap = nginx.start + _layout(nginx.path)[0]
        """Calls whose result is wanted return here. It is the program's entry point, which never runs again."""

    def close(self) -> None:
        os.close(self._file)

    def write(self, address: int, data: bytes) -> None:
        if os.pwrite(self._file, data, address) != len(data):
            raise ProcessLookupError

    def plant(self, address: int, memory: Memory) -> None:
        code = memory.read(address, cpu.LONGEST_INSTRUCTION)
        if address != self.return_trap and (holder := self._objects.at(address)):
            self._copy(address, code, holder)
        self.originals[address] = code[: len(cpu.TRAP)]
        self.arm(address)

    def _copy(self, address: int, code: bytes, holder: Object) -> None:
        used = self._used.get(holder, 0)
        spare = _layout(holder.path)[1][used:]
        copy = holder.start + spare.start
        detour = cpu.detour(code, copy - address)
        if detour and len(detour) <= len(spare):
            self.write(copy, detour)
            self.copies[address] = copy
            self._used[holder] = used + len(detour)

    def arm(self, address: int) -> None:
        self.write(address, cpu.TRAP)

    def disarm(self, address: int) -> None:
        self.write(address, self.originals[address])
