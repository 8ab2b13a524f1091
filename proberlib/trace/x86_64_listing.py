"""What the machine code of one x86-64 function says: where it branches, what it compares and calls, and its data."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from capstone import x86

from proberlib.probe import symbols
from proberlib.probe.image import Image
from proberlib.probe.memory import Memory
from proberlib.trace.x86_64 import LONGEST_INSTRUCTION, RENAMED_REGISTERS, Registers, decoder

# A compiler may put a few instructions that leave the flags alone between a comparison and its jump.
_MOST_BEFORE_JUMP = 4
_RELATIVE = re.compile(r"\[rip ([+-]) (\w+)\]")
_PADDING = ("nop", "int3", "xchg")
_STUB_SECTIONS = (".plt", ".plt.sec", ".plt.got")


def _fields_by_register() -> dict[str, str]:
    """The field of `Registers` that holds each register, under all the names that its low part has."""
    fields: dict[str, str] = {}
    for letter in "abcd":
        fields |= dict.fromkeys((f"r{letter}x", f"e{letter}x", f"{letter}x", f"{letter}l"), f"r{letter}x")
    for pair in ("si", "di", "bp", "sp"):
        fields |= dict.fromkeys((f"r{pair}", f"e{pair}", pair, f"{pair}l"), f"r{pair}")
    for number in range(8, 16):
        fields |= {f"r{number}{suffix}": f"r{number}" for suffix in ("", "d", "w", "b")}
    return {name: RENAMED_REGISTERS.get(field, field) for name, field in fields.items()}


_FIELDS = _fields_by_register()


class Operand(NamedTuple):
    """A sum of a constant and of registers, each with a factor. That is the value itself, or its address."""

    size: int
    constant: int = 0
    terms: tuple[tuple[str, int], ...] = ()
    is_address: bool = False

    def value(self, registers: Registers, memory: Memory) -> int:
        """Valid just before its instruction runs. Raises Unreadable."""
        total = (self.constant + sum(getattr(registers, field) * factor for field, factor in self.terms)) % 2**64
        if self.is_address:
            return int.from_bytes(memory.read(total, self.size), "little")
        return int(total % 2 ** (8 * self.size))


class CompareInstruction(NamedTuple):
    address: int
    operands: tuple[Operand, Operand]
    outcomes: tuple[int, ...]
    """The two blocks between which it decides. Empty if no jump follows it."""

    @property
    def tests_a_character(self) -> bool:
        size, constant, terms, is_address = self.operands[1]
        return size == 1 and not (terms or is_address) and ord(" ") < constant <= ord("~")


class NamedCall(NamedTuple):
    address: int
    function: str


class Listing(NamedTuple):
    """Its addresses are those of the file."""

    blocks: Sequence[int]
    """Where each run of instructions with no branch in it begins."""
    comparisons: Sequence[CompareInstruction]
    calls: Sequence[NamedCall]
    """Those whose target has a name."""
    data: Sequence[int]
    """The addresses of the constants and variables that it uses."""


class _Instruction(NamedTuple):
    address: int
    size: int
    name: str
    operands: str

    @property
    def end(self) -> int:
        return self.address + self.size

    @property
    def kind(self) -> str:
        """Its name without a prefix such as `notrack`."""
        return self.name.rpartition(" ")[2]

    @property
    def is_conditional_jump(self) -> bool:
        return self.kind.startswith("j") and self.kind != "jmp"

    @property
    def target(self) -> int | None:
        """Of a direct jump or call."""
        return int(self.operands, 16) if re.fullmatch(r"0x\w+", self.operands) else None

    @property
    def relative_address(self) -> int | None:
        match = _RELATIVE.search(self.operands)
        return self.end + int(match[1] + match[2], 0) if match else None


class Disassembler:
    def __init__(self, path: str, image: Image) -> None:
        self._path = path
        self._image = image
        self._decoder = decoder()

    def listing(self, function: range) -> Listing:
        code = self._decode(function.start, len(function))
        blocks, comparisons, calls, data = {function.start}, [], [], []
        is_after_a_jump = False
        for index, one in enumerate(code):
            if is_after_a_jump and one.kind not in _PADDING:
                # Only a jump leads here, which may be one through a table.
                blocks.add(one.address)
                is_after_a_jump = False
            if one.is_conditional_jump:
                blocks.add(one.end)
            elif one.kind in ("jmp", "ret"):
                is_after_a_jump = True
            if one.kind.startswith("j") and one.target and one.target in function:
                blocks.add(one.target)
            elif one.kind in ("call", "jmp"):
                if name := self._callee(one):
                    calls.append(NamedCall(one.address, name))
            elif one.relative_address:
                data.append(one.relative_address)
            if one.kind == "cmp" and (operands := self._operands(one)):
                comparisons.append(
                    CompareInstruction(one.address, operands, _outcomes(code[index + 1 :][:_MOST_BEFORE_JUMP]))
                )
        starts = {one.address for one in code}
        return Listing(sorted(blocks & starts), comparisons, calls, data)

    def _decode(self, address: int, size: int) -> list[_Instruction]:
        return [_Instruction(*fields) for fields in self._decoder.disasm_lite(self._image.read(address, size), address)]

    def _callee(self, call: _Instruction) -> str | None:
        """A function of another object is reached through a slot that the loader fills, and mostly through a stub."""
        target = call.target
        if target is None:
            return self._image.imports.get(call.relative_address or 0)
        if any(target in self._image.sections.get(name, ()) for name in _STUB_SECTIONS):
            slots = [one.relative_address for one in self._decode(target, LONGEST_INSTRUCTION)]
            return self._image.imports.get(next(filter(None, slots), 0))
        return symbols.function_at(self._path, target - self._image.first_address)

    def _operands(self, comparison: _Instruction) -> tuple[Operand, Operand] | None:
        """None for a comparison with a global or a thread's variable, which no request fills."""
        decoded = next(self._decoder.disasm(self._image.read(comparison.address, comparison.size), comparison.address))
        try:
            one, other = (_operand(decoded, operand) for operand in decoded.operands)
        except KeyError:
            return None
        return one, other._replace(size=one.size)


def _operand(instruction: Any, operand: Any) -> Operand:
    """Raises KeyError for a register that `Registers` lacks."""
    if operand.type == x86.X86_OP_IMM:
        return Operand(operand.size, operand.imm)
    if operand.type == x86.X86_OP_REG:
        return Operand(operand.size, terms=((_FIELDS[instruction.reg_name(operand.reg)], 1),))
    place = operand.mem
    registers = ((place.segment, 1), (place.base, 1), (place.index, place.scale))
    terms = tuple((_FIELDS[instruction.reg_name(register)], factor) for register, factor in registers if register)
    return Operand(operand.size, place.disp, terms, is_address=True)


def _outcomes(following: Sequence[_Instruction]) -> tuple[int, ...]:
    for one in following:
        if one.is_conditional_jump and one.target:
            return one.target, one.end
        if one.kind.startswith(("set", "cmov", "cmp", "test", "jmp", "call")):
            break
    return ()
