"""An account of memory in words and as JSON. Keys may be added; none is renamed or dropped while the version is 1."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence

from proberlib.accounting.parts import MemoryAccount, MemoryPart, PartKind, ProcessAccount
from proberlib.text import format_size, printable

# Text names the parts of at least this share and size, and every zone. The others, and code, are summed by kind.
_LEAST_SHARE, _LEAST_BYTES = 0.01, 256 << 10
_ROLES = {"retiring": "old worker", "helper": "helper process"}


def heading(process: ProcessAccount) -> str:
    words = f"{_ROLES.get(process.role, process.role)} {process.pid}: {format_size(process.resident)} resident"
    if process.shared:
        words += f", of which {format_size(process.shared)} is shared"
    return words


def count_in_words(part: MemoryPart) -> str:
    if not part.count:
        return ""
    plural = "entries" if part.unit == "entry" else f"{part.unit}s"
    return f"{part.count:,} {part.unit if part.count == 1 else plural}"


def notable_parts(process: ProcessAccount, least_bytes: float) -> list[MemoryPart]:
    """They still add up to the resident size."""
    notable = []
    small: dict[PartKind, list[MemoryPart]] = {}
    for part in process.parts:
        is_large = part.bytes >= least_bytes and part.kind is not PartKind.CODE
        if is_large or part.kind is PartKind.ZONE or part.contents:
            notable.append(part)
        else:
            small.setdefault(part.kind, []).append(part)
    notable += map(_summed, small.values())
    return sorted(notable, key=lambda part: -part.bytes)


def _summed(parts: Sequence[MemoryPart]) -> MemoryPart:
    if len(parts) == 1:
        return parts[0]
    what = "programs and libraries" if parts[0].kind is PartKind.CODE else "smaller parts"
    return MemoryPart(parts[0].kind, f"{len(parts)} {what}", sum(part.bytes for part in parts))


def as_text(process: ProcessAccount) -> str:
    return "\n".join(map(printable, _lines(process)))


def _lines(process: ProcessAccount) -> Iterator[str]:
    yield heading(process)
    if process.kept_by:
        yield "  It is shutting down, and waits for:"
        yield from (f"    {line}" for line in process.kept_by)
    parts = notable_parts(process, max(_LEAST_BYTES, _LEAST_SHARE * process.resident))
    width = max((len(part.name) for part in parts if part.count), default=0)
    for part in parts:
        yield f"  {format_size(part.bytes):>10}  {part.kind:<5}  {part.name:<{width}}  {count_in_words(part)}".rstrip()
        yield from (f"{'':<23}{line}" for line in part.contents)
    yield from (f"  {remark}" for remark in process.remarks)


def as_json(account: MemoryAccount) -> str:
    processes = []
    for process in account.processes:
        processes.append({**process._asdict(), "parts": [part._asdict() for part in process.parts]})
    return json.dumps({"version": 1, "processes": processes}, indent=2) + "\n"
