"""Changes a few bytes of nginx, so that each pool allocation is a heap block of its own. This is for x86-64.

A pool hands out neighbouring pieces of one block, so to a checker the byte after an allocation is valid memory. But
nginx has a way to give a pool a separate block, which it frees with the pool. Two changes send everything that way:

1. `ngx_palloc` and `ngx_pnalloc` become jumps to `ngx_pmemalign`, which always takes that way. This serves every call
   that a module makes to them, even one for 0 bytes.
2. A compiler may have copied their code into `ngx_pcalloc` and others. Each copy asks whether the size is above
   `pool->max`, which `ngx_create_pool` sets to `ngx_pagesize - 1` at most. There, and only there, `ngx_pagesize` is
   made to read as 1.

Neither depends on how a compiler has arranged the code, and neither moves an address or spoils the unwinding tables.
"""

from __future__ import annotations

import io
import struct

from capstone import x86_const
from elftools.common.exceptions import ELFError
from elftools.elf.constants import P_FLAGS
from elftools.elf.elffile import ELFFile
from elftools.elf.hash import ELFHashSection, GNUHashSection

from proberlib.errors import ProberError
from proberlib.trace.x86_64 import decoder

# This is `mov $16, %edx`, which gives the third argument, and the opcode of a jump. malloc aligns to 16 too.
_ALIGN_AND_JUMP = b"\xba\x10\0\0\0\xe9"
_DISTANCE = struct.Struct("<i")
_ONE = struct.pack("<Q", 1)


class UnknownBuild(ProberError):
    def __init__(self, why: str) -> None:
        super().__init__(f"it is unavailable for this build of nginx, {why}")


def with_separate_blocks(binary: bytes) -> bytes:
    """Raises UnknownBuild."""
    try:
        program = _Program(binary)
        for name in ("ngx_palloc", "ngx_pnalloc"):
            _send_to_pmemalign(program, name)
        _shrink_pages_for_pools(program)
    except ELFError:
        raise UnknownBuild("which is no ELF file") from None
    return bytes(program.data)


class _Program:
    def __init__(self, binary: bytes) -> None:
        self.data = bytearray(binary)
        self._elf = elf = ELFFile(io.BytesIO(binary))
        if (elf["e_machine"], elf.elfclass) != ("EM_X86_64", 64):
            raise UnknownBuild("which is not for x86-64")
        self._symbols = elf.get_section_by_name(".gnu.hash") or elf.get_section_by_name(".hash")

    def span_of(self, name: str) -> range:
        """The addresses of an exported function or variable."""
        symbol = isinstance(self._symbols, GNUHashSection | ELFHashSection) and self._symbols.get_symbol(name)
        if not symbol or symbol["st_shndx"] == "SHN_UNDEF":
            raise UnknownBuild(f"which does not export {name}")
        return range(symbol["st_value"], symbol["st_value"] + symbol["st_size"])

    def _in_file(self, span: range) -> slice:
        for offset in self._elf.address_offsets(span.start, len(span)):
            return slice(offset, offset + len(span))
        raise UnknownBuild("whose symbols lead nowhere")

    def read(self, span: range) -> bytes:
        return bytes(self.data[self._in_file(span)])

    def write(self, address: int, code: bytes) -> None:
        self.data[self._in_file(range(address, address + len(code)))] = code

    def address_of_constant(self, value: bytes) -> int:
        """Any place will do that holds these bytes, and is never written."""
        for segment in self._elf.iter_segments("PT_LOAD"):
            if not segment["p_flags"] & P_FLAGS.PF_W and (index := segment.data().find(value)) >= 0:
                return int(segment["p_vaddr"]) + int(index)
        raise UnknownBuild("which lacks a constant that we need")


def _send_to_pmemalign(program: _Program, name: str) -> None:
    function = program.span_of(name)
    end = function.start + len(_ALIGN_AND_JUMP) + _DISTANCE.size
    if end > function.stop:
        raise UnknownBuild(f"whose {name} is too short to be changed")
    program.write(function.start, _ALIGN_AND_JUMP + _DISTANCE.pack(program.span_of("ngx_pmemalign").start - end))


def _shrink_pages_for_pools(program: _Program) -> None:
    function, page_size = program.span_of("ngx_create_pool"), program.span_of("ngx_pagesize").start
    one = program.address_of_constant(_ONE)
    changes = 0
    for instruction in decoder().disasm(program.read(function), function.start):
        end = instruction.address + instruction.size
        for operand in instruction.operands:
            is_relative = operand.type == x86_const.X86_OP_MEM and operand.mem.base == x86_const.X86_REG_RIP
            if is_relative and end + operand.mem.disp == page_size:
                program.write(instruction.address + instruction.disp_offset, _DISTANCE.pack(one - end))
                changes += 1
    if not changes:
        raise UnknownBuild("whose pools are made in a way that we do not know")
