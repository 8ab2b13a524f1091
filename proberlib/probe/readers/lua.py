"""What Lua would still hold after a full collection."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence

from proberlib.probe.allocators import luajit
from proberlib.probe.evidence import Change, EvidenceKind, counted
from proberlib.probe.sections import Process, Reading
from proberlib.probe.snapshot import Item, ProcessSnapshot

# A holder is listed in the inventory from this many bytes on, and a table from this many entries.
_LISTED_BYTES, _LISTED_ENTRIES = 4096, 32
# A holder that has gained less than this share of what all have gained is not worth a line.
_LEAST_SHARE = 0.1


def read(process: Process) -> Reading:
    if not (spans := process.once(luajit.heap_spans)):
        return Reading({"lua_bytes": 0})
    # These load numpy, which a server without Lua has no need of.
    from proberlib.probe.allocators import lua_census, lua_paths

    sizes: Counter[str] = Counter()
    items: Counter[Item] = Counter()
    for census in lua_census.take(process.memory, spans):
        sizes.update(census.used_by_type)
        if process.detail == "numbers":
            continue
        show_contents = process.detail == "contents"
        for held in lua_paths.named(
            census, census.tree.used, _LISTED_BYTES, least_entries=_LISTED_ENTRIES, show_contents=show_contents
        ):
            items[Item("lua holder", held.name, held.parent)] += held.bytes
            if held.entries >= _LISTED_ENTRIES:
                items[Item("lua table", held.name)] += held.entries
    items.update({Item("lua", kind): size for kind, size in sizes.items()})
    return Reading({"lua_bytes": sizes.total()}, items)


def _grown_holders(change: Change) -> Counter[Item]:
    """A holder that is listed at only one of the two moments was counted with an ancestor at the other."""
    parents: dict[str, str] = {}
    before, after = _bytes_by_name(change.before, parents), _bytes_by_name(change.after, parents)
    gains = {name: after[name] - before[name] for name in ("", *parents)}
    for name in parents:
        if name not in after:
            gains[_ancestor(name, parents, after)] += gains.pop(name)
    for name in parents:
        if name not in before:
            ancestor = _ancestor(name, parents, before.keys() & after.keys())
            moved = min(gains[name], max(-gains[ancestor], 0))
            gains[name] -= moved
            gains[ancestor] += moved
    least = _LEAST_SHARE * sum(gain for gain in gains.values() if gain > 0)
    return Counter({Item("lua holder", name): gain for name, gain in gains.items() if name and gain > least})


def _bytes_by_name(processes: Sequence[ProcessSnapshot], parents: dict[str, str]) -> Counter[str]:
    """It adds each name's parent to `parents`."""
    sizes: Counter[str] = Counter()
    for process in processes:
        for item, size in process.inventory.items():
            if item.kind == "lua holder":
                sizes[item.label] += size
                parents.setdefault(item.label, item.note)
    return sizes


def _ancestor(name: str, parents: dict[str, str], among: Collection[str]) -> str:
    """The nearest, or the empty name."""
    name = parents[name]
    while name and name not in among:
        name = parents[name]
    return name


KINDS = {
    "lua table": EvidenceKind(lambda item, n: f"{counted(n, 'more entry', 'more entries')} in {item.label}"),
    "lua holder": EvidenceKind(lambda item, n: f"{n} more bytes held by {item.label}", _grown_holders),
    "lua": EvidenceKind(lambda item, n: f"{n} bytes in Lua objects of type {item.label}"),
}
