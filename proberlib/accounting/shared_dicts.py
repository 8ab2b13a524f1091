"""The commonest key prefixes of a `lua_shared_dict`. We take no lock, so a busy dict gives an estimate.

Only the pages that this process has touched are read. Reading the others would add them to its resident size.
"""

from __future__ import annotations

import re
import struct
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from itertools import pairwise

from proberlib.accounting.pages import ProcessPages
from proberlib.probe.spans import Span
from proberlib.text import format_size

# A node of the tree: its two children, the lengths of the key and the value, and then the key itself.
_NODE = struct.Struct("8xQQ8x2xHI28x")
_KEY_BYTES = 96
# The tree is ordered by a hash of the key, so its upper levels are a fair sample.
_SAMPLE = 50_000
_SHOWN = 8
# A prefix is named if at least one key in so many has it.
_COMMON = 50
_PREFIX_END = re.compile(rb"[:/|_.\-=#, ]+|(?<=[A-Za-z])(?=\d)")


def key_prefixes(pages: ProcessPages, zone: Span) -> list[str]:
    found = list(_entries(pages, zone))
    entries = [entry for entry in found if entry]
    total = sum(size for _, size in entries)
    lines = []
    for prefix, count, size in by_prefix(entries)[:_SHOWN]:
        name = f'keys that begin with "{prefix.decode(errors="replace")}"' if prefix else "other keys"
        if len(entries) == len(found) < _SAMPLE:
            lines.append(f"{count:,} {name}, with {format_size(size)}")
        else:
            lines.append(f"{name}: {size / total:.0%} of the bytes in a sample of {len(entries):,} keys")
    return lines


def by_prefix(entries: Sequence[tuple[bytes, int]]) -> list[tuple[bytes, int, int]]:
    """Groups keys with their sizes under their longest common prefix. Gives its count and size, the largest first."""
    prefixes = [[key[: match.end()] for match in _PREFIX_END.finditer(key)] for key, _ in entries]
    frequency = Counter(prefix for of_key in prefixes for prefix in of_key)
    least = max(2, len(entries) // _COMMON)
    counts: Counter[bytes] = Counter()
    sizes: Counter[bytes] = Counter()
    for of_key, (_, size) in zip(prefixes, entries, strict=True):
        longest = b""
        for prefix in of_key:
            # A key of random letters and digits has many ends. Each of those is shared by few of its group.
            if frequency[prefix] < max(least, frequency[longest] // 8):
                break
            longest = prefix
        counts[longest] += 1
        sizes[longest] += size
    return [(prefix, counts[prefix], size) for prefix, size in sizes.most_common()]


def _entries(pages: ProcessPages, zone: Span) -> Iterator[tuple[bytes, int] | None]:
    """The key and the size of each. None stands for a branch that lies in a page which may not be read."""
    memory = pages.memory
    # The slab pool ends with the module's own pointer, and then its own address.
    trees = [word for word, following in pairwise(memory.words(zone.start, 32)) if following == zone.start]
    if not trees:
        return
    root, sentinel = memory.words(trees[-1], 2)
    pending, seen = deque([root]), {sentinel}
    while pending and len(seen) <= _SAMPLE:
        node = pending.popleft()
        if node in seen or not zone.start <= node <= zone.end - _NODE.size:
            continue
        seen.add(node)
        touched = next(pages.used_in(Span(node, min(node + _NODE.size + _KEY_BYTES, zone.end))), Span(0, 0))
        if touched.start != node or touched.size < _NODE.size:
            yield None
            continue
        data = memory.read(node, touched.size)
        left, right, key_length, value_length = _NODE.unpack_from(data)
        pending += left, right
        yield data[_NODE.size : _NODE.size + key_length], _NODE.size + key_length + value_length
