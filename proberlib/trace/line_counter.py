"""What is known of the lines that have run, in all the servers of one hunt. `line_wires` finds it out."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from proberlib.probe.directives import ModuleDirective, directives_of
from proberlib.trace.code_map import CodeMap
from proberlib.trace.stack import Untraceable


class Identity(NamedTuple):
    """A module may be loaded from a copy of its file, which is the same in these."""

    name: str
    size: int

    @classmethod
    def of(cls, path: Path | str) -> Identity:
        return cls(os.path.basename(os.path.realpath(path)), os.path.getsize(path))


@dataclass
class Count:
    """What is known of one object by now."""

    path: Path
    is_users_own: bool
    code_map: CodeMap | None = None
    directives: Collection[ModuleDirective] = ()
    hit: set[int] = field(default_factory=set)
    has_served: bool = False
    unknown: str | None = None


class Tally(NamedTuple):
    """What one counter has learned since it was last asked. Other processes hand it to the one that reports."""

    counts: dict[Identity, Count]
    used_directives: set[str]


class LineCounter:
    """One for a whole hunt. Each server gets `LineWires` that report to it."""

    def __init__(self, obstacle: str | None = None) -> None:
        """With an `obstacle`, it counts nothing, and gives that as the reason."""
        self._obstacle = obstacle
        self.counts: dict[Identity, Count] = {}
        self.used_directives: set[str] = set()
        self._told: dict[Identity, set[int]] = {}

    def enrol(self, path: Path, *, is_users_own: bool, is_nginx: bool = False, folder: Path | None = None) -> Identity:
        """Read an object's code map, unless that has been done."""
        # A hunt with no module never loads what reads DWARF.
        from proberlib.trace.code_reader import read_code_map

        identity = Identity.of(path)
        if identity in self.counts:
            return identity
        count = self.counts[identity] = Count(path.resolve(), is_users_own, unknown=self._obstacle)
        try:
            if not self._obstacle:
                count.code_map = read_code_map(str(path), is_nginx=is_nginx, folder=folder)
        except Untraceable as reason:
            count.unknown = str(reason)
        modules = None
        if is_nginx:
            modules = count.code_map.modules if count.code_map else ()
        count.directives = directives_of(path, modules)
        return identity

    def give_up(self, identities: Iterable[Identity], reason: str) -> None:
        """Some lines may have run unseen, so no share can be stated."""
        for identity in identities:
            self.counts[identity].unknown = self.counts[identity].unknown or reason

    def take_tally(self) -> Tally:
        """A code map is large, so it goes only with the first."""
        news = {}
        for identity, count in self.counts.items():
            new = Count(count.path, count.is_users_own, has_served=count.has_served, unknown=count.unknown)
            if identity not in self._told:
                new.code_map, new.directives = count.code_map, count.directives
            told = self._told.setdefault(identity, set())
            new.hit = count.hit - told
            told |= new.hit
            news[identity] = new
        return Tally(news, set(self.used_directives))

    def add(self, tally: Tally) -> None:
        self.used_directives |= tally.used_directives
        for identity, new in tally.counts.items():
            count = self.counts.setdefault(identity, new)
            count.hit |= new.hit
            count.has_served = count.has_served or new.has_served
            count.unknown = count.unknown or new.unknown
