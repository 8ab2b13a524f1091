"""A conf as one tree of directives, each with its file and line. An edit is noted on the directive that it changes.

A conf may have ten thousand blocks, each of which asks what the blocks around it say. So a block keeps an index of the
directives within it, which the methods that edit the tree keep up to date.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from proberlib.conf.syntax import quote

# The lines of these blocks are data, whatever their first word.
_TABLES = frozenset({"map", "geo", "geoip2", "types", "split_clients", "charset_map", "match"})

T = TypeVar("T")


@dataclass(eq=False)
class File:
    """One inclusion of a file. A file that is included twice is here twice, since each may need its own edits."""

    path: Path
    text: str
    """With its placeholders filled."""
    user_lines: Sequence[int] = ()
    """If filling changed the text: for each of its lines, the number of that line in the user's file."""
    directives: list[Directive] = field(default_factory=list, repr=False)
    fault: str | None = None
    """The first error in its syntax."""

    def user_line(self, line: int) -> int:
        if not self.user_lines:
            return line
        return self.user_lines[min(line, len(self.user_lines)) - 1]


class _Index:
    """Directives in their order, which can be looked up by name."""

    def __init__(self, directives: Iterable[Directive]) -> None:
        self._all: list[Directive] = []
        self._positions: dict[str, list[int]] = {}
        for directive in directives:
            self.append(directive)

    def append(self, directive: Directive) -> None:
        self._positions.setdefault(directive.name, []).append(len(self._all))
        self._all.append(directive)

    def named(self, names: Sequence[str]) -> list[Directive]:
        """With no names, all."""
        if not names:
            return self._all
        positions: list[int] = []
        for name in self._positions.keys() & names:
            positions += self._positions[name]
        return [self._all[position] for position in sorted(positions)]


@dataclass(eq=False)
class Directive:
    name: str
    arguments: tuple[str, ...]
    file: File = field(repr=False)
    line: int
    parent: Directive | None = field(repr=False)
    """The enclosing block, which may be in another file."""
    body: list[Directive] | None = field(default=None, repr=False)
    """Of a block, as its own file has it. `children` looks through includes."""
    script: str | None = None
    included: list[File] = field(default_factory=list, repr=False)
    span: tuple[int, int, int] | None = None
    """Offsets in the file's text: its name, the mark after its words, its last mark. None if we added it."""
    written: tuple[str, ...] = ()
    """Its name and arguments before any edit."""
    why: str | None = None
    """The reason for an edit."""
    removed: bool = False
    _children: _Index | None = field(default=None, repr=False)
    _descendants: _Index | None = field(default=None, repr=False)
    _remembered: dict[Hashable, Any] | None = field(default=None, repr=False)

    def __str__(self) -> str:
        return " ".join(map(quote, (self.name, *self.arguments)))

    @property
    def where(self) -> str:
        return f"{self.file.path}:{self.line}"

    @property
    def first(self) -> str:
        return self.arguments[0] if self.arguments else ""

    @cached_property
    def context(self) -> tuple[str, ...]:
        """The names of the enclosing blocks, outermost first. It is empty at the main level."""
        enclosing = list(self.outwards())[1:-1]
        return tuple(block.name for block in reversed(enclosing))

    def outwards(self) -> Iterator[Directive]:
        """Itself, then each block around it."""
        block: Directive | None = self
        while block:
            yield block
            block = block.parent

    def children(self, *names: str, removed: bool = False) -> list[Directive]:
        """The directives directly within this block, or those with one of `names`. `removed` ones only if asked."""
        if self._children is None:
            self._children = _Index(_through_includes(self.body or ()))
        return [child for child in self._children.named(names) if removed or not child.removed]

    def walk(self, *names: str) -> Iterator[Directive]:
        """Like `children`, at any depth. It does not see what is added or removed while it goes on."""
        if self._descendants is None:
            self._descendants = _Index(self._add_descendants_to([]))
        return iter(self._descendants.named(names))

    def _add_descendants_to(self, found: list[Directive]) -> list[Directive]:
        for child in _through_includes(self.body or ()):
            if not child.removed:
                found.append(child)
                if child.body and child.name not in _TABLES:
                    child._add_descendants_to(found)
        return found

    def remembered(self, compute: Callable[..., T], *more: Hashable) -> T:
        """`compute(self, *more)`, which is called again only after an edit within this block."""
        if self._remembered is None:
            self._remembered = {}
        if (compute, more) not in self._remembered:
            self._remembered[compute, more] = compute(self, *more)
        result: T = self._remembered[compute, more]
        return result

    def value(self, name: str) -> str | None:
        """The first argument of the last `name` directly within this block."""
        return next((child.first for child in reversed(self.children(name))), None)

    def effective(self, name: str) -> Directive | None:
        """The `name` that holds in this block: its own, or else the one that it inherits."""
        for block in self.outwards():
            if found := block.children(name):
                return found[-1]
        return None

    def replace(self, *arguments: str, why: str) -> None:
        if arguments != self.arguments:
            self.arguments, self.why = arguments, why
            for block in self.outwards():
                block._remembered = None

    def replace_script(self, script: str, *, why: str) -> None:
        if script != self.script:
            self.script, self.why = script, why
            self._forget()

    def substitute(self, old: str, new: str, *, why: str) -> None:
        """Replace a piece of text in its words and its script."""
        if any(old in text for text in (self.name, *self.arguments, self.script or "")):
            self.name, self.why = self.name.replace(old, new), why
            self.arguments = tuple(word.replace(old, new) for word in self.arguments)
            self.script = self.script and self.script.replace(old, new)
            if self.parent:
                self.parent._children = None
            self._forget()

    def remove(self, *, why: str) -> None:
        self.removed, self.why = True, why
        self._forget()

    def add(self, name: str, *arguments: str, why: str, at_start: bool = False, block: bool = False) -> Directive:
        """A new directive within this block. With `block` it is one itself, and can be added to."""
        assert self.body is not None
        added = Directive(name, arguments, self.file, self.line, self, [] if block else None, why=why)
        if at_start:
            self.body.insert(0, added)
            self._children = None
        else:
            self.body.append(added)
            if self._children is not None:
                self._children.append(added)
        self._forget()
        return added

    def _forget(self) -> None:
        for block in self.outwards():
            block._descendants = block._remembered = None


