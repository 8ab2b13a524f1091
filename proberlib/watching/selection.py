"""Chooses the gauges that a watch reads in one server, and their margins."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import closing, suppress
from typing import NamedTuple

from proberlib.errors import UsageError
from proberlib.probe import procfs
from proberlib.probe.allocators import tcache
from proberlib.probe.gauges import Margin, UnavailableKind
from proberlib.probe.memory import Memory, Unreadable
from proberlib.text import format_size
from proberlib.watching import readings
from proberlib.watching.readings import READ, RESIDENT


class Selection(NamedTuple):
    margins: Mapping[str, Margin]
    """For each gauge that is read."""
    not_measured: Mapping[str, str]

    def of_scope(self, *scopes: str) -> dict[str, Margin]:
        return {name: margin for name, margin in self.margins.items() if READ[name].scope in scopes}

    def remarks(self) -> list[str]:
        """What these gauges cannot see."""
        if "heap_chunks" in self.margins and "heap_bytes" in self.margins:
            blocks, size = self.margins["heap_chunks"].slack, format_size(self.margins["heap_bytes"].slack)
            return [
                f"Freed blocks in malloc's caches count as live, so a worker's heap may seem up to {blocks} "
                f"blocks or {size} too large. So much growth is never a finding."
            ]
        if RESIDENT in self.margins and not any(READ[name].in_heap for name in self.margins):
            return [f"{RESIDENT} does not show a leak until it has used up the free memory that malloc already has."]
        return []


def check_names(ignore: Collection[str]) -> None:
    if unknown := set(ignore) - READ.keys():
        raise UsageError(f"a watch has no gauge {', '.join(sorted(unknown))}; it reads {', '.join(READ)}")


def select(master: int, ignore: Collection[str]) -> Selection:
    """Raises procfs.Gone."""
    not_measured = dict.fromkeys(ignore, "ignored on request")
    in_heap = [name for name, gauge in READ.items() if gauge.in_heap]
    left_out = set(ignore)
    if (obstacle := readings.why_heap_cannot_be_walked(master)) is not None:
        replaced = list(in_heap)
        if obstacle.kind is UnavailableKind.FOREIGN_ALLOCATOR:
            replaced += [name for name, gauge in READ.items() if gauge.follows_allocator]
        why = obstacle.reason
        if RESIDENT not in ignore:
            why += f", so resident anonymous memory ({RESIDENT}) is watched instead"
        not_measured |= dict.fromkeys(replaced, why)
        left_out.update(replaced)
    elif left_out & set(in_heap):
        # It would grow with a heap that is meant to.
        left_out.add(RESIDENT)

    margins = {name: gauge.margin for name, gauge in READ.items() if gauge.margin and name not in left_out}
    if not margins:
        raise UsageError("with every gauge ignored, there is nothing to measure")
    cached = _most_cached(master)
    for name, slack in ("heap_chunks", cached.blocks), ("heap_bytes", cached.bytes):
        if name in margins:
            margins[name] = margins[name]._replace(slack=slack)
    return Selection(margins, not_measured)


def _most_cached(master: int) -> tcache.CachedChunks:
    with suppress(OSError, Unreadable), procfs.noticing_exit(master), closing(Memory(master)) as memory:
        return tcache.most_cached(memory)
    return tcache.most_cached_by(b"", "")
