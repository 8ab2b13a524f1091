"""An account of memory as one page that needs nothing else, with a tree map for each process."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from proberlib.accounting.parts import MemoryAccount, MemoryPart, PartKind, ProcessAccount
from proberlib.report import memory
from proberlib.report.templates import template
from proberlib.text import format_size

# A smaller part would be a sliver.
_LEAST_SHARE = 0.001


class Rectangle(NamedTuple):
    left: float
    top: float
    width: float
    height: float


MAP = Rectangle(0, 0, 100, 40)


def squarified(sizes: Sequence[int], box: Rectangle) -> list[Rectangle]:
    """A box for each size, which must be positive and in falling order. Together they fill `box`.

    Boxes are stacked along the shorter side of what is left, for as long as that makes them more like squares.
    """
    boxes: list[Rectangle] = []
    while len(boxes) < len(sizes):
        rest = sizes[len(boxes) :]
        count = 1
        while count < len(rest) and _worst_shape(rest, count + 1, box) <= _worst_shape(rest, count, box):
            count += 1
        stack, box = _stacked(rest, count, box)
        boxes += stack
    return boxes


def _stacked(sizes: Sequence[int], count: int, box: Rectangle) -> tuple[list[Rectangle], Rectangle]:
    """The boxes of the first sizes, and the room that is left."""
    if box.height > box.width:
        stack, rest = _stacked(sizes, count, _turned(box))
        return [_turned(one) for one in stack], _turned(rest)
    total = sum(sizes[:count])
    width, top, stack = box.width * total / sum(sizes), box.top, []
    for size in sizes[:count]:
        stack.append(Rectangle(box.left, top, width, box.height * size / total))
        top += stack[-1].height
    return stack, Rectangle(box.left + width, box.top, box.width - width, box.height)


def _turned(box: Rectangle) -> Rectangle:
    return Rectangle(box.top, box.left, box.height, box.width)


def _worst_shape(sizes: Sequence[int], count: int, box: Rectangle) -> float:
    return max(max(one.width / one.height, one.height / one.width) for one in _stacked(sizes, count, box)[0])


def _shown(process: ProcessAccount) -> list[MemoryPart]:
    return memory.notable_parts(process, _LEAST_SHARE * process.resident)


def _tiles(process: ProcessAccount) -> Iterator[tuple[MemoryPart, Rectangle]]:
    """The parts of one kind lie together."""
    parts = [part for part in _shown(process) if part.bytes]
    kinds = sorted({part.kind for part in parts}, key=lambda kind: (-process.bytes_of(kind), kind))
    for kind, box in zip(kinds, squarified([process.bytes_of(kind) for kind in kinds], MAP), strict=True):
        of_kind = [part for part in parts if part.kind is kind]
        yield from zip(of_kind, squarified([part.bytes for part in of_kind], box), strict=True)


def render(account: MemoryAccount) -> str:
    return template("memory.html").render(
        processes=sorted(account.processes, key=lambda process: -process.resident),
        kinds=list(PartKind),
        tiles=_tiles,
        whole=MAP,
        words=memory,
        shown=_shown,
        size=format_size,
    )