def _through_includes(directives: Sequence[Directive]) -> Iterator[Directive]:
    for directive in directives:
        yield directive
        for file in directive.included:
            yield from _through_includes(file.directives)


class Conf(Directive):
    """The main level, which is the block around everything else."""

    def __init__(self, file: File) -> None:
        super().__init__("", (), file, 1, None, file.directives)
        self.attached: dict[str, bytes] = {}
        self.folders = [file.path.absolute().parent]
        """Where the relative paths of its includes and certificates may start, the likeliest first."""
        self.prefix: Path | None = None
        """The user's own prefix, if it is known. All other relative paths start there."""
        self.remarks: list[str] = []
        """Sentences for the report, on what was supplied or taken to mean something else."""
        self.gaps: list[str] = []
        """The parts that are missing here, and that could hold the code which leaks."""

    @property
    def folder(self) -> Path:
        return self.folders[0]

    def place_of(self, directive: Directive) -> str:
        """As `where`, but shorter for a file that lies beside the main one."""
        path = str(directive.file.path.absolute()).removeprefix(f"{self.file.path.absolute().parent}/")
        return f"{path}:{directive.line}"

    def attach(self, name: str, contents: bytes) -> str:
        """A file to be written beside the copy of the conf. Return the path for a directive to use."""
        self.attached[name] = contents
        return name

    def changes(self) -> Counter[str]:
        """How many directives were edited for each reason."""
        return Counter(directive.why for directive in self.everything() if directive.why)

    def everything(self) -> Iterator[Directive]:
        """Unlike `walk`, this includes the lines of tables and what was removed."""
        pending = self.file.directives[::-1]
        while pending:
            yield (directive := pending.pop())
            for file in reversed(directive.included):
                pending += reversed(file.directives)
            if directive.body:
                pending += reversed(directive.body)

    def files(self) -> list[File]:
        return [self.file, *(file for directive in self.everything() for file in directive.included)]

    def blocks(self, *path: str) -> list[Directive]:
        """`blocks("http", "server")` is every server of the http block."""
        found: list[Directive] = [self]
        for name in path:
            found = [child for block in found for child in block.children(name) if child.body is not None]
        return found

    def default(self, name: str, *arguments: str, why: str) -> None:
        """Set a directive in the http block, unless the conf sets it there."""
        for http in self.blocks("http"):
            if not http.children(name):
                http.add(name, *arguments, why=why)

    def force(self, name: str, *arguments: str, why: str) -> None:
        """Make a directive hold throughout the http block. In `upstream`, the same name is another directive."""
        self.default(name, *arguments, why=why)
        for http in self.blocks("http"):
            for directive in http.walk(name):
                if "upstream" not in directive.context:
                    directive.replace(*arguments, why=why)
