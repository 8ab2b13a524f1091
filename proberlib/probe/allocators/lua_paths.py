"""Names the holders of a Lua heap by the paths that a reader of the program would know them by.

A key is shown only if it stands in the program and reads as a name. Any other is data, such as a client's token or an
API key in the source, and is written `[...]`.
"""

from __future__ import annotations

import os
import re
import struct
from collections import Counter
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import numpy as np

from proberlib.probe.allocators import lua_tree
from proberlib.probe.allocators.lua_census import Census
from proberlib.probe.allocators.lua_objects import ADDRESS, STRING, TABLE, UPVALUE, USERDATA, type_of
from proberlib.probe.allocators.lua_pages import Words

_ROOTS = {
    lua_tree.MODULES: "package.loaded",
    lua_tree.GLOBALS: "_G",
    lua_tree.REGISTRY: "registry",
    lua_tree.MAIN_THREAD: "(the main coroutine)",
}
_IDENTIFIER = re.compile(rb"[A-Za-z_][\w.]{0,31}")
_MODULE_NAME = re.compile(rb"[A-Za-z_][\w./-]{0,99}")
# Between the underscores of a name: a word or a few in camelCase, with no more digits than `key2node` or `sha256`.
_WORDS = re.compile(rb"([a-z]{1,16}|[A-Z]{1,16})?([A-Z][a-z]{2,15}){0,4}(\d[a-z]{1,16}|\d{1,3})?")
_MOST_NAMED = 500
_LONGEST_KEY = 60
# An entry whose key is data is named only if it holds this share of its table. Otherwise it is one of many.
_DOMINANT = 0.25
# A table with more entries than this is a collection, whatever its keys.
_LARGEST_RECORD = 256
# A path that takes one step so many times runs along a list or down a tree.
_RECURSIVE = 3
# The fields of the two kinds of resty.lrucache. The first has one entry for each item.
_LRU_CACHES = ((b"hasht", b"key2node", b"node2key"), (b"val_v", b"key_v", b"node_v"))
_MAIN_CONF_WORDS = 64
_LARGEST_SOURCE = 1 << 20


class Held(NamedTuple):
    """What all the holders of one name hold, without what is charged to the names below it."""

    name: str
    parent: str
    """Empty for a root."""
    bytes: int
    entries: int


def named(census: Census, amounts: Words, least: int, *, show_contents: bool, least_entries: int = 0) -> list[Held]:
    """Divides `amounts`, one of the tree's arrays, among the holders of at least `least` bytes. Parents come first.

    A smaller table is named too if it has `least_entries`.
    """
    tree = census.tree
    totals = tree.with_descendants(amounts)
    namer = _Namer(census, totals, show_contents=show_contents)
    for holder in _candidates(census, totals, least, least_entries):
        namer.consider(holder)
    names = namer.names()

    sizes: Counter[str] = Counter()
    entries: Counter[str] = Counter()
    parents: dict[str, str] = {}
    for holder, name in names.items():
        parent = names.get(tree.parents.item(holder), "")
        parents.setdefault(name, parent)
        sizes[name] += totals.item(holder)
        sizes[parent] -= totals.item(holder)
        entries[name] += namer.entries(holder)
    return [Held(name, parent, sizes[name], entries[name]) for name, parent in parents.items()]


def _candidates(census: Census, totals: Words, least: int, least_entries: int) -> list[int]:
    """The largest few hundred with their ancestors, parents first."""
    tree = census.tree
    parents, entries = tree.parents[: tree.count], tree.entries[: tree.count]
    is_large = totals >= least
    if least_entries:
        is_large |= entries >= least_entries
    is_in_record = (entries[parents] <= _LARGEST_RECORD) | (parents <= lua_tree.REGISTRY)
    (large,) = (is_large & (is_in_record | (totals >= _DOMINANT * totals[parents]))).nonzero()
    chosen = set(np.flatnonzero(parents == lua_tree.MACHINE).tolist())
    for holder in large[np.argsort(-totals[large], kind="stable")[:_MOST_NAMED]].tolist():
        while holder not in chosen:
            chosen.add(holder)
            holder = parents.item(holder)
    return sorted(chosen - {lua_tree.MACHINE})


def _stands_in(source: bytes, word: bytes) -> bool:
    if word not in source:
        return False
    # With the word first, the search can skip to it.
    return re.search(rb"%s(?!\w)(?<!\w%s)" % (re.escape(word), re.escape(word)), source) is not None


