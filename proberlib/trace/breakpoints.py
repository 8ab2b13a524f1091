"""The traps in one process's memory. A breakpoint stays until we leave, and a tripwire until it is first hit."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping

from proberlib.probe import symbols
from proberlib.probe.elf import open_elf
from proberlib.probe.memory import PAGE_SIZE, Memory
from proberlib.trace import x86_64 as cpu
from proberlib.trace.objects import Object, Objects


@symbols.cached_per_build
def _layout(path: str) -> tuple[int, range]:
    """The offsets of the entry point, and of the unused bytes between the end of the code and the end of its page."""
    with open_elf(path) as elf:
        end = max(segment.address + segment.size for segment in elf.segments if segment.is_code) - elf.first_address
        return elf.entry - elf.first_address, range(end, end + -end % PAGE_SIZE)


class Breakpoints:
    """A thread that hits a trap goes on in a copy of the instruction that the trap replaced."""

    def __init__(self, pid: int, objects: Objects) -> None:
        self._file = os.open(f"/proc/{pid}/mem", os.O_RDWR)
        self._objects = objects
        self.originals: dict[int, bytes] = {}
        self.copies: dict[int, int] = {}
        """Where each displaced instruction can be run. One that is missing must be stepped over."""
        self.wires: dict[int, int] = {}
        """The byte that each tripwire has replaced."""
        self.tripped: set[int] = set()
        """Another thread may have hit one of these just before it was taken away."""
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
        code = self.code_at(address, memory)
        if address != self.return_trap and (holder := self._objects.at(address)):
            self._copy(address, code, holder)
        self.originals[address] = code[: len(cpu.TRAP)]
        self.arm(address)

    def code_at(self, address: int, memory: Memory) -> bytes:
        """The instruction there, as it is without a tripwire."""
        code = memory.read(address, cpu.LONGEST_INSTRUCTION)
        return bytes([self.wires.get(address, code[0])]) + code[1:]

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

    def lay_wires(self, addresses: Iterable[int]) -> None:
        replaced = self._rewrite(dict.fromkeys(set(addresses) - self.wires.keys(), cpu.TRAP[0]))
        for address, byte in replaced.items():
            if address in self.originals:
                self.wires[address] = self.originals[address][0]
            elif byte != cpu.TRAP[0]:
                # Where the program has a trap of its own, it must get its signal.
                self.wires[address] = byte

    def cut_wire(self, address: int) -> None:
        byte = self.wires.pop(address)
        self.tripped.add(address)
        if address not in self.originals:
            self.write(address, bytes([byte]))

    def remove_all_of(self, source: Breakpoints) -> None:
        """`source` is this very one, or that of the process from which this one was forked."""
        self._rewrite(source.wires)
        for address, original in source.originals.items():
            self.write(address, original)

    def _rewrite(self, changes: Mapping[int, int]) -> dict[int, int]:
        """Return the bytes that were there. A module has thousands of wires, so they are written a page at a time."""
        by_page = defaultdict(list)
        for address in changes:
            by_page[address - address % PAGE_SIZE].append(address)
        replaced = {}
        for page, addresses in by_page.items():
            code = bytearray(os.pread(self._file, PAGE_SIZE, page))
            if len(code) < PAGE_SIZE:
                raise ProcessLookupError
            for address in addresses:
                replaced[address], code[address - page] = code[address - page], changes[address]
            self.write(page, bytes(code))
        return replaced
