"""What nginx's caches of open files hold: those of `open_file_cache` and `open_log_file_cache`.

The conf bounds them with `max`, so a watch takes their descriptors and heap blocks off its gauges.
"""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from proberlib.probe import cycle, ngx_pool
from proberlib.probe.memory import Memory, Unreadable, require

# An ngx_open_file_cache_t: its tree's root and sentinel, then the sentinel itself, a queue, and the two counts.
_CACHE = struct.Struct("QQ64xQQ")
_SENTINEL_OFFSET = 24
# An ngx_cached_open_file_t: its node's key and two children, its name, and its descriptor.
_FILE = struct.Struct("QQQ32xQ16xi")
_FILE_CHUNK = 160
_LONGEST_NAME = 4096


class CachedFile(NamedTuple):
    descriptor: int | None
    """None for a folder, an error, or a file that was used too seldom."""
    chunks: tuple[int, int]
    """The sizes of its two heap blocks."""


class FileCache(NamedTuple):
    entries: int
    limit: int
    seen: Sequence[CachedFile]
    """A busy worker changes the tree while we walk it, so these may be a few more or fewer than `entries`."""

    def _for_all_entries(self, amount_seen: int) -> int:
        return round(amount_seen * self.entries / max(1, len(self.seen)))

    @property
    def descriptors(self) -> int:
        return self._for_all_entries(sum(file.descriptor is not None for file in self.seen))

    @property
    def heap_chunks(self) -> int:
        return self._for_all_entries(2 * len(self.seen))

    @property
    def heap_bytes(self) -> int:
        return self._for_all_entries(sum(sum(file.chunks) for file in self.seen))


def cleanups(memory: Memory) -> Iterator[tuple[int, int]]:
    """The handler and the data of each cleanup in the cycle pool. None in a build without pools."""
    located = cycle.locate(memory)
    if not located.no_pool:
        yield from ngx_pool.cleanups(memory, located.pool)


def find(memory: Memory) -> list[int]:
    """The address of each cache, which is the data of a cleanup."""
    found = []
    for _, data in cleanups(memory):
        with suppress(Unreadable):
            _, sentinel, _, limit = _CACHE.unpack(memory.read(data, _CACHE.size))
            if sentinel == data + _SENTINEL_OFFSET and limit:
                found.append(data)
    return found


def read(memory: Memory, address: int) -> FileCache:
    root, sentinel, entries_before, _ = _CACHE.unpack(memory.read(address, _CACHE.size))
    seen = list(_files(memory, root, sentinel))
    _, _, entries, limit = _CACHE.unpack(memory.read(address, _CACHE.size))
    # Another kind of cache may have this shape, but then none of its nodes passes for a file.
    require(not seen or 2 * len(seen) >= min(entries, entries_before), "a cache of open files that holds still")
    return FileCache(entries, limit, seen)


def _files(memory: Memory, root: int, sentinel: int) -> Iterator[CachedFile]:
    visited, pending = {sentinel}, [root]
    while pending:
        node = pending.pop()
        if node in visited:
            continue
        visited.add(node)
        with suppress(Unreadable):
            key, left, right, name_address, descriptor = _FILE.unpack(memory.read(node, _FILE.size))
            name = memory.string(name_address, _LONGEST_NAME)
            # This fails for a node that has been freed since we read its parent.
            if name and zlib.crc32(name) == key:
                pending += [left, right]
                yield CachedFile(descriptor if descriptor >= 0 else None, (_FILE_CHUNK, _chunk_for(len(name) + 1)))


def _chunk_for(size: int) -> int:
    """malloc adds a word, and rounds up to 16 bytes."""
    return max(32, (size + 8 + 15) & ~15)