class _Namer:
    def __init__(self, census: Census, totals: Words, *, show_contents: bool) -> None:
        self._census = census
        self._tree = census.tree
        self._heap = census.heap
        self._totals = totals
        self._show_contents = show_contents
        self._names: dict[int, str] = {}
        self._paths: dict[int, list[tuple[int | str, int]]] = {lua_tree.MACHINE: []}
        """Each step to a holder, with the holder that it leads to."""
        self._recursive: set[int] = set()
        self._cache_items: dict[int, int] = {}
        self._module_sources: dict[int, bytes] = {}

    def consider(self, holder: int) -> None:
        parent, step = self._tree.parents.item(holder), self._tree.steps.item(holder)
        if parent not in self._paths or not (name := self._name(holder, parent, step)):
            return
        same_step: int | str = name if type_of(step) == UPVALUE else step
        path = self._paths[holder] = [*self._paths[parent], (same_step, holder)]
        repeats = [reached for taken, reached in path if taken == same_step]
        if len(repeats) >= _RECURSIVE:
            self._recursive.add(repeats[0])
        self._names[holder] = name
        if type_of(step) == STRING and parent not in self._cache_items:
            self._notice_cache(parent, self._heap.text(step))

    def names(self) -> dict[int, str]:
        """Without the insides of a list, a tree or a cache, which nobody would act on."""
        names = {}
        for holder, name in self._names.items():
            on_the_way = [reached for _, reached in self._paths[holder]]
            if self._recursive.isdisjoint(on_the_way) and self._cache_items.keys().isdisjoint(on_the_way[:-1]):
                if holder in self._cache_items:
                    name += " (a resty.lrucache)"
                if self._heap.machine.subsystem != "http":
                    name += f" in {self._heap.machine.subsystem}"
                names[holder] = name
        return names

    def entries(self, holder: int) -> int:
        return self._cache_items.get(holder, self._tree.entries.item(holder))

    def _notice_cache(self, holder: int, key: bytes) -> None:
        for keys in _LRU_CACHES:
            if key in keys:
                fields = dict(self._heap.fields(self._tree.values.item(holder)))
                if fields.keys() >= set(keys):
                    is_storage = self._tree.values == fields[keys[0]]
                    self._cache_items[holder] = int(self._tree.entries[is_storage].sum())

    def _name(self, holder: int, parent: int, step: int) -> str | None:
        """None if the holder is just one of many in its parent."""
        if holder in _ROOTS:
            return _ROOTS[holder]
        if step in (lua_tree.PENDING_TIMERS, lua_tree.COROUTINES):
            return self._group_name(holder, step)
        above = self._names[parent]
        if step == lua_tree.METATABLE:
            return f"getmetatable({above})"
        if step == lua_tree.ENVIRONMENT:
            return f"getfenv({above})"
        if type_of(step) == STRING and self._is_in_program(step, parent):
            return f"{above}.{self._heap.text(step).decode()}"
        if type_of(step) == UPVALUE:
            return self._upvalue_name(parent, step & ADDRESS)
        if self._totals[holder] < _DOMINANT * self._totals[parent]:
            return None
        if step == lua_tree.STACK:
            return f"(a value on the stack of {above})"
        return f"{above}[{self._data_key(step)}]"

    def _group_name(self, holder: int, step: int) -> str:
        prototype = self._tree.values.item(holder)
        place = self._heap.place(prototype) if prototype else "a C function"
        if step == lua_tree.PENDING_TIMERS:
            return f"(pending timers that will run {place})"
        return f"(suspended coroutines that run {place})"

    def _upvalue_name(self, function: int, index: int) -> str:
        if prototype := self._heap.prototype(self._tree.values.item(function)):
            variable = self._heap.upvalue_name(prototype, index) or f"number {index + 1}"
            return f"(local {variable}, used at {self._heap.place(prototype)})"
        return f"(upvalue {index + 1} of {self._names[function]})"

    def _data_key(self, key: int) -> str:
        if self._show_contents and type_of(key) == STRING:
            return repr(self._heap.text(key)[:_LONGEST_KEY].decode(errors="replace"))
        is_number = not 0 <= type_of(key) <= USERDATA + 1
        if self._show_contents and is_number:
            return f"{struct.unpack('d', struct.pack('q', key))[0]:.14g}"
        return "..."

    def _is_in_program(self, key: int, table: int) -> bool:
        """The code that set a global or a module's field up may have been collected since, so we read its source."""
        text = self._heap.text(key)
        if table == lua_tree.MODULES:
            return _MODULE_NAME.fullmatch(text) is not None
        if not _IDENTIFIER.fullmatch(text) or not all(map(_WORDS.fullmatch, re.split(rb"[_.]", text))):
            return False
        if table == lua_tree.REGISTRY or self._census.constants.has_one(key & ADDRESS):
            return True
        if _stands_in(self._start_up_source, text):
            return True
        path = self._paths[table]
        return path[0][1] == lua_tree.MODULES and _stands_in(self._source_of_module(path[1][1]), text)

    @cached_property
    def _start_up_source(self) -> bytes:
        """Of `init_by_lua` and `init_worker_by_lua`. The main conf has each after the function that runs it."""
        sources = []
        code = [mapping for mapping in self._heap.memory.mappings if "x" in mapping.permissions]
        conf = self._heap.words(self._heap.machine.conf, _MAIN_CONF_WORDS)
        for handler, length, text in zip(conf, conf[1:], conf[2:], strict=False):
            if 0 < length <= _LARGEST_SOURCE and any(mapping.start <= handler < mapping.end for mapping in code):
                source = self._heap.read(text, length)
                sources.append(self._file(source) or source)
        return b"\n".join(sources)

    def _source_of_module(self, module: int) -> bytes:
        if module not in self._module_sources:
            name = self._heap.text(self._tree.steps.item(module)).replace(b".", b"/")
            sources = (self._file(pattern.replace(b"?", name)) for pattern in self._search_path)
            self._module_sources[module] = next(filter(None, sources), b"")
        return self._module_sources[module]

    @cached_property
    def _search_path(self) -> list[bytes]:
        package = self._heap.field(self._heap.globals, b"package")
        if type_of(package) != TABLE:
            return []
        return self._heap.text(self._heap.field(package, b"path")).split(b";")

    def _file(self, path: bytes) -> bytes:
        """Empty if there is no such file."""
        if path.startswith(b"/") and os.path.isfile(ours := self._heap.memory.root + os.fsdecode(path)):
            with suppress(OSError), open(ours, "rb") as file:
                return file.read(_LARGEST_SOURCE)
        return b""
