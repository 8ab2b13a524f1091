"""Searches a file's x86-64 code for instructions. `x86_64.py` has the rest of what the tracer knows of that machine."""

from __future__ import annotations

import re
import struct
from bisect import bisect_right
from functools import lru_cache
from typing import NamedTuple

from proberlib.probe import symbols
from proberlib.probe.image import Image, image_of
from proberlib.trace.x86_64 import RENAMED_REGISTERS, Registers, decoder

_LOCK_CMPXCHG = re.compile(rb"\xf0[\x40-\x4f]?\x0f\xb1")
_FIRST_OPERAND = re.compile(r"\w+ ptr \[(r\w+) \+ (0x\w+)\]")
_WRITE_THEIR_FIRST_OPERAND = ("mov", "add", "sub", "inc", "dec", "and", "or", "xor")


class StoreInstruction(NamedTuple):
    """An instruction that writes at a fixed distance from the address in a register."""

    offset: int
    register: str

    def base(self, registers: Registers) -> int:
        """That address, for a thread that is about to run the instruction."""
        return int(getattr(registers, self.register))


@symbols.cached_per_build
def compare_and_swaps(path: str) -> list[int]:
    """The offsets of the instruction of which code makes its own locks, as the macro `ngx_trylock` does."""
    image = image_of(path)
    start = image.sections.get(".text", range(0)).start - image.first_address
    return [start + match.start() for match in _LOCK_CMPXCHG.finditer(image.section(".text"))]


def stores(path: str, distances: tuple[int, ...]) -> list[StoreInstruction]:
    """Those that write a member of a structure at one of these distances, which must be above 127."""
    return _stores(image_of(path), distances)


@lru_cache(maxsize=64)
def _stores(image: Image, distances: tuple[int, ...]) -> list[StoreInstruction]:
    """Only the functions whose bytes hold such a distance are decoded, each from its start."""
    starts, text = image.function_starts(), image.sections.get(".text", range(0))
    pattern = b"|".join(re.escape(struct.pack("i", distance)) for distance in distances)
    ends = {}
    for match in re.finditer(pattern, image.section(".text")):
        if index := bisect_right(starts, text.start + match.start()):
            # A constant may follow the distance.
            ends[starts[index - 1]] = text.start + match.end() + 4
    found = []
    for start, end in ends.items():
        for address, _, name, operands in decoder().disasm_lite(image.read(start, end - start), start):
            target = _FIRST_OPERAND.match(operands)
            if name in _WRITE_THEIR_FIRST_OPERAND and target and target[1] != "rip" and int(target[2], 16) in distances:
                found.append(
                    StoreInstruction(address - image.first_address, RENAMED_REGISTERS.get(target[1], target[1]))
                )
    return found
